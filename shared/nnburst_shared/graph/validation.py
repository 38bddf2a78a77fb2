"""The HAL's rules for a graph. No I/O."""

import graphlib
from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple

from ..contract import limits, shapes
from ..contract.errors import InvalidArgumentError, past_limit
from ..contract.types import FEATURE_LEVELS, Shape
from ..contract.validation import check_hints
from .operand_rules import check_operand, is_extension
from .operations import SIGNATURES
from .signatures import FIXED_QUANTISATION, Match, OperandSpec, Signature
from .types import (
    EXTENSION_SHIFT,
    QUANTISED_TYPES,
    Lifetime,
    Model,
    Operand,
    OperandType,
    Operation,
    OperationType,
    Subgraph,
    declared_shape,
)

MAIN = -1
"""Where the main subgraph's index in `referenced` would be."""
NEVER = 99
"""The feature level of an extension's operation."""
_WRITTEN = Lifetime.TEMPORARY_VARIABLE, Lifetime.SUBGRAPH_OUTPUT
_type_of = attrgetter("type", "scale", "zero_point", "channel_scales", "channel_dim")
_CONDITION = Operand(OperandType.TENSOR_BOOL8, (1,))


class CheckedGraph(NamedTuple):
    label: str
    """Goes before the name of an operand or operation in a message."""
    subgraph: Subgraph
    matches: list[Match | None]
    """For each operation; None for an extension's."""
    levels: list[int]
    """The feature level that each operation needs, its subgraphs included."""


def check_model(model: Model) -> dict[int, CheckedGraph]:
    """Each subgraph by its index, after those that it refers to."""
    check_hints((), model.extension_name_to_prefix)
    subgraphs = dict(enumerate((model.main, *model.referenced), MAIN))
    if (count := sum(len(s.operands) for s in subgraphs.values())) > limits.GRAPH_OPERANDS:
        raise past_limit("operands in a graph", count, limits.GRAPH_OPERANDS)
    labels = {index: "" if index == MAIN else f"subgraph {index}, " for index in subgraphs}
    for index, subgraph in subgraphs.items():
        _check_operands(labels[index], subgraph, model)
    checked: dict[int, CheckedGraph] = {}
    for index in _callees_first(subgraphs):
        checked[index] = _check_operations(labels[index], subgraphs[index], model, checked)
    return checked


def name_operation(label: str, index: int, operation: Operation) -> str:
    name = OperationType(operation.type).name if operation.type in SIGNATURES else operation.type
    return f"{label}operation {index} ({name})"


def check_rank(signature: Signature, spec: OperandSpec, shape: Shape) -> None:
    if spec.rank is not None and len(shape) != spec.rank:
        raise ValueError(f"{spec.name} must have rank {spec.rank}, and has the shape {shape}")
    if signature.max_rank and len(shape) > signature.max_rank:
        raise ValueError(
            f"{spec.name} may have rank {signature.max_rank} at most, and has the shape {shape}"
        )


def _check_operands(label: str, subgraph: Subgraph, model: Model) -> None:
    for index, operand in enumerate(subgraph.operands):
        try:
            check_operand(operand, model)
        except ValueError as error:
            raise InvalidArgumentError(f"{label}operand {index}: {error}") from None
    for role, indexes, lifetime in (
        ("input_indexes", subgraph.input_indexes, Lifetime.SUBGRAPH_INPUT),
        ("output_indexes", subgraph.output_indexes, Lifetime.SUBGRAPH_OUTPUT),
    ):
        unlisted = {
            at for at, operand in enumerate(subgraph.operands) if operand.lifetime == lifetime
        }
        for index in indexes:
            if index not in unlisted:
                raise InvalidArgumentError(
                    f"{label}operand {index}: {role} lists it, and it is no {lifetime.name}, "
                    "does not exist, or is listed twice"
                )
            unlisted.remove(index)
        if unlisted:
            raise InvalidArgumentError(
                f"{label}operand {min(unlisted)}: it is a {lifetime.name}, and {role} lacks it"
            )
        if not indexes:
            raise InvalidArgumentError(
                f"{label}{role} is empty; a graph needs at least one operand there"
            )


def _callees_first(subgraphs: dict[int, Subgraph]) -> list[int]:
    callees = {
        index: {o.location.offset for o in subgraph.operands if o.lifetime == Lifetime.SUBGRAPH}
        for index, subgraph in subgraphs.items()
    }
    try:
        order = list(graphlib.TopologicalSorter(callees).static_order())
    except graphlib.CycleError as error:
        raise InvalidArgumentError(
            f"operands of the subgraphs {error.args[1]} refer to each other in a cycle"
        ) from None
    if unused := subgraphs.keys() - {MAIN}.union(*callees.values()):
        raise InvalidArgumentError(f"subgraph {min(unused)}: no operand refers to it")
    depths: dict[int, int] = {}
    for index in order:
        depths[index] = 1 + max((depths[callee] for callee in callees[index]), default=0)
    if depths[MAIN] > limits.GRAPH_DEPTH:
        raise past_limit("nested subgraphs", depths[MAIN], limits.GRAPH_DEPTH)
    return order


