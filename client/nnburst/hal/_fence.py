"""IFence."""

import os
from collections.abc import Callable, Iterable
from typing import Any

from nnburst_shared.contract import wire
from nnburst_shared.contract.errors import ClosedError, GeneralFailureError, InvalidArgumentError
from nnburst_shared.contract.types import Timing
from nnburst_shared.proto import hal_pb2 as pb
from nnburst_shared.system.clock import check_deadline
from nnburst_shared.system.closing import Closing

from ._rpc import Rpc
from ._session import ClientSession, RemoteObject


class Fence(Closing):
    """A fence is pending until it signals or fails. A pickled or inherited copy is the same fence.

    A fence from `Connection.create_fence` fails if its creator drops it or dies before it signals.
    """

    def __init__(self, rpc: Rpc, name: bytes = b"") -> None:
        self._name = name
        self._rpcs = {os.getpid(): rpc}
        self._path = rpc.path
        self._remote: RemoteObject | None = None
        self._retained: object = None

    @property
    def is_pending(self) -> bool:
        try:
            self._ask("getExecutionInfo")
        except ClosedError:
            raise
        except GeneralFailureError:
            return True
        return False

    def signal(self, error: str | None = None) -> None:
        """With an `error`, whatever waits for the fence fails with that message."""
        message = None if error is None else wire.encode_text(str(error))
        self._rpc.call(
            "IFence/signal", pb.SignalRequest(name=self._name, error=message), pb.StatusReply, None
        )

    def wait(self, deadline: int | None = None) -> None:
        """Returns once it has signalled, and raises its error if it has one."""
        wire.raise_for_status(self._ask("wait", check_deadline(deadline)).outcome)

    def execution_info(self) -> tuple[Timing, Timing]:
        """A finished execution's timing: from its launch, and from the last fence it awaited."""
        reply = self._ask("getExecutionInfo")
        wire.raise_for_status(reply.outcome)
        return wire.decode_timing(reply.timing_launched), wire.decode_timing(reply.timing_fenced)

    def close(self) -> None:
        """Closing the fence of an execution does not stop the execution."""
        if self._remote:
            self._remote.release()

    def _ask(self, method: str, deadline: int | None = None) -> pb.FenceStateReply:
        request = pb.FenceRef(name=self._name, deadline_ns=deadline)
        return self._rpc.call(f"IFence/{method}", request, pb.FenceStateReply, deadline)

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
    with session.creating("fence") as fence._remote:
        fence._name = create(fence._remote.reference).name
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
