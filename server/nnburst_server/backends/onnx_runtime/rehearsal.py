"""Has the engine build the tables that it makes for its first session, and shares among all."""

from nnburst_shared.contract.types import PrepareOptions

from ...system.memory_file import MemoryFile
from .. import ModelFile
from . import c_api
from .session import create_c_session

# y = Relu(x), for one float.
_MODEL = (
    b'\x08\x07:3\n\x0c\n\x01x\x12\x01y"\x04Relu\x12\x01g'
    b"Z\x0f\n\x01x\x12\n\n\x08\x08\x01\x12\x04\n\x02\x08\x01"
    b"b\x0f\n\x01y\x12\n\n\x08\x08\x01\x12\x04\n\x02\x08\x01B\x04\n\x00\x10\x0e"
)


def open_a_first_session() -> None:
    """It starts no thread, and uses no device but the CPU."""
    if c_api.is_usable():
        content = MemoryFile(_MODEL)
        create_c_session(ModelFile(content.path, "a first model"), PrepareOptions(threads=1), None)