def _check_operations(
    label: str, subgraph: Subgraph, model: Model, callees: dict[int, CheckedGraph]
) -> CheckedGraph:
    checked = CheckedGraph(label, subgraph, [], [])
    operands = subgraph.operands
    unwritten = {index for index, operand in enumerate(operands) if operand.lifetime in _WRITTEN}
    for index, operation in enumerate(subgraph.operations):
        try:
            _check_data_flow(operation, operands, unwritten)
            match, level = _check_operation(operation, operands, model, callees)
        except ValueError as error:
            raise InvalidArgumentError(
                f"{name_operation(label, index, operation)}: {error}"
            ) from None
        checked.matches.append(match)
        checked.levels.append(level)
    if unwritten:
        raise InvalidArgumentError(f"{label}operand {min(unwritten)}: no operation writes it")
    return checked


def _check_data_flow(
    operation: Operation, operands: Sequence[Operand], unwritten: set[int]
) -> None:
    for index in *operation.inputs, *operation.outputs:
        if not 0 <= index < len(operands):
            raise ValueError(f"it uses operand {index}, and there are {len(operands)}")
    for index in operation.inputs:
        if index in unwritten:
            raise ValueError(
                f"it reads operand {index} before any operation has written it; "
                "operations go in execution order, and cannot form a cycle"
            )
    for index in operation.outputs:
        if index not in unwritten:
            lifetime = Lifetime(operands[index].lifetime)
            state = "has been written already" if lifetime in _WRITTEN else f"is {lifetime.name}"
            raise ValueError(f"it writes operand {index}, which {state}")
        unwritten.remove(index)


def _check_operation(
    operation: Operation,
    operands: Sequence[Operand],
    model: Model,
    callees: dict[int, CheckedGraph],
) -> tuple[Match | None, int]:
    if is_extension(operation.type, model):
        return None, NEVER
    if not (signature := SIGNATURES.get(operation.type)):
        raise ValueError("there is no such operation type")
    inputs = [operands[index] for index in operation.inputs]
    outputs = [operands[index] for index in operation.outputs]
    if any(operand.type >> EXTENSION_SHIFT for operand in (*inputs, *outputs)):
        raise ValueError("only an extension's operation can take an extension's operand")
    match = signature.match([o.type for o in inputs], [o.type for o in outputs])
    for spec, operand in zip(match.inputs, inputs, strict=True):
        if spec.is_optional:  # One that is left out may declare any shape.
            continue
        if operand.lifetime == Lifetime.NO_VALUE:
            raise ValueError(f"{spec.name} needs a value")
        if operand.dimensions:
            check_rank(signature, spec, operand.dimensions)
    _check_output_quantisation(match, inputs, outputs)
    called = [callees[o.location.offset] for o in inputs if o.lifetime == Lifetime.SUBGRAPH]
    if not called:
        return match, signature.level(inputs[0].type)
    _check_control_flow(operation, inputs, outputs, [callee.subgraph for callee in called])
    return match, max(FEATURE_LEVELS[0], *(level for callee in called for level in callee.levels))


def _check_output_quantisation(match: Match, inputs: list[Operand], outputs: list[Operand]) -> None:
    for spec, output in zip(match.outputs, outputs, strict=True):
        if output.type not in QUANTISED_TYPES:
            continue
        found = output.scale, output.zero_point
        if spec.kind == "same":
            pairs = zip(match.inputs, inputs, strict=True)
            expected = [(o.scale, o.zero_point) for other, o in pairs if other.kind == "data"]
        else:
            expected = [FIXED_QUANTISATION.get((spec.kind, OperandType(output.type)), found)]
        for wanted in expected:
            if wanted != found:
                raise ValueError(
                    f"{spec.name} must have the scale and zero point {wanted}, not {found}"
                )


def _check_control_flow(
    operation: Operation, inputs: list[Operand], outputs: list[Operand], called: list[Subgraph]
) -> None:
    if len(called) != 2:
        raise ValueError("a subgraph cannot be passed as a value")
    first, second = called
    values = inputs[3 if operation.type == OperationType["IF"] else 2 :]
    for subgraph in called:
        _check_passing("its values and a subgraph's inputs", values, _ends(subgraph, "input"))
    if operation.type == OperationType["IF"]:
        _check_passing("its condition and a BOOL8 of shape (1,)", inputs[:1], [_CONDITION])
        for subgraph in called:
            _check_passing("its outputs and a branch's", outputs, _ends(subgraph, "output"))
        return
    results = _ends(second, "output")
    _check_passing("its condition and a BOOL8 of shape (1,)", _ends(first, "output"), [_CONDITION])
    _check_passing("its body's outputs and the first values", results, values[: len(results)])
    _check_passing("its outputs and the first of its body's", outputs, results[: len(outputs)])


def _ends(subgraph: Subgraph, role: str) -> list[Operand]:
    indexes = subgraph.input_indexes if role == "input" else subgraph.output_indexes
    return [subgraph.operands[index] for index in indexes]


def _check_passing(what: str, ours: list[Operand], theirs: list[Operand]) -> None:
    if len(ours) != len(theirs):
        raise ValueError(f"{what} differ in number: {len(ours)} and {len(theirs)}")
    for position, (a, b) in enumerate(zip(ours, theirs, strict=True)):
        first, second = declared_shape(a), declared_shape(b)
        if _type_of(a) != _type_of(b):
            raise ValueError(f"{what} differ in type or quantisation at position {position}")
        if first is not None and second is not None and not shapes.agree(first, second):
            raise ValueError(f"{what} differ at position {position}: {first} and {second}")
