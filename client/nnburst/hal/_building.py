"""Shows a caller on a terminal that its Python object is being built."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from time import monotonic

from nnburst_shared.contract.errors import Error
from nnburst_shared.contract.names import replica_identity
from nnburst_shared.proto import hal_pb2 as pb
from nnburst_shared.system.address import Address, socket_path
from nnburst_shared.system.clock import deadline_after
from nnburst_shared.system.terminal import is_terminal, live_line

from ._rpc import Rpc
from ._sources import FollowedName, PythonObject

_ANSWER_SECONDS = 0.5


@contextmanager
def showing_progress(
    replicas: Sequence[PythonObject | FollowedName], address: Address | None = None
) -> Iterator[None]:
    """While the block waits for them, a line on stderr has their latest output.

    It does nothing unless stderr is a terminal, and nothing in the first second.
    """
    if not is_terminal():
        yield
        return
    began, first = monotonic(), replicas[0]
    label = first.label if isinstance(first, PythonObject) else first.name

    def describe() -> str:
        nonlocal began
        request, output = pb.BuildingRequest(identities=map(_identity, replicas)), ""
        with suppress(Error), closing(Rpc(socket_path(address))) as rpc:  # It may be starting.
            deadline = deadline_after(_ANSWER_SECONDS)
            reply = rpc.call("IDriver/getBuilding", request, pb.BuildingReply, deadline)
            began, output = min(began, monotonic() - reply.seconds), reply.output.expandtabs()
        return f"building {label}, {monotonic() - began:.0f} s{output and ': '}{output}"

    with live_line(describe):
        yield


def _identity(source: PythonObject | FollowedName) -> bytes:
    if isinstance(source, PythonObject):
        return source.identity
    return replica_identity(source.name, source.replica or 0)
