"""The rules of `state={output: input}`: which tensors pair up, and the first state. No I/O."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from nnburst_shared.contract import shapes
from nnburst_shared.contract.elements import name_of
from nnburst_shared.contract.errors import InvalidArgumentError
from nnburst_shared.contract.types import UNKNOWN, Interface, Shape, TensorSpec


class StatePair(NamedTuple):
    output: TensorSpec
    input: TensorSpec


def find_pairs(
    interface: Interface, patterns: Iterable[tuple[str, str]], label: str
) -> list[StatePair]:
    """In the order of the inputs. Each * of an input stands for what the output's has matched."""
    by_input: dict[str, StatePair] = {}
    for output, input_ in patterns:
        try:
            for pair in _matches(interface, output, input_):
                _check_alike(pair)
                if (other := by_input.setdefault(pair.input.name, pair)) != pair:
                    both = shapes.quoted([other.output.name, pair.output.name])
                    raise ValueError(f"the outputs {both} would both be {pair.input.name!r}")
        except ValueError as error:
            raise InvalidArgumentError(
                f"the state {{{output!r}: {input_!r}}} does not fit {label}: {error}"
            ) from None
    return [by_input[spec.name] for spec in interface.inputs if spec.name in by_input]


def with_state(interface: Interface, pairs: Sequence[StatePair]) -> Interface:
    """What clients see: the state is neither needed as an input, nor given as a result."""

    def mark(specs: Iterable[TensorSpec], state: Sequence[TensorSpec]) -> tuple[TensorSpec, ...]:
        return tuple(replace(spec, optional=True) if spec in state else spec for spec in specs)

    return interface._replace(
        inputs=mark(interface.inputs, [pair.input for pair in pairs]),
        outputs=mark(interface.outputs, [pair.output for pair in pairs]),
        is_stateful=True,
    )


def row_names(inputs: Iterable[TensorSpec]) -> set[str]:
    """What the model calls the open first extents of these inputs. "" if one has no name."""
    return {shapes.name_at(spec, 0) for spec in inputs if shapes.open_axes(spec)[:1] == [0]}


def state_row_axis(pair: StatePair, names: set[str]) -> int | None:
    """`names` are the `row_names` of the inputs that are no state."""
    axes = shapes.open_axes(spec := pair.input)
    named = [axis for axis in axes if shapes.name_at(spec, axis) in names - {""}]
    unnamed = [axis for axis in axes if names and not shapes.name_at(spec, axis)]
    # Without names, only a lone open extent or the first axis can be taken for the rows.
    return next(iter(named or [axis for axis in unnamed if not axis or len(axes) == 1]), None)


def first_shape(pair: StatePair, given: Sequence[tuple[TensorSpec, Shape]]) -> Shape:
    """The shape of the zeros that a client starts with. `given` are the call's own inputs."""
    spec, extents = pair.input, shapes.named_extents(given)
    row_axis = state_row_axis(pair, row_names(other for other, _ in given))
    rows = {shape[0] for other, shape in given if shapes.open_axes(other)[:1] == [0] and shape}

    def extent_at(axis: int) -> int:
        name, later = shapes.name_at(spec, axis), shapes.name_at(pair.output, axis)
        if axis == row_axis:
            return extents.get(name, min(rows) if len(rows) == 1 else UNKNOWN)
        if name in extents:
            return extents[name] if later in (name, "") else UNKNOWN
        is_fixed = pair.output.shape is not None and axis not in shapes.open_axes(pair.output)
        return UNKNOWN if is_fixed or (name and name == later) else 0

    shape = tuple(n if n != UNKNOWN else extent_at(a) for a, n in enumerate(spec.shape or ()))
    if spec.shape is None or spec.value_type or UNKNOWN in shape:
        raise InvalidArgumentError(
            f"the first shape of the state {spec.name!r} {spec.value_type or shapes.describe(spec)}"
            f" cannot be known; pass {spec.name!r} as an input of the first call"
        )
    return shape


def _matches(interface: Interface, output: str, input_: str) -> Iterator[StatePair]:
    if output.count("*") != input_.count("*"):
        raise ValueError("both names need the same number of *")
    inputs = {spec.name: spec for spec in interface.inputs}
    pattern = _compile(output)
    found = [(spec, match) for spec in interface.outputs if (match := pattern.fullmatch(spec.name))]
    if not found:
        names = shapes.quoted(spec.name for spec in interface.outputs)
        raise ValueError(f"{output!r} matches none of its outputs, which are {names}")
    for spec, match in found:
        name = "".join(map(str.__add__, input_.split("*"), (*match.groups(), "")))
        if name not in inputs:
            raise ValueError(f"it has no input {name!r}; it has {shapes.quoted(inputs)}")
        yield StatePair(spec, inputs[name])


def _compile(pattern: str) -> re.Pattern[str]:
    first, *others = map(re.escape, pattern.split("*"))
    # Atomic groups, or a pattern with many stars could backtrack for hours.
    parts = [f"(?>(.*?){text})" for text in others[:-1]] + [f"(.*){text}" for text in others[-1:]]
    return re.compile(first + "".join(parts), re.DOTALL)


def _check_alike(pair: StatePair) -> None:
    def describe(spec: TensorSpec) -> str:
        scale = f" {tuple(spec.quantisation)}" if spec.quantisation else ""
        kind = spec.value_type or f"{name_of(spec.dtype)}{scale} of shape {shapes.describe(spec)}"
        return f"{spec.name!r} is {kind}"

    kinds = {(spec.dtype, spec.value_type, spec.quantisation) for spec in pair}
    declared = [spec.shape for spec in pair if spec.shape is not None and not spec.is_shape_a_hint]
    if len(kinds) > 1 or (len(declared) == 2 and not shapes.agree(*declared)):
        raise ValueError(f"the types differ: {describe(pair.output)}, and {describe(pair.input)}")
