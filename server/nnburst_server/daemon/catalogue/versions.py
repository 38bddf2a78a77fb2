"""What a name stands for at one time. No I/O."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from nnburst_shared.contract.errors import InvalidArgumentError
from nnburst_shared.contract.types import FEATURE_LEVELS, PrepareOptions

from ...backends import DeviceInfo
from .object_sources import ObjectSource
from .sources import Source, StoredBytes


class ModelKey(NamedTuple):
    digest: bytes
    device: DeviceInfo
    options: PrepareOptions
    option_data: StoredBytes | None = None


class ModelSpec(NamedTuple):
    key: ModelKey
    source: Source


def describe_options(key: ModelKey, source: Source) -> dict[str, Any]:
    """Those that are not at their defaults, under the keywords of `load` and `share`."""
    options = key.options
    described: dict[str, Any] = {
        "threads": options.threads,
        "options": json.loads(options.options_json or "{}"),
        "signature": options.signature,
        "max_batch": options.max_batch > 1 and options.max_batch,
        "state": dict(options.state),
        "pad": dict(options.pad),
    }
    if isinstance(source, ObjectSource):
        described["replicas"] = source.replicas > 1 and source.replicas
        described["stateful"] = source.terms.get("stateful") == "True"
    return {keyword: value for keyword, value in described.items() if value}


class Overlay(NamedTuple):
    """What one follower of a name chooses for itself. The rest is the name's."""

    device: DeviceInfo | None = None
    options: tuple[tuple[str, Any], ...] = ()
    """Fields of PrepareOptions."""
    option_data: StoredBytes | None = None
    replica: int | None = None
    """Set by the follower of a Python object."""


@dataclass(frozen=True)
class Version:
    name: str
    replicas: Sequence[ModelSpec]
    """Only a Python object has more than one."""
    idle_limit: float | None = None
    """None: the driver's."""
    origin: Source | None = None
    """The file that the driver itself was told to serve, while the content is that file's."""
    feature_level: int = max(FEATURE_LEVELS)
    """A ceiling on its model's."""
    call_timeout: float | None = None
    """For the followers of a Python object that give none."""
    number: int = 1
    configured: str = ""
    """A digest of what the driver's own settings said of the name, if they have it."""

    @property
    def is_object(self) -> bool:
        return isinstance(self.replicas[0].source, ObjectSource)

    @property
    def own_overlays(self) -> list[Overlay]:
        if self.is_object:
            return [Overlay(replica=number) for number in range(len(self.replicas))]
        return [Overlay()]

    def has_same_models(self, other: "Version") -> bool:
        return [spec.key for spec in self.replicas] == [spec.key for spec in other.replicas]

    def repeats(self, earlier: "Version") -> bool:
        ours, theirs = self.replicas[0].source, earlier.replicas[0].source
        if isinstance(ours, ObjectSource) and isinstance(theirs, ObjectSource):
            return ours is theirs or theirs.is_repeated_by(ours)
        return self.has_same_models(earlier)

    def suits(self, overlay: Overlay) -> bool:
        return self.is_object == (overlay.replica is not None)

    def spec_for(self, overlay: Overlay) -> ModelSpec:
        if not self.suits(overlay):
            raise InvalidArgumentError(
                f"{self.name!r} is a Python object; get it with share(name={self.name!r})"
                if self.is_object
                else f"{self.name!r} is a model, and no Python object; get it with load"
            )
        key, source = self.replicas[(overlay.replica or 0) % len(self.replicas)]
        changes = dict(overlay.options)
        key = ModelKey(
            key.digest,
            overlay.device or key.device,
            replace(key.options, **changes),
            overlay.option_data if "options_json" in changes else key.option_data,
        )
        return ModelSpec(key, source)
