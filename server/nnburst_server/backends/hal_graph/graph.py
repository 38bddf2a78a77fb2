"""A validated subgraph, and what lowered and NumPy operations have in common. No I/O."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from nnburst_shared.contract import limits, shapes
from nnburst_shared.contract.errors import Error, InvalidArgumentError
from nnburst_shared.contract.types import Array, Shape
from nnburst_shared.graph.operations import SIGNATURES
from nnburst_shared.graph.signatures import OperandSpec
from nnburst_shared.graph.types import (
    CONSTANT_LIFETIMES,
    DTYPES,
    TENSOR_TYPES,
    Lifetime,
    Model,
    OperationType,
    declared_shape,
)
from nnburst_shared.graph.validation import CheckedGraph, check_rank, name_operation


class OperationCall(NamedTuple):
    """One operation."""

    position: int
    name: str
    inputs: list[tuple[OperandSpec, int]]
    outputs: Sequence[int]
    defaults: dict[str, Any]
    """For the trailing inputs that it leaves out."""


class LoweringGraph:
    def __init__(self, model: Model, checked: CheckedGraph) -> None:
        self.operands, operations, self.inputs, self.outputs = checked.subgraph
        self.constants: dict[int, Array | None] = {}
        """None for an operand that has no value."""
        self.calls = []
        self._checked = checked
        for index, operand in enumerate(self.operands):
            if operand.lifetime in CONSTANT_LIFETIMES and operand.type in DTYPES:
                pool, offset, _, _ = operand.location
                in_pool = operand.lifetime == Lifetime.CONSTANT_POOL
                content = model.pools[pool].buf if in_pool else model.operand_values
                array: Array = np.ndarray(operand.dimensions, DTYPES[operand.type], content, offset)
                self.constants[index] = array.view(np.uint8) != 0 if array.dtype == bool else array
            elif operand.lifetime in (Lifetime.NO_VALUE, Lifetime.SUBGRAPH):
                self.constants[index] = None
        for position, (operation, match) in enumerate(
            zip(operations, checked.matches, strict=True)
        ):
            if not match:
                label = name_operation(checked.label, position, operation)
                raise InvalidArgumentError(f"{label} is an extension's, and no device has that")
            left_out = match.form.specs[len(match.inputs) :]
            self.calls.append(
                OperationCall(
                    position,
                    OperationType(operation.type).name,
                    list(zip(match.inputs, operation.inputs, strict=True)),
                    operation.outputs,
                    {spec.name: spec.default for spec in left_out},
                )
            )

    def optional_inputs(self) -> set[int]:
        """Those that every reader can do without."""
        uses = [(spec.is_optional, index) for call in self.calls for spec, index in call.inputs]
        required = {index for is_optional, index in uses if not is_optional}
        return {index for _, index in uses}.intersection(self.inputs) - required

    def arguments(
        self,
        call: OperationCall,
        shape_of: Callable[[int], Shape | None],
        value_of: Callable[[OperandSpec, int], Any],
    ) -> dict[str, Any]:
        """A call's inputs by name. `shape_of` gives None for one that has no value."""
        given = dict(call.defaults)
        signature = SIGNATURES[OperationType[call.name]]
        for spec, index in call.inputs:
            shape = shape_of(index)
            if spec.is_optional and (shape is None or 0 in shape):
                given[spec.name] = None
                continue
            if shape is None:
                raise ValueError(f"{spec.name} needs a value")
            if self.operands[index].type in TENSOR_TYPES:
                check_rank(signature, spec, shape)
            if spec.is_variadic:
                given.setdefault(spec.name, []).append(value_of(spec, index))
            else:
                given[spec.name] = value_of(spec, index)
        return given

    def fit_shape(self, index: int, shape: Shape) -> Shape:
        """The shape that a result has as this operand. The HAL has no tensors of rank 0."""
        operand = self.operands[index]
        shape = shape or ((1,) if operand.type in TENSOR_TYPES else ())
        if min(shape, default=0) < 0 or math.prod(shape) > limits.GRAPH_TENSOR_ELEMENTS:
            raise ValueError(f"operand {index} cannot have the shape {shape}")
        if (declared := declared_shape(operand)) is not None and not shapes.agree(declared, shape):
            raise ValueError(
                f"operand {index} is declared as {declared}, and has the shape {shape}"
            )
        return shape

    def check_result_count(self, call: OperationCall, count: int) -> None:
        if count != len(call.outputs):
            raise ValueError(f"it has {count} results, and {len(call.outputs)} outputs")

    @contextmanager
    def blaming(self, call: OperationCall) -> Iterator[None]:
        try:
            yield
        except Error:
            raise
        except (ValueError, IndexError, OverflowError) as error:
            operation = self._checked.subgraph.operations[call.position]
            label = name_operation(self._checked.label, call.position, operation)
            raise InvalidArgumentError(f"{label}: {error}") from None
