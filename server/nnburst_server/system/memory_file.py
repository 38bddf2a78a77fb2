"""Content that this user's other processes, and engines, can open by a path."""

import os
import weakref

from nnburst_shared.system import memfd


class MemoryFile:
    """The content is freed when this object is collected."""

    def __init__(self, content: bytes = b"") -> None:
        self.descriptor = memfd.create("nnburst-model")
        weakref.finalize(self, os.close, self.descriptor)
        self.path = f"/proc/{os.getpid()}/fd/{self.descriptor}"
        with open(self.descriptor, "wb", closefd=False) as file:
            file.write(content)
