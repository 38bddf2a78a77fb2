"""A compressed body is refused, or gives what zlib gives in one step, within the limit."""

import gzip
import zlib
from contextlib import suppress

from nnburst_server.daemon.rpc import bodies
from nnburst_shared.contract.errors import InvalidArgumentError, ResourceExhaustedError

from .checks import accepted

_LIMIT = bodies.Limit("bytes", 50_000)
bodies.SMALL_BYTES, bodies._STEP_BYTES = 64, 256  # So that a small body is read as a large one.


def forms(content):
    middle = len(content) // 2
    halves = gzip.compress(content[:middle], mtime=0) + gzip.compress(content[middle:], mtime=0)
    return halves, *(zlib.compress(content, wbits=window) for window in (31, 15, 9, -15))


def seeds():
    return [*forms(b'{"inputs": []}'), *forms(bytes(40_000)), *forms(bytes(60_000)), b""]


def run(data):
    with accepted():
        assert all(inflate(form) == data for form in forms(data))
    expected = None
    with suppress(zlib.error):
        expected = inflate_whole(data)
    try:
        found = inflate(data)
    except InvalidArgumentError:
        assert expected is None
    except ResourceExhaustedError:
        assert expected is None or len(expected) > _LIMIT.most
    else:
        assert len(found) <= _LIMIT.most
        assert found == expected or not bodies.is_compressed(data)


def inflate_whole(data):
    """Each member in one step. None if the last is unfinished."""
    content = b""
    while data:
        content += (member := zlib.decompressobj(zlib.MAX_WBITS + 32)).decompress(data)
        if not member.eof:
            return None
        data = member.unused_data
    return content


def inflate(data):
    return bodies.inflate(data, _LIMIT, bodies.Budget(), data, lambda: True)
