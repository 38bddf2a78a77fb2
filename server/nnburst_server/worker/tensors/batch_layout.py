"""Where a model's tensors have their rows, and which extents are padded. No I/O."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from nnburst_shared.contract import shapes
from nnburst_shared.contract.elements import name_of
from nnburst_shared.contract.errors import InvalidArgumentError
from nnburst_shared.contract.types import Interface, PadValue, PrepareOptions, TensorSpec

from ...backends import Program
from ...backends.rows import RowAxes
from .pairs import StatePair, row_names, state_row_axis

PaddedAxes = Mapping[int, int]
"""For each padded axis of a tensor, which of a request's lengths it has."""


class BatchLayout(NamedTuple):
    input_rows: Mapping[str, int]
    """The axis of each input that has rows. The others must be equal throughout a batch."""
    output_rows: Mapping[str, int]
    padded_inputs: Mapping[str, PaddedAxes]
    padded_outputs: Mapping[str, PaddedAxes]
    fills: Mapping[str, object]


def plan_batches(
    interface: Interface, pairs: Sequence[StatePair], options: PrepareOptions, label: str
) -> BatchLayout:
    try:
        input_rows, output_rows = _find_rows(interface, pairs)
    except ValueError as error:
        raise InvalidArgumentError(
            f"{label} cannot be batched: {error}; leave max_batch at 1"
        ) from None
    layout = BatchLayout(input_rows, output_rows, {}, {}, {})
    try:
        if options.pad and pairs:
            raise ValueError("the padding would enter its state; leave out `pad` or `state`")
        layout = _with_padding(layout, interface, dict(options.pad)) if options.pad else layout
        if options.max_batch == 1:
            raise ValueError("only batches are padded; set max_batch above 1")
    except ValueError as error:
        raise InvalidArgumentError(f"{label} cannot be padded: {error}") from None
    return layout


def unbatched_reason(engine: Program, pairs: Sequence[StatePair]) -> str:
    """Why the model's requests could not run together, if anything says so."""
    try:
        axes = RowAxes(*_find_rows(engine.interface, pairs))
    except ValueError as error:
        return str(error)
    return engine.follow_rows(axes).unbatched_reason


def _find_rows(
    interface: Interface, pairs: Sequence[StatePair]
) -> tuple[dict[str, int], dict[str, int]]:
    state = {pair.input.name for pair in pairs}
    required = [spec for spec in interface.inputs if not spec.optional and spec.name not in state]
    if interface.is_stateful or not required:
        raise ValueError("it has state of its own" if required else "it has no inputs")
    names = row_names(required)

    def axis_of(spec: TensorSpec) -> int | None:
        axes = shapes.open_axes(spec)
        named = [axis for axis in axes if shapes.name_at(spec, axis) in names - {""}]
        return named[0] if named else 0 if axes[:1] == [0] else None

    def not_open(spec: TensorSpec) -> ValueError:
        return ValueError(f"the first extent of {spec.name!r} {shapes.describe(spec)} is not open")

    inputs = {spec.name: axis for spec in required if (axis := axis_of(spec)) is not None}
    if not inputs:
        raise not_open(required[0])
    outputs = {}
    for pair in pairs:
        if (axis := state_row_axis(pair, names)) is None:
            raise ValueError(
                f"no extent of the state {pair.input.name!r} {shapes.describe(pair.input)} is "
                "known to be the batch"
            )
        inputs[pair.input.name] = outputs[pair.output.name] = axis
    for spec in interface.outputs:
        if (axis := outputs.get(spec.name, axis_of(spec))) is None:
            raise not_open(spec)
        outputs[spec.name] = axis
    return inputs, outputs


def _with_padding(
    layout: BatchLayout, interface: Interface, values: Mapping[str, PadValue]
) -> BatchLayout:
    specs = {spec.name: spec for spec in interface.inputs if not spec.optional}
    lengths: dict[object, int] = {}
    padded, fills = {}, {}
    for name, value in values.items():
        if not (spec := specs.get(name)):
            raise ValueError(f"it has no input {name!r}; it has {shapes.quoted(specs)}")
        axes = _other_open_axes(spec, layout.input_rows)
        if name not in layout.input_rows or not axes:
            raise ValueError(f"{_shown(spec)} needs an open extent besides its rows")
        keys = {axis: shapes.name_at(spec, axis) or (name, axis) for axis in axes}
        padded[name] = {axis: lengths.setdefault(key, len(lengths)) for axis, key in keys.items()}
        fills[name] = _fill(spec, value)
    for spec in specs.values():
        if spec.name not in padded and (common := lengths.keys() & spec.dimension_names):
            raise ValueError(f"{_shown(spec)} has the extent {common.pop()!r} too; add it to `pad`")
    known = _names_besides_rows(specs.values(), layout.input_rows)
    cut = {}
    for spec in interface.outputs:
        names = {a: shapes.name_at(spec, a) for a in _other_open_axes(spec, layout.output_rows)}
        if spec.shape is None or spec.is_shape_a_hint or not known.issuperset(names.values()):
            raise ValueError(
                f"the output {_shown(spec)} has an extent that is not named as one of an input's, "
                "so it cannot be cut back to a caller's length; export it with such names"
            )
        cut[spec.name] = {axis: lengths[name] for axis, name in names.items() if name in lengths}
    return layout._replace(padded_inputs=padded, padded_outputs=cut, fills=fills)


def _other_open_axes(spec: TensorSpec, rows: Mapping[str, int]) -> list[int]:
    return [axis for axis in shapes.open_axes(spec) if axis != rows.get(spec.name)]


def _names_besides_rows(specs: Iterable[TensorSpec], rows: Mapping[str, int]) -> set[str]:
    return {shapes.name_at(spec, a) for spec in specs for a in _other_open_axes(spec, rows)} - {""}


def _fill(spec: TensorSpec, value: PadValue) -> object:
    if isinstance(value, str) == spec.dtype.hasobject:
        with suppress(ArithmeticError, ValueError), np.errstate(all="raise", under="ignore"):
            fill = np.array(value, spec.dtype)[()]
            if spec.dtype.kind not in "biu" or fill == value:
                return fill
    raise ValueError(f"{value!r} is no value of {spec.name!r}, which is {name_of(spec.dtype)}")


def _shown(spec: TensorSpec) -> str:
    return f"{spec.name!r} {shapes.describe(spec)}"
