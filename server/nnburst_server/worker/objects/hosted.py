"""The object, and the operations that a proxy may ask of it or of its parts."""

import functools
import weakref
from typing import Any

from nnburst_shared.contract.errors import StateLostError
from nnburst_shared.objects import hosting
from nnburst_shared.objects.members import describe
from nnburst_shared.objects.messages import CALL, DELETE, SET, Address
from nnburst_shared.objects.operations import OPERATIONS, refuse_changes, wait_for
from nnburst_shared.objects.status_page import HAS_CHANGED, StatusPage
from nnburst_shared.objects.surroundings import Surroundings

from .holdings import Holdings
from .placement import Placement


class HostedObject:
    def __init__(
        self, built: Any, settings: Surroundings, page: StatusPage, placement: Placement | None
    ) -> None:
        self.placement = placement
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
            "device": settings.device,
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
            refuse_changes(self.settings.replicas, kind, target, name)
        if not (self.has_changed or self.is_pure(kind, address, name)):
            self.page.words[HAS_CHANGED] = self.has_changed = True
        if (placement := self.placement) and not self.is_pure(kind, address, name):
            placement.forget_graphs()
        if kind != CALL:
            return OPERATIONS[kind](target, name, *args)
        if placement and name != "__await__":
            method = target if name == "__call__" else getattr(target, name)
            is_batched = not address and name in self.facts["batched"]
            return placement.call(method, name * is_batched, args, kwargs)
        if name == "__call__":
            return target(*args, **kwargs)
        return wait_for(target) if name == "__await__" else getattr(target, name)(*args, **kwargs)
