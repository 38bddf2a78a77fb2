"""Rules for shapes that are partly known."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import zip_longest

from . import limits
from .errors import InvalidArgumentError
from .types import UNKNOWN, Shape, TensorSpec


def is_known(shape: Shape | None) -> bool:
    return shape is not None and UNKNOWN not in shape


def describe(spec: TensorSpec) -> str:
    """The declared shape as people write it: (batch, 3, ?)."""
    if spec.shape is None:
        return "(any shape)"
    extents = [
        str(extent) if extent != UNKNOWN else name or "?"
        for extent, name in zip_longest(spec.shape, spec.dimension_names)
    ]
    return f"({', '.join(extents)}{',' if len(extents) == 1 else ''})"


def agree(first: Shape, second: Shape) -> bool:
    return len(first) == len(second) and all(
        a == b or UNKNOWN in (a, b) for a, b in zip(first, second, strict=True)
    )


def merge(role: str, spec: TensorSpec, given: Shape | None) -> Shape | None:
    """Combines a tensor's declared shape with the caller's. Raises if they disagree."""
    if given is None:
        return spec.shape
    if len(given) > limits.RANK:
        raise InvalidArgumentError(
            f"{role} {spec.name!r} has rank {len(given)}, past the limit of {limits.RANK}"
        )
    agrees = spec.shape is not None and agree(spec.shape, given)
    if min(given, default=0) < UNKNOWN or not (
        agrees or spec.shape is None or spec.is_shape_a_hint
    ):
        raise InvalidArgumentError(mismatch(role, spec, given))
    return tuple(map(max, spec.shape or (), given)) if agrees else given


def mismatch(role: str, spec: TensorSpec, given: Shape) -> str:
    return f"{role} {spec.name!r} expects shape {describe(spec)}, got {given}"


def check_inputs(specs: Sequence[TensorSpec], given: Mapping[str, Shape]) -> None:
    required = [spec.name for spec in specs if not spec.optional]
    if missing := [name for name in required if name not in given]:
        raise InvalidArgumentError(
            f"missing input {quoted(missing)}; expected {quoted(required)}, got {quoted(given)}"
        )
    for spec in specs:
        merge("input", spec, given.get(spec.name))


def quoted(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names)) or "none"


def named_extents(inputs: Iterable[tuple[TensorSpec, Shape]]) -> dict[str, int]:
    """The value of each named extent. Engines let inputs disagree on one; it is UNKNOWN then."""
    extents: dict[str, int] = {}
    for spec, shape in inputs:
        for name, extent in zip(spec.dimension_names, shape, strict=False):
            if name and extents.setdefault(name, extent) != extent:
                extents[name] = UNKNOWN
    return extents


def predict(spec: TensorSpec, extents: dict[str, int]) -> Shape | None:
    """The shape that follows from the named extents, if one does. The model may prove it wrong."""
    if spec.shape is None:
        return None
    shape = tuple(
        extents.get(name, UNKNOWN) if extent == UNKNOWN else extent
        for extent, name in zip_longest(spec.shape, spec.dimension_names)
    )
    return shape if is_known(shape) else None


def open_axes(spec: TensorSpec) -> list[int]:
    """Of a tensor whose rank is open, only the first is known to be open."""
    declared = (UNKNOWN,) if spec.shape is None else spec.shape
    return [axis for axis, extent in enumerate(declared) if extent == UNKNOWN]


def name_at(spec: TensorSpec, axis: int) -> str:
    return spec.dimension_names[axis] if axis < len(spec.dimension_names) else ""
