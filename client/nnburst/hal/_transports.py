"""The two ways in which a burst reaches its worker."""

from functools import partial
from typing import NoReturn, Protocol

from nnburst_shared.channel.caller import Caller
from nnburst_shared.contract import wire
from nnburst_shared.contract.errors import Error
from nnburst_shared.contract.types import CONFIG_LEVEL, ExecutionResult
from nnburst_shared.proto import hal_pb2 as pb
from nnburst_shared.system.clock import check_deadline

from ._rpc import CutShortError
from ._session import ClientSession

_BurstRequest = pb.BurstExecuteRequest | pb.BurstExecuteWithConfigRequest


class Transport(Protocol):
    def execute(self, invocation: bytes, deadline: int | None, mode: int) -> ExecutionResult:
        """Settles, then runs an encoded Invocation. A call that is given up is cancelled."""

    def settle(self, deadline: int | None) -> None:
        """Waits until the worker has let go of a call that was given up."""

    def give_up(self) -> None:
        """Cancels the call that is under way, from any thread."""

    def close(self) -> None: ...


def open_transport(
    session: ClientSession,
    prepared_model: pb.ObjectRef,
    burst: pb.ObjectRef,
    feature_level: int,
    uses_channel: bool,
    deadline: int | None,
) -> Transport:
    request = pb.ConfigureBurstRequest(
        prepared_model=prepared_model, id=burst.id, channel=uses_channel, deadline_ns=deadline
    )
    reply = session.rpc.call(lambda s: s.prepared_model.configureExecutionBurst, request, deadline)
    if not uses_channel:
        return _GrpcTransport(session, burst, feature_level)
    cancel = partial(session.lifeline.notify, pb.Notice.CANCEL, burst.id)
    return Caller.connect(reply.channel_socket, reply.channel_ticket, cancel, deadline)


class EndedTransport:
    def __init__(self, kind: type[Error], reason: str) -> None:
        self._kind = kind
        self._reason = reason

    def execute(self, invocation: bytes, deadline: int | None, mode: int) -> NoReturn:
        self.settle(deadline)

    def settle(self, deadline: int | None) -> NoReturn:
        raise self._kind(self._reason)

    def give_up(self) -> None:
        pass

    def close(self) -> None:
        pass


class _GrpcTransport:
    def __init__(self, session: ClientSession, burst: pb.ObjectRef, feature_level: int) -> None:
        self._session = session
        self._burst = burst
        self._feature_level = feature_level
        self._sequence = 0
        self._latest: tuple[bytes, _BurstRequest] | None = None
        self._unsettled = False

    def execute(self, invocation: bytes, deadline: int | None, mode: int) -> ExecutionResult:
        while True:
            deadline = check_deadline(deadline)
            self.settle(deadline)
            self._unsettled = True
            self._sequence += 1
            try:
                reply = self._send(invocation, deadline, mode)
            except BaseException as failure:
                self.give_up()
                if isinstance(failure, CutShortError):
                    continue
                raise
            self._unsettled = reply.status.code == pb.MISSED_DEADLINE_TRANSIENT
            return wire.decode_result(reply)

    def settle(self, deadline: int | None) -> None:
        if self._unsettled:
            cancel = pb.CancelRequest(
                burst=self._burst, sequence=self._sequence, deadline_ns=deadline
            )
            self._session.rpc.call(lambda s: s.burst.cancel, cancel, deadline)
            self._unsettled = False

    def give_up(self) -> None:
        self._session.lifeline.notify(pb.Notice.CANCEL, self._burst.id, self._sequence)

    def close(self) -> None:
        pass

    def _send(self, invocation: bytes, deadline: int | None, mode: int) -> pb.ExecutionReply:
        if self._latest is None or self._latest[0] != invocation:
            self._latest = invocation, self._as_request(pb.Invocation.FromString(invocation))
        request, rpc = self._latest[1], self._session.rpc
        request.deadline_ns, request.sequence = deadline or -1, self._sequence
        request.mode = pb.ExecutionMode.ValueType(mode)
        if isinstance(request, pb.BurstExecuteRequest):
            return rpc.call_once(lambda s: s.burst.executeSynchronously, request, deadline)
        return rpc.call_once(lambda s: s.burst.executeSynchronouslyWithConfig, request, deadline)

    def _as_request(self, invocation: pb.Invocation) -> _BurstRequest:
        if self._feature_level >= CONFIG_LEVEL:
            return pb.BurstExecuteWithConfigRequest(
                burst=self._burst,
                request=invocation.request,
                memory_identifier_tokens=invocation.memory_identifier_tokens,
                config=invocation.config,
            )
        return pb.BurstExecuteRequest(
            burst=self._burst,
            request=invocation.request,
            memory_identifier_tokens=invocation.memory_identifier_tokens,
            measure_timing=invocation.config.measure_timing,
            loop_timeout_duration_ns=wire.loop_timeout_of(invocation.config),
        )
