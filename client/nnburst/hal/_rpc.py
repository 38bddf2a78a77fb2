"""gRPC calls, with nnburst's errors, that fork() cannot upset.

gRPC skips its fork handlers if a call is under way, and may then hang in the child. So before a
fork every channel is closed, and a call that this cut short is made again afterwards.
"""

from __future__ import annotations

import functools
import os
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import grpc

from nnburst_shared.contract.errors import (
    DeadObjectError,
    Error,
    GeneralFailureError,
    MissedDeadlineError,
    ResourceExhaustedError,
)
from nnburst_shared.contract.wire import raise_for_status
from nnburst_shared.proto import hal_pb2_grpc
from nnburst_shared.system.address import grpc_target
from nnburst_shared.system.clock import seconds_left
from nnburst_shared.system.weak_bag import WeakBag

_Request = TypeVar("_Request")
_Reply = TypeVar("_Reply")
_OPTIONS = [
    # Or a new channel would inherit the reconnection backoff of one whose driver died.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_retries", 0),
    ("grpc.enable_http_proxy", 0),
    ("grpc.default_authority", "localhost"),
    ("grpc.max_receive_message_length", 64 << 20),
]


class Stubs:
    def __init__(self, path: str) -> None:
        _keep_grpc_running(os.getpid())
        self.channel = grpc.insecure_channel(grpc_target(path), _OPTIONS)
        self.close = weakref.finalize(self, _close, self.channel)
        self.close.atexit = False
        self.driver = hal_pb2_grpc.IDriverStub(self.channel)
        self.device = hal_pb2_grpc.IDeviceStub(self.channel)
        self.prepared_model = hal_pb2_grpc.IPreparedModelStub(self.channel)
        self.burst = hal_pb2_grpc.IBurstStub(self.channel)

    # Seldom used, and each takes a moment to make.
    @functools.cached_property
    def execution(self) -> hal_pb2_grpc.IExecutionStub:
        return hal_pb2_grpc.IExecutionStub(self.channel)

    @functools.cached_property
    def buffer(self) -> hal_pb2_grpc.IBufferStub:
        return hal_pb2_grpc.IBufferStub(self.channel)

    @functools.cached_property
    def fence(self) -> hal_pb2_grpc.IFenceStub:
        return hal_pb2_grpc.IFenceStub(self.channel)


Method = Callable[[Stubs], "grpc.UnaryUnaryMultiCallable[_Request, _Reply]"]


class CutShortError(Exception):
    """A fork, or closing, ended the call. It may or may not have reached the driver."""


class Rpc:
    def __init__(self, path: str) -> None:
        self.path = path
        self._stubs: Stubs | None = None
        self._closed = False

    def call(
        self, method: Method[_Request, _Reply], request: _Request, deadline: int | None
    ) -> _Reply:
        """For a call that is safe to repeat. Raises the error that the reply's status holds."""
        while True:
            try:
                reply = self.call_once(method, request, deadline)
            except CutShortError:
                continue
            if status := getattr(reply, "status", None):
                raise_for_status(status)
            return reply

    def call_once(
        self, method: Method[_Request, _Reply], request: _Request, deadline: int | None
    ) -> _Reply:
        thread, stubs = threading.get_ident(), None
        try:
            with _no_fork:
                _calling.add(thread)
                stubs = self._open()
            return method(stubs)(request, None if deadline is None else seconds_left(deadline))
        except (grpc.RpcError, ValueError) as failure:
            if stubs is not self._stubs:
                raise CutShortError from None
            raise self._translate(failure) from None
        finally:
            _calling.discard(thread)

    def disconnect(self) -> None:
        with _no_fork:
            stubs, self._stubs = self._stubs, None
            if stubs:
                stubs.close()

    def close(self) -> None:
        self._closed = True
        self.disconnect()

    def _open(self) -> Stubs:
        if self._closed:
            raise DeadObjectError("the connection is closed, or was inherited through fork()")
        if not self._stubs:
            self._stubs = Stubs(self.path)
            _open.add(self)
        return self._stubs

    def _translate(self, failure: Any) -> Error:
        if not isinstance(failure, grpc.RpcError):
            return GeneralFailureError(f"the call to the driver failed: {failure}")
        match failure.code():
            case grpc.StatusCode.DEADLINE_EXCEEDED:
                return MissedDeadlineError("the driver did not answer by the deadline")
            case grpc.StatusCode.ABORTED:
                return DeadObjectError(str(failure.details()), was_running=True)
            case grpc.StatusCode.UNAVAILABLE | grpc.StatusCode.CANCELLED:
                return DeadObjectError(f"{failure.details()} (driver at {self.path!r})")
            case grpc.StatusCode.RESOURCE_EXHAUSTED:
                return ResourceExhaustedError(str(failure.details()))
        return GeneralFailureError(f"gRPC {failure.code().name}: {failure.details()}")


_no_fork = threading.RLock()
_calling: set[int] = set()
_open: WeakBag[Rpc] = WeakBag()


@functools.cache
def _keep_grpc_running(pid: int) -> grpc.Channel:
    """A channel that never connects or closes.

    After its last channel gRPC shuts down in the background, and a fork() meanwhile deadlocks.
    """
    return grpc.insecure_channel("unix:/dev/null")


def _close(channel: grpc.Channel) -> None:
    with _no_fork:
        channel.close()


def _await_calls(seconds: float) -> None:
    # Polled, since a Condition is not safe against Ctrl-C in the callers.
    end = time.monotonic() + seconds
    while _calling - {threading.get_ident()} and time.monotonic() < end:
        time.sleep(0.0005)


def _before_fork() -> None:
    _no_fork.acquire()
    _await_calls(0.01)
    for rpc in _open:
        rpc.disconnect()
    _await_calls(1.0)


os.register_at_fork(
    before=_before_fork, after_in_parent=_no_fork.release, after_in_child=_no_fork.release
)
