"""All that it takes to get the same model again, in any process."""

import os
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from nnburst_shared.contract.errors import InvalidArgumentError
from nnburst_shared.system.address import chosen_path
from nnburst_shared.system.clock import seconds_left

from .. import hal
from .._integrations import ray as _ray
from ..hal._sources import ServedName

_ALREADY_LOADED = ServedName("")


@dataclass(frozen=True)
class Recipe:
    source: str | bytes
    address: str | None
    device: str
    feature_level: int | None
    transport: str
    engine: dict[str, Any]
    """The keywords for `prepare_model`."""
    digest: bytes = b""
    origin: _ray.Origin | None = None

    def for_pickling(self, files: _ray.Files) -> "Recipe":
        return self if self.origin else replace(self, origin=_ray.origin_of(self.digest, files))

    def on_arrival(self) -> "Recipe":
        """On another node of a Ray cluster, the driver is that node's own."""
        if not self.origin or not (node := _ray.current_node()):
            return replace(self, origin=None)
        if node == self.origin.node:
            return self
        return replace(self, address=chosen_path(None), origin=self.origin._replace(node=node))

    def prepare(self, device: hal.Device, deadline: int | None) -> hal.PreparedModel:
        def attempt(source: str | bytes) -> hal.PreparedModel:
            return device.prepare_model(
                source, deadline=deadline, digest=self.digest, **self.engine
            )

        is_path = type(self.source) is str
        if self.digest and (self.origin or not is_path):
            with suppress(InvalidArgumentError):  # Spares sending the content again.
                return attempt(_ALREADY_LOADED)
        if not (self.origin and self.origin.parcel):
            return attempt(self.source)
        if not is_path or os.path.exists(self.source):
            with suppress(InvalidArgumentError):  # This node's file may be another model.
                return attempt(self.source)
        return attempt(_ray.fetch(self.origin, seconds_left(deadline)))
