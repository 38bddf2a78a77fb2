"""Calls to the driver's gRPC services, with nnburst's errors."""

from collections import deque
from contextlib import suppress
from typing import TypeVar

from google.protobuf.message import Message

from nnburst_shared.contract.errors import (
    ClosedError,
    DeadObjectError,
    Error,
    ErrorStatus,
    GeneralFailureError,
    ResourceExhaustedError,
    os_errors,
)
from nnburst_shared.contract.wire import raise_for_status
from nnburst_shared.system import waiting
from nnburst_shared.system.clock import seconds_left
from nnburst_shared.system.weak_bag import WeakBag

from ._http2 import GrpcConnection, GrpcReply, TurnedAwayError

_Reply = TypeVar("_Reply", bound=Message)
_MOST_IDLE_CONNECTIONS = 64
_RETRY_PAUSES = 0.01, 0.05, 0.2
_CANCELLED, _RESOURCE_EXHAUSTED, _ABORTED, _UNAVAILABLE = 1, 8, 10, 14


class _ConnectionClosedError(ClosedError, DeadObjectError):
    """Programs catch either class for this."""

    status = ErrorStatus.DEAD_OBJECT


class Rpc:
    """Each concurrent call has a connection to itself."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._idle: deque[GrpcConnection] = deque(maxlen=_MOST_IDLE_CONNECTIONS)
        self._all: WeakBag[GrpcConnection] = WeakBag()
        self._is_closed = False

    def call(
        self, method: str, request: Message, reply_type: type[_Reply], deadline: int | None
    ) -> _Reply:
        """`method` is "Service/method". Raises the error that the reply's status holds."""
        try:
            with os_errors(f"cannot reach the driver at {self.path!r}", DeadObjectError):
                answer = self._exchange(f"/nnburst.hal.{method}", request, deadline)
        except DeadObjectError:
            self._check_open()
            raise
        if answer.code:
            raise _error_of(answer)
        reply = reply_type.FromString(answer.message)
        if status := getattr(reply, "status", None):
            raise_for_status(status)
        return reply

    def close(self, hang_up: bool = True) -> None:
        """Hanging up ends the calls that are under way. In a forked child they are the parent's."""
        self._is_closed = True
        for connection in self._all if hang_up else ():
            connection.hang_up()
        self._idle.clear()

    def _exchange(self, method: str, request: Message, deadline: int | None) -> GrpcReply:
        """A driver that is full hangs up at once. So does one that is ending, but not for long."""
        for pause in _RETRY_PAUSES:
            with suppress(TurnedAwayError):
                return self._attempt(method, request, deadline)
            waiting.sleep(seconds_left(deadline, pause))
        try:
            return self._attempt(method, request, deadline)
        except TurnedAwayError:
            self._check_open()
            raise ResourceExhaustedError(
                "the driver has too few descriptors for another connection; close unused clients, "
                "or start the driver with a higher `ulimit -Hn`"
            ) from None

    def _attempt(self, method: str, request: Message, deadline: int | None) -> GrpcReply:
        self._check_open()
        connection = self._take_idle() or GrpcConnection(self.path, deadline)
        try:
            self._all.add(connection)
            self._check_open()
            answer = connection.call(method, request.SerializeToString(), deadline)
        except BaseException:
            connection.hang_up()
            connection.close()
            raise
        self._idle.append(connection)
        return answer

    def _take_idle(self) -> GrpcConnection | None:
        with suppress(IndexError):
            while not (connection := self._idle.pop()).is_reusable:
                connection.close()
            return connection
        return None

    def _check_open(self) -> None:
        if self._is_closed:
            raise _ConnectionClosedError(
                "the connection is closed, or was inherited through fork()"
            ) from None


def _error_of(answer: GrpcReply) -> Error:
    if answer.code in (_ABORTED, _CANCELLED, _UNAVAILABLE):
        return DeadObjectError(answer.details, was_running=answer.code == _ABORTED)
    if answer.code == _RESOURCE_EXHAUSTED:
        return ResourceExhaustedError(answer.details)
    return GeneralFailureError(f"gRPC status {answer.code}: {answer.details}")
