"""IBuffer."""

from collections.abc import Callable, Sequence

from nnburst_shared.contract import wire
from nnburst_shared.contract.errors import InvalidArgumentError
from nnburst_shared.proto import hal_pb2 as pb
from nnburst_shared.system.closing import Closing

from ._memory import Memory
from ._session import ClientSession


class Buffer(Closing):
    """A tensor that the driver keeps. In a request it is an argument, or one of the pools."""

    def __init__(self, session: ClientSession, allocate: Callable[[int], pb.AllocateReply]) -> None:
        self._session = session
        with session.creating("buffer") as self._remote:
            reply = allocate(self._remote.reference.id)
        self.token = reply.token
        self.spec = wire.decode_spec(reply.spec)
        self.is_on_device = reply.is_on_device

    def copy_from(self, memory: Memory, dimensions: Sequence[int] | None = None) -> None:
        """Copies `memory`, which has exactly the buffer's size, into the buffer."""
        self._copy("IBuffer/copyFrom", memory, dimensions)

    def copy_to(self, memory: Memory) -> None:
        self._copy("IBuffer/copyTo", memory, None)

    def close(self) -> None:
        self._remote.release()

    def _copy(self, method: str, memory: Memory, dimensions: Sequence[int] | None) -> None:
        try:
            request = pb.CopyRequest(
                buffer=self._remote.reference,
                memory=pb.Memory(name=memory.name, size=memory.size),
                dimensions=None if dimensions is None else pb.Shape(extents=dimensions),
            )
        except (AttributeError, TypeError) as error:
            raise InvalidArgumentError(f"expected a hal.Memory, and ints: {error}") from None
        self._session.rpc.call(method, request, pb.StatusReply, None)
