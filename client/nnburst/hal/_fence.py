"""IFence."""

import os
from collections.abc import Callable, Iterable
from typing import Any

from nnburst_shared.contract import wire
from nnburst_shared.contract.errors import GeneralFailureError, InvalidArgumentError
from nnburst_shared.contract.types import Timing
from nnburst_shared.proto import hal_pb2 as pb
from nnburst_shared.system.clock import check_deadline
from nnburst_shared.system.closing import Closing

from ._rpc import Rpc
from ._session import ClientSession


class Fence(Closing):
    """Pending, and then signalled or in error for good. Pickled or inherited, it is the same fence.

    One from `Connection.create_fence` goes into error if its creator drops it, or dies, first.
    """

    def __init__(self, rpc: Rpc, name: bytes = b"") -> None:
        self._name = name
        self._rpcs = {os.getpid(): rpc}
        self._path = rpc.path
        self._release: Callable[[], None] | None = None
        self._retained: object = None

    @property
    def is_pending(self) -> bool:
        try:
            self._rpc.call(lambda s: s.fence.getExecutionInfo, pb.FenceRef(name=self._name), None)
        except GeneralFailureError:
            return True
        return False

    def signal(self, error: str | None = None) -> None:
        """With an `error`, whatever waits for the fence fails with that message."""
        message = None if error is None else wire.encode_text(str(error))
        self._rpc.call(
            lambda s: s.fence.signal, pb.SignalRequest(name=self._name, error=message), None
        )

    def wait(self, deadline: int | None = None) -> None:
        """Returns once it has signalled, and raises its error if it has one."""
        request = pb.FenceRef(name=self._name, deadline_ns=(deadline := check_deadline(deadline)))
        wire.raise_for_status(self._rpc.call(lambda s: s.fence.wait, request, deadline).outcome)

    def execution_info(self) -> tuple[Timing, Timing]:
        """Of a finished execution: the timing from its launch, and from its last awaited fence."""
        reply = self._rpc.call(
            lambda s: s.fence.getExecutionInfo, pb.FenceRef(name=self._name), None
        )
        wire.raise_for_status(reply.outcome)
        return wire.decode_timing(reply.timing_launched), wire.decode_timing(reply.timing_fenced)

    def close(self) -> None:
        """An execution goes on."""
        if self._release:
            self._release()

    @property
    def _rpc(self) -> Rpc:
        return self._rpcs.get(os.getpid()) or self._rpcs.setdefault(os.getpid(), Rpc(self._path))

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self._path, self._name)


def _unpickle(path: str, name: bytes) -> Fence:
    return Fence(Rpc(path), name)


def new_fence(
    session: ClientSession, create: Callable[[pb.ObjectRef], pb.FenceReply], retained: object = None
) -> Fence:
    fence = Fence(session.rpc)
    fence._retained = retained
    with session.creating(fence) as (reference, fence._release):
        fence._name = create(reference).name
    return fence


def fencing(wait_for: Iterable[Fence], deadline: int | None, duration: int | None) -> pb.Fencing:
    try:
        names = [fence._name for fence in wait_for]
        return pb.Fencing(
            wait_for=names, deadline_ns=check_deadline(deadline), duration_ns=duration
        )
    except (AttributeError, TypeError) as error:
        raise InvalidArgumentError(
            f"wait_for is a list of fences, and duration an int of nanoseconds: {error}"
        ) from None
