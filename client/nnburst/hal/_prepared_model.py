"""IPreparedModel."""

import json
import os
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from nnburst_shared.channel.caller import Caller
from nnburst_shared.contract import wire
from nnburst_shared.contract.errors import DeadObjectError
from nnburst_shared.contract.types import CONFIG_LEVEL, ExecutionResult, Interface
from nnburst_shared.contract.validation import check_feature_level
from nnburst_shared.proto import hal_pb2 as pb
from nnburst_shared.system.clock import check_deadline
from nnburst_shared.system.closing import Closing
from nnburst_shared.system.weak_bag import WeakBag

from ._burst import Burst
from ._executions import RequestSender, ReusableExecution, StoredRequestSender
from ._fence import Fence
from ._memory import Memory
from ._request import Request, SharedRequest, execution_config
from ._session import ClientSession
from ._transports import GrpcTransport, Transport


class PreparedModel(Closing):
    """A model in a worker. It dies with that worker, and stays dead."""

    def __init__(
        self,
        session: ClientSession,
        feature_level: int,
        uses_channel: bool,
        prepare: Callable[[int], pb.PrepareModelReply],
    ) -> None:
        self.feature_level = feature_level
        self._session = session
        self._uses_channel = uses_channel
        self._bursts: WeakBag[Burst] = WeakBag()
        with session.creating("prepared model") as self._remote:
            reply = prepare(self._remote.reference.id)
            check_feature_level(reply.feature_level, feature_level)
        self.metadata: dict[str, Any] = json.loads(reply.metadata_json or "{}")
        """What the file says about itself."""
        self.engine_facts: dict[str, Any] = json.loads(reply.engine_json or "{}")
        """What the engine says about the loaded model."""
        self.paths = tuple(map(os.fsdecode, reply.paths))
        """The model's file, then those of its external weights. Empty for bytes or a graph."""
        self.inputs = tuple(map(wire.decode_spec, reply.inputs))
        self.outputs = tuple(map(wire.decode_spec, reply.outputs))
        self.digest = reply.digest
        self.is_stateful = reply.is_stateful
        self.version = reply.version
        """For a FollowedName, the name's version when it was prepared. Otherwise 0."""
        self.options_of_name: dict[str, Any] = json.loads(reply.options_json or "{}")
        self._interface = Interface(self.inputs, self.outputs)

    def execute(
        self,
        request: Request,
        measure: bool = False,
        deadline: int | None = None,
        loop_timeout: int | None = None,
        hints: Iterable[tuple[int, bytes]] = (),
        extension_name_to_prefix: Iterable[tuple[str, int]] = (),
    ) -> ExecutionResult:
        """Runs once, and returns the output shapes and the timing. Any number may run at once."""
        return self._execution(
            RequestSender, request, measure, loop_timeout, hints, extension_name_to_prefix
        ).compute(deadline)

    def execute_fenced(
        self,
        request: Request,
        wait_for: Iterable[Fence] = (),
        measure: bool = False,
        deadline: int | None = None,
        loop_timeout: int | None = None,
        duration: int | None = None,
        hints: Iterable[tuple[int, bytes]] = (),
        extension_name_to_prefix: Iterable[tuple[str, int]] = (),
    ) -> Fence:
        """Has the driver run a request once `wait_for` have signalled, and within `duration` of it.

        It returns at once. If an output lies in private memory, it waits for the run instead.
        """
        return self._execution(
            RequestSender, request, measure, loop_timeout, hints, extension_name_to_prefix
        ).compute_fenced(wait_for, deadline, duration)

    def create_reusable_execution(
        self,
        request: Request,
        measure: bool = False,
        loop_timeout: int | None = None,
        hints: Iterable[tuple[int, bytes]] = (),
        extension_name_to_prefix: Iterable[tuple[str, int]] = (),
    ) -> ReusableExecution:
        """At feature level 8 the driver keeps the request. Below it, each run sends it again."""
        kind = StoredRequestSender if self.feature_level >= CONFIG_LEVEL else RequestSender
        return self._execution(
            kind, request, measure, loop_timeout, hints, extension_name_to_prefix
        )

    def configure_execution_burst(self, *, deadline: int | None = None) -> Burst:
        transport = partial(self._open_transport, check_deadline(deadline))
        burst = Burst(self._session, self._interface, self.feature_level, transport)
        self._bursts.add(burst)
        return burst

    def reset(self, *, deadline: int | None = None) -> None:
        """Returns a stateful model, and so its bursts, to the first state."""
        try:
            self._session.reset("IPreparedModel", self._remote.reference, deadline)
        except DeadObjectError as error:
            # A worker outlives its daemon for a moment, and would answer from the old state.
            for burst in self._bursts:
                burst._die(str(error))
            raise

    def call_engine(self, function: str, *, deadline: int | None = None) -> Any:
        """Calls a function of the engine that is no execution, such as "end_profiling"."""
        deadline = check_deadline(deadline)
        request = pb.CallEngineRequest(
            prepared_model=self._remote.reference, function=function, deadline_ns=deadline
        )
        call = self._session.rpc.call
        reply = call("IPreparedModel/callEngine", request, pb.CallEngineReply, deadline)
        return json.loads(reply.result_json)

    def inspect(self) -> tuple[dict[str, str], str]:
        """The pairs of its `state`, and why its requests could not run together, or ""."""
        call = self._session.rpc.call
        reply = call("IPreparedModel/inspect", self._remote.reference, pb.InspectReply, None)
        return dict(sorted(reply.state.items())), reply.unbatched_reason

    def close(self) -> None:
        """Bursts that were made from it go on working."""
        self._remote.release()

    def _open_transport(self, deadline: int | None, burst: pb.ObjectRef) -> Transport:
        session, model = self._session, self._remote.reference
        request = pb.ConfigureBurstRequest(
            prepared_model=model, id=burst.id, channel=self._uses_channel, deadline_ns=deadline
        )
        method = "IPreparedModel/configureExecutionBurst"
        reply = session.rpc.call(method, request, pb.ConfigureBurstReply, deadline)
        if not self._uses_channel:
            return GrpcTransport(session, burst, self.feature_level)
        cancel = partial(session.lifeline.notify, pb.Notice.CANCEL, burst.id)
        return Caller.connect(reply.channel_socket, reply.channel_ticket, cancel, deadline)

    def _execution(
        self,
        kind: type[RequestSender],
        request: Request,
        measure: bool,
        loop_timeout: int | None,
        *hints: Any,
    ) -> ReusableExecution:
        config = execution_config(self.feature_level, measure, loop_timeout, *hints)
        shared = SharedRequest(request, self._interface, config, lambda _, size: Memory(size), None)
        sender = kind(self._session, self._remote.reference, self.feature_level, shared.encoded)
        return ReusableExecution(self, shared, sender)
