"""The object, and the operations that a proxy may ask of it or of its parts."""

import functools
import sys
import weakref
from collections.abc import Awaitable, Callable
from typing import Any

from nnburst_shared.contract.errors import InvalidArgumentError, StateLostError
from nnburst_shared.objects import hosting
from nnburst_shared.objects.messages import CALL, COPY, DELETE, GET, NAMES, SET, Address
from nnburst_shared.objects.status_page import HAS_CHANGED, StatusPage
from nnburst_shared.objects.surroundings import Surroundings

from .holdings import Holdings
from .members import describe

_OPERATIONS: dict[int, Callable[..., Any]] = {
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


class HostedObject:
    def __init__(self, built: Any, settings: Surroundings, page: StatusPage) -> None:
        self.built = built
        self.settings = settings
        self.holdings = Holdings()
        self.page = page
        self.page.words[HAS_CHANGED] = self.has_changed = settings.stateful is True
        self.facts: dict[str, Any] = describe(built, settings) | {
            "status_page": page.name,
            "status_page_bytes": page.size,
            "concurrency": settings.concurrency,
            "stateful": settings.stateful,
            "pad": settings.pad,
            "max_batch": settings.max_batch,
        }
        self._has_replicas = settings.replicas > 1
        hosting.status_page, hosting.hosted = self.page.name, weakref.proxy(self)
        hosting.has_one_turn = settings.concurrency == 1

    def is_pure(self, kind: int, address: Address | None, name: str) -> bool:
        if kind != CALL:
            return kind not in (SET, DELETE)
        stateful = self.settings.stateful
        is_batched = not address and name in self.facts["batched"] and not stateful
        return is_batched or stateful is False or name in ("__repr__", "__str__")

    def find(self, address: Address | None) -> Any:
        if not address:
            return self.built
        if held := self.holdings.get(address[0]):
            return held.value
        if address[1] is None:
            raise StateLostError(
                "this part has gone with its worker, or with the process that got it; get it again"
            )
        return functools.reduce(getattr, address[1], self.built)

    def perform(
        self, kind: int, address: Address | None, target: Any, name: str, args: Any, kwargs: Any
    ) -> Any:
        if self._has_replicas:
            self._refuse_changes(kind, target, name)
        if not (self.has_changed or self.is_pure(kind, address, name)):
            self.page.words[HAS_CHANGED] = self.has_changed = True
        if kind != CALL:
            return _OPERATIONS[kind](target, name, *args)
        if name == "__call__":
            return target(*args, **kwargs)
        return _wait_for(target) if name == "__await__" else getattr(target, name)(*args, **kwargs)

    def _refuse_changes(self, kind: int, target: Any, name: str) -> None:
        is_change = kind in (SET, DELETE) or (kind == CALL and name in _CHANGES)
        module = getattr(sys.modules.get("torch.nn"), "Module", None)
        if kind == CALL and name in _CHANGES_OF_A_MODULE and module and isinstance(target, module):
            is_change = name != "eval" or any(part.training for part in target.modules())
        if is_change:
            what = f"calling {name}" if kind == CALL else f"changing the attribute {name!r}"
            raise InvalidArgumentError(
                f"{what} would change only one of the {self.settings.replicas} replicas; "
                "do it in the factory or with nnburst.update, or share the object with replicas=1"
            )


async def _wait_for(awaitable: Awaitable[Any]) -> Any:
    return await awaitable
