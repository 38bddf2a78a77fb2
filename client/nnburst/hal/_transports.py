"""The two ways in which a burst reaches its worker: its channel, and gRPC."""

from typing import NoReturn, Protocol

from nnburst_shared.contract import wire
from nnburst_shared.contract.errors import Error, MissedDeadlineError
from nnburst_shared.contract.types import CONFIG_LEVEL, ExecutionResult
from nnburst_shared.proto import hal_pb2 as pb
from nnburst_shared.system.clock import check_deadline

from ._session import ClientSession

_BurstRequest = pb.BurstExecuteRequest | pb.BurstExecuteWithConfigRequest


class Transport(Protocol):
    @property
    def model_version(self) -> int: ...

    def execute(self, invocation: bytes, deadline: int | None, mode: int) -> ExecutionResult:
        """Runs an encoded Invocation, once the worker has let go of the last one."""

    def cancel(self) -> None:
        """Cancels the latest call. Any thread may call this."""

    def undo(self) -> None:
        """Undoes the latest call's change to the state."""

    @property
    def is_released(self) -> bool: ...

    def wait_until_released(self, deadline: int | None) -> None: ...

    def close(self) -> None: ...


class EndedTransport:
    is_released = True

    def __init__(self, kind: type[Error], reason: str, model_version: int = 0) -> None:
        self.model_version = model_version
        self._kind = kind
        self._reason = reason

    def execute(self, invocation: bytes, deadline: int | None, mode: int) -> NoReturn:
        self.raise_error()

    def cancel(self) -> None:
        pass

    def undo(self) -> None:
        pass

    def wait_until_released(self, deadline: int | None) -> NoReturn:
        self.raise_error()

    def raise_error(self) -> NoReturn:
        raise self._kind(self._reason)

    def close(self) -> None:
        pass


class GrpcTransport:
    def __init__(self, session: ClientSession, burst: pb.ObjectRef, feature_level: int) -> None:
        self.is_released = True
        self.model_version = 0
        self._session = session
        self._burst = burst
        self._has_config = feature_level >= CONFIG_LEVEL
        self._method = f"IBurst/executeSynchronously{'WithConfig' if self._has_config else ''}"
        self._sequence = self._cancelled = 0
        self._latest: tuple[bytes, _BurstRequest] | None = None

    def execute(self, invocation: bytes, deadline: int | None, mode: int) -> ExecutionResult:
        deadline = check_deadline(deadline)
        if self._latest is None or self._latest[0] != invocation:
            self._latest = invocation, self._as_request(pb.Invocation.FromString(invocation))
        request = self._latest[1]
        # A separate call to cancel would use up the time of this one, and make it miss in turn.
        request.cancel_first = 0 if self.is_released else self._sequence
        request.deadline_ns, request.mode = deadline or -1, pb.ExecutionMode.ValueType(mode)
        self.is_released = False
        request.sequence = self._sequence = self._sequence + 1
        try:
            reply = self._session.rpc.call(self._method, request, pb.ExecutionReply, deadline)
        except BaseException as error:
            if isinstance(error, Error) and not isinstance(error, TimeoutError):
                self.is_released = not request.cancel_first
            else:
                self.cancel()
            raise
        if (
            self._cancelled == self._sequence
        ):  # The driver undoes it, so its results must not count.
            raise MissedDeadlineError("the execution was cancelled")
        self.is_released, self.model_version = True, reply.version
        return wire.decode_result(reply)

    def cancel(self) -> None:
        if not self.is_released:
            self._cancelled = sequence = self._sequence
            self._session.lifeline.notify(pb.Notice.CANCEL, self._burst.id, sequence)

    def undo(self) -> None:
        self.is_released = False
        self.cancel()

    def wait_until_released(self, deadline: int | None) -> None:
        if not self.is_released:
            request = pb.CancelRequest(
                burst=self._burst, sequence=self._sequence, deadline_ns=deadline
            )
            self._session.rpc.call("IBurst/cancel", request, pb.StatusReply, deadline)
            self.is_released = True

    def close(self) -> None:
        pass

    def _as_request(self, invocation: pb.Invocation) -> _BurstRequest:
        kind = pb.BurstExecuteWithConfigRequest if self._has_config else pb.BurstExecuteRequest
        return kind(
            burst=self._burst,
            request=invocation.request,
            memory_identifier_tokens=invocation.memory_identifier_tokens,
            **wire.config_fields(invocation.config, self._has_config),
        )
