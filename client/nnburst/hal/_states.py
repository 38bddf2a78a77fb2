"""Puts the state of an update where the driver can take it over."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from nnburst_shared.contract.errors import ResourceExhaustedError, os_errors
from nnburst_shared.objects.state_files import PackedState
from nnburst_shared.proto import hal_pb2 as pb
from nnburst_shared.system import ownership
from nnburst_shared.system.lockfile import remove
from nnburst_shared.system.mapped_files import MappedFiles
from nnburst_shared.system.ownership import SHM_DIRECTORY

from ._weights import PackedWeights


class StateWriter:
    """For one name. Two files take turns, so no update pays for new pages."""

    def __init__(self) -> None:
        self.spare = ""
        """As in PublishReply."""
        self.is_for_object = False
        self._mapped = MappedFiles(2)

    @contextmanager
    def shared(self, packed: PackedState | PackedWeights) -> Iterator[pb.Memory]:
        claim = ownership.claim()
        with ExitStack() as cleanup:
            cleanup.callback(remove, path := f"{claim.path}-{os.urandom(8).hex()}")
            if self.spare:
                with suppress(OSError):  # Another client has taken it.
                    os.rename(f"{SHM_DIRECTORY}/{self.spare}", path)
                    if os.path.getsize(path) != packed.size:  # A worker may have pinned its pages.
                        os.truncate(path, 0)  # Others still map it.
                        os.unlink(path)
            with os_errors(f"cannot put the state in {SHM_DIRECTORY}", ResourceExhaustedError):
                cleanup.callback(os.close, file := os.open(path, os.O_RDWR | os.O_CREAT, 0o600))
                if not os.fstat(file).st_size:
                    os.posix_fallocate(file, 0, packed.size)
                memory = self._mapped.of(file)
            packed.write(memory)
            yield pb.Memory(name=os.path.basename(path), size=packed.size)
