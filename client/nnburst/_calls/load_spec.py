"""All that it takes to load the same model again, in any process."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

from nnburst_shared.contract.errors import InvalidArgumentError
from nnburst_shared.system.address import chosen_path
from nnburst_shared.system.clock import seconds_left

from .. import hal
from . import ray_transfer

_Source = str | bytes | hal.PythonObject | hal.FollowedName
_ALREADY_LOADED = hal.ServedName("")
_PRIVATE = "nnburst.session"


def private_options() -> dict[str, str]:
    """An entry that the engine does not know, and that makes a loaded model one caller's own."""
    return {_PRIVATE: os.urandom(8).hex()}


@dataclass(frozen=True)
class LoadSpec:
    source: _Source
    address: str | None
    device: str
    """For a name, "" is the name's own, and so is a `max_batch` of 0."""
    feature_level: int | None
    transport: str
    engine: dict[str, Any]
    """The keywords for `prepare_model`."""
    digest: bytes = b""
    origin: ray_transfer.Origin | None = None

    @property
    def followed(self) -> hal.FollowedName | None:
        if isinstance(self.source, hal.ServedName):
            return hal.FollowedName(str(self.source), on_its_device=not self.device)
        return self.source if isinstance(self.source, hal.FollowedName) else None

    @property
    def is_private(self) -> bool:
        return _PRIVATE in (self.engine.get("options") or ())

    def to_plain(self, files: ray_transfer.ModelFiles) -> dict[str, Any]:
        """For a pickle. It holds only built-in types, so it names none of this package's."""
        origin = self.origin or ray_transfer.origin_of(self.digest, files)
        is_served = isinstance(self.source, hal.ServedName)
        return vars(self) | {
            "source": str(self.source) if is_served else self.source,
            "is_served": is_served,
            "origin": origin and (origin.node, origin.reference),
        }

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> Self:
        fields = dict(plain)
        if fields.pop("is_served"):
            fields["source"] = hal.ServedName(fields["source"])
        fields["origin"] = fields["origin"] and ray_transfer.Origin(*fields["origin"])
        return cls(**fields)

    def for_copy(self) -> Self:
        """A copy's calls must not advance a loaded model that is the original's own."""
        if not self.is_private:
            return self
        options = self.engine["options"] | private_options()
        return replace(self, engine=self.engine | {"options": options})

    def for_this_node(self) -> Self:
        """On another node of a Ray cluster, the driver is that node's own."""
        if not self.origin or not (node := ray_transfer.current_node()):
            return replace(self, origin=None)
        if node == self.origin.node:
            return self
        return replace(self, address=chosen_path(None), origin=self.origin._replace(node=node))

    def prepare(
        self, device: hal.Device, deadline: int | None, before_sending: Callable[[], None]
    ) -> hal.PreparedModel:
        # The followers of an object have its `max_batch` only to size their own queues.
        is_follower = isinstance(self.source, hal.FollowedName)
        engine = {"keep": self.engine.get("keep", 0)} if is_follower else self.engine

        def attempt(source: _Source, digest: bytes = self.digest) -> hal.PreparedModel:
            return device.prepare_model(
                source, deadline=deadline, digest=digest, may_unload=True, **engine
            )

        if followed := self.followed:
            try:
                return attempt(followed, b"")
            except InvalidArgumentError:
                if not (self.origin and self.origin.reference):  # Or Ray can bring the content.
                    raise
        is_path = type(self.source) is str
        if self.digest and (self.origin or not is_path):
            with suppress(InvalidArgumentError):  # Spares sending the content again.
                return attempt(_ALREADY_LOADED)
        before_sending()
        if not (self.origin and self.origin.reference):
            return attempt(self.source)
        if not followed and (not is_path or os.path.exists(str(self.source))):
            with suppress(InvalidArgumentError):  # This node's file may be another model.
                return attempt(self.source)
        return attempt(ray_transfer.fetch(self.origin, seconds_left(deadline)))
