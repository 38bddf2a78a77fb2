"""What a proxy may ask of an object or of its parts, besides a call. No I/O."""

import sys
from collections.abc import Awaitable, Callable
from typing import Any

from ..contract.errors import InvalidArgumentError
from .messages import CALL, COPY, DELETE, GET, NAMES, SET

MOST_ITEMS_AHEAD, STALL_SECONDS = 1024, 5.0
"""While others wait: how far a stream is read ahead, and how long it may then lie unread."""
OPERATIONS: dict[int, Callable[..., Any]] = {
    GET: getattr,
    SET: setattr,
    DELETE: delattr,
    NAMES: lambda target, _: dir(target),
    COPY: lambda target, _: target,
}
_CHANGES = {"__setitem__", "__delitem__", "load_state_dict"}
_CHANGES_OF_A_MODULE = {
    *("train", "eval", "requires_grad_", "apply", "compile", "to", "to_empty", "type"),
    *("cpu", "cuda", "half", "bfloat16", "float", "double"),
}


def refuse_changes(replicas: int, kind: int, target: Any, name: str) -> None:
    is_change = kind in (SET, DELETE) or (kind == CALL and name in _CHANGES)
    module = getattr(sys.modules.get("torch.nn"), "Module", None)
    if kind == CALL and name in _CHANGES_OF_A_MODULE and module and isinstance(target, module):
        is_change = name != "eval" or any(part.training for part in target.modules())
    if is_change:
        what = f"calling {name}" if kind == CALL else f"changing the attribute {name!r}"
        raise InvalidArgumentError(
            f"{what} would change only one of the {replicas} replicas; "
            "do it in the factory or with nnburst.update, or share the object with replicas=1"
        )


async def wait_for(awaitable: Awaitable[Any]) -> Any:
    return await awaitable
