"""The names under which models are published."""

import hashlib

from . import limits
from .errors import InvalidArgumentError


def check_name(name: object) -> str:
    if not isinstance(name, str) or not 0 < len(name) <= limits.NAME_CHARACTERS:
        raise InvalidArgumentError(
            f"a name is a string of 1 to {limits.NAME_CHARACTERS} characters, not {name!r:.300}"
        )
    if "/" in name or not name.isprintable():
        raise InvalidArgumentError(
            f"the name {name!r} has a slash, which would make it a path, or a control character"
        )
    return name


def replica_identity(name_or_fingerprint: str | bytes, number: int) -> bytes:
    """Of one replica of a Python object."""
    given = name_or_fingerprint
    content = given.encode(errors="surrogatepass") if isinstance(given, str) else given
    return hashlib.sha256(b"%d %d %b" % (isinstance(given, bytes), number, content)).digest()
