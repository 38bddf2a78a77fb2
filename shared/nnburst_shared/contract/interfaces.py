"""Whether a call that was laid out for one version of a model fits another. No I/O."""

from collections.abc import Sequence
from dataclasses import replace

from . import shapes
from .elements import name_of
from .errors import NameChangedError
from .types import Interface, TensorSpec


def is_same_interface(one: Interface, other: Interface) -> bool:
    return _essentials(one) == _essentials(other)


def check_same_interface(name: str, earlier: Interface, now: Interface) -> None:
    if not is_same_interface(earlier, now):
        raise NameChangedError(
            f"the new version of {name!r} has another interface: it takes {_listed(now.inputs)} "
            f"and gives {_listed(now.outputs)}; bind the call again"
        )


def _essentials(interface: Interface) -> object:
    """Dimensions' names count only by which of them are equal."""
    numbers = {"": ""}

    def renamed(spec: TensorSpec) -> TensorSpec:
        names = [numbers.setdefault(name, str(len(numbers))) for name in spec.dimension_names]
        return replace(spec, dimension_names=tuple(names))

    sides = [list(map(renamed, side)) for side in (interface.inputs, interface.outputs)]
    return sides, interface.is_stateful


def _listed(specs: Sequence[TensorSpec]) -> str:
    needed = (spec for spec in specs if not spec.optional)
    return ", ".join(f"{s.name!r} {name_of(s.dtype)} {shapes.describe(s)}" for s in needed)
