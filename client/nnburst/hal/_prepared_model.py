"""IPreparedModel."""

from collections.abc import Callable, Iterable

from nnburst_shared import wire
from nnburst_shared.clock import check_deadline
from nnburst_shared.proto import hal_pb2 as pb
from nnburst_shared.types import CONFIG_LEVEL, ExecutionResult, Interface

from ._burst import Burst
from ._closing import Closing
from ._memory import Memory
from ._request import Request, SharedRequest, execution_config
from ._session import Session
from ._transports import open_transport


class PreparedModel(Closing):
    """A model in a worker. It dies with that worker, and stays dead."""

    def __init__(
        self,
        session: Session,
        feature_level: int,
        uses_channel: bool,
        prepare: Callable[[int], pb.PrepareModelReply],
    ) -> None:
        self.feature_level = feature_level
        self._session = session
        self._uses_channel = uses_channel
        self._reference, self._release = session.new_object(self)
        try:
            reply = prepare(self._reference.id)
        except BaseException:
            self._release()  # The driver may have gone on without us.
            raise
        self.inputs = tuple(map(wire.decode_spec, reply.inputs))
        self.outputs = tuple(map(wire.decode_spec, reply.outputs))
        self.digest = reply.digest
        self.is_stateful = reply.is_stateful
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
        deadline = check_deadline(deadline)
        config = execution_config(
            self.feature_level, measure, loop_timeout, hints, extension_name_to_prefix
        )
        shared = SharedRequest(request, self._interface, config, lambda _, size: Memory(size), None)
        shared.copy_in()
        result = wire.decode_result(self._send(pb.Invocation.FromString(shared.encoded), deadline))
        shared.copy_out(result.output_shapes)
        return result

    def configure_execution_burst(self, *, deadline: int | None = None) -> Burst:
        deadline = check_deadline(deadline)
        return Burst(
            self._session,
            self._interface,
            self.feature_level,
            lambda burst: open_transport(
                self._session,
                self._reference,
                burst,
                self.feature_level,
                self._uses_channel,
                deadline,
            ),
        )

    def reset(self, *, deadline: int | None = None) -> None:
        """Returns a stateful model, and so its bursts, to the first state."""
        request = pb.ResetRequest(object=self._reference, deadline_ns=check_deadline(deadline))
        self._session.rpc.call(
            lambda s: s.prepared_model.reset, request, request.deadline_ns or None
        )

    def close(self) -> None:
        """Its bursts go on working."""
        self._release()

    def _send(self, invocation: pb.Invocation, deadline: int | None) -> pb.ExecutionReply:
        rpc, config = self._session.rpc, invocation.config
        if self.feature_level >= CONFIG_LEVEL:
            with_config = pb.ExecuteWithConfigRequest(
                prepared_model=self._reference,
                request=invocation.request,
                config=config,
                deadline_ns=deadline,
            )
            return rpc.call(
                lambda s: s.prepared_model.executeSynchronouslyWithConfig, with_config, deadline
            )
        plain = pb.ExecuteRequest(
            prepared_model=self._reference,
            request=invocation.request,
            measure_timing=config.measure_timing,
            deadline_ns=deadline,
            loop_timeout_duration_ns=wire.loop_timeout_of(config),
        )
        return rpc.call(lambda s: s.prepared_model.executeSynchronously, plain, deadline)
