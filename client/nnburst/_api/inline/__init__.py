"""NNBURST_INLINE=1: shared objects live in the calling process, for tests and debuggers."""

import os
import weakref
from typing import Any

from nnburst_shared.contract.errors import InvalidArgumentError
from nnburst_shared.system.address import Address, socket_path

VARIABLE = "NNBURST_INLINE"
objects: weakref.WeakValueDictionary[bytes, Any] = weakref.WeakValueDictionary()
"""Each `InlineObject` that has a client, by its identity."""


def is_on() -> bool:
    if (value := os.environ.get(VARIABLE, "")) not in ("", "0", "1"):
        raise InvalidArgumentError(f"{VARIABLE} is 1 or 0, not {value!r}")
    return value == "1"


def refusal(what: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"{what} needs a worker, so it is refused; unset {VARIABLE}")


def address_for(function: str, name: str, address: Address | None) -> Address | None:
    """For a change to a name. Only a driver that runs already can have a file under that name."""
    if not is_on():
        return address
    is_inline = any(found.name == name and found.clients for found in objects.values())
    if is_inline or not os.path.exists(path := socket_path(address)):
        raise refusal(f"{function} of {name!r}")
    return path
