"""Builds a hal.Model from Python values, by the operations' signatures."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from nnburst_shared.contract.errors import InvalidArgumentError
from nnburst_shared.graph.operations import SIGNATURES
from nnburst_shared.graph.signatures import FIXED_QUANTISATION, Form, OperandSpec, Signature
from nnburst_shared.graph.types import (
    DTYPES,
    QUANTISED_TYPES,
    TENSOR_TYPES,
    ConstantPool,
    Lifetime,
    Location,
    Model,
    Operand,
    OperandType,
    Operation,
    OperationType,
    Subgraph,
)
from nnburst_shared.graph.validation import check_model

from ._operands import relocated, stored_as, tensor


@dataclass(frozen=True, eq=False)
class Value:
    """An operand of the graph that is being built."""

    builder: "ModelBuilder"
    index: int

    @property
    def operand(self) -> Operand:
        return self.builder._operands[self.index]


class ModelBuilder:
    """Each operation is a method, named in lower case: `add`, `conv_2d`, `if_`, `while_`.

    It takes its inputs by position or by name. Arrays and numbers become constants, and a hal.Model
    a subgraph. `out` gives a `hal.tensor` for each output; by default one is like the data, of a
    shape that is left open.
    """

    def __init__(self) -> None:
        self._operands: list[Operand] = []
        self._operations: list[Operation] = []
        self._inputs: list[int] = []
        self._values = bytearray()
        self._pools: list[ConstantPool] = []
        self._referenced: list[Subgraph] = []

    def input(
        self,
        name: str,
        shape: Sequence[int] = (),
        dtype: DTypeLike = "float32",
        **quantisation: Any,
    ) -> Value:
        """The arguments are those of `hal.tensor`. `shape` may also be a whole hal.Operand."""
        operand = shape if isinstance(shape, Operand) else tensor(shape, dtype, **quantisation)
        value = self._add(operand._replace(lifetime=Lifetime.SUBGRAPH_INPUT, name=name))
        self._inputs.append(value.index)
        return value

    def constant(
        self, values: ArrayLike, dtype: DTypeLike | None = None, **quantisation: Any
    ) -> Value:
        array = np.atleast_1d(np.asarray(values))
        operand = tensor(array.shape, array.dtype if dtype is None else dtype, **quantisation)
        return self._inline(operand, array)

    def pool_constant(self, pool: ConstantPool, offset: int, operand: Operand) -> Value:
        """A constant that lies in a hal.Memory. The driver copies it as the model is prepared."""
        length = int(np.prod(operand.dimensions)) * DTYPES[operand.type].itemsize
        location = Location(self._pool_index(pool), offset, length)
        return self._add(operand._replace(lifetime=Lifetime.CONSTANT_POOL, location=location))

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if (kind := name.removesuffix("_").upper()) not in OperationType.__members__:
            raise AttributeError(f"the HAL has no operation {kind}")
        return partial(self._operation, OperationType[kind])

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *(kind.name.lower() for kind in OperationType)]

    def build(
        self, outputs: Value | Sequence[Value] | Mapping[str, Value], relaxed: bool = False
    ) -> Model:
        """The validated model. A dict names its outputs."""
        listed = [outputs] if isinstance(outputs, Value) else outputs
        named = listed.items() if isinstance(listed, Mapping) else [("", value) for value in listed]
        operands = list(self._operands)
        for name, value in named:
            lifetime = Lifetime.SUBGRAPH_OUTPUT
            operands[self._own(value).index] = value.operand._replace(lifetime=lifetime, name=name)
        indexes = [value.index for _, value in named]
        main = Subgraph(operands, list(self._operations), list(self._inputs), indexes)
        model = Model(main, list(self._referenced), bytes(self._values), list(self._pools), relaxed)
        check_model(model)
        return model

    def _operation(
        self, kind: OperationType, /, *positional: Any, out: Any = None, **named: Any
    ) -> Value | list[Value]:
        signature = SIGNATURES[kind]
        given = _bind(kind.name, signature, positional, named)
        outputs = None if out is None else [out] if isinstance(out, Operand) else list(out)
        data = _data_operand(given, outputs)
        inputs = [self._input(kind.name, spec, value, data) for spec, value in given]
        results = [
            self._add(o) for o in outputs or _default_outputs(kind.name, signature, given, data)
        ]
        self._operations.append(
            Operation(kind, [v.index for v in inputs], [v.index for v in results])
        )
        return results[0] if len(results) == 1 else results

    def _input(self, operation: str, spec: OperandSpec, value: Any, data: Operand) -> Value:
        if isinstance(value, Value):
            return self._own(value)
        if isinstance(value, Model):
            location = Location(offset=self._adopt(value))
            return self._add(
                Operand(OperandType.SUBGRAPH, lifetime=Lifetime.SUBGRAPH, location=location)
            )
        kind, *others = spec.types(OperandType(data.type))
        scale = float(kind in QUANTISED_TYPES)
        if value is None:
            return self._add(Operand(kind, scale=scale, lifetime=Lifetime.NO_VALUE))
        if (scale and len(others) < 2) or kind == OperandType.SUBGRAPH:
            raise InvalidArgumentError(
                f"{spec.name} of {operation} is a {kind.name}; give a hal.Model for a subgraph, "
                "and constant(values, scale=...) for what is quantised"
            )
        if len(others) >= 2:  # Any type will do, so the value's own stands.
            return self.constant(value)
        array = np.atleast_1d(value) if kind in TENSOR_TYPES else np.asarray(value)
        return self._inline(Operand(kind, array.shape), array)

    def _inline(self, operand: Operand, array: Any) -> Value:
        content = stored_as(array, operand)
        self._values += bytes(-len(self._values) % 4)
        location = Location(0, len(self._values), len(content))
        self._values += content
        return self._add(operand._replace(lifetime=Lifetime.CONSTANT_COPY, location=location))

    def _adopt(self, model: Model) -> int:
        """Takes in a model's subgraphs and constants, and returns the index of its main one."""
        self._values += bytes(-len(self._values) % 4)
        pools = [self._pool_index(pool) for pool in model.pools]
        moves = len(self._values), pools, len(self._referenced)
        self._referenced += [relocated(graph, *moves) for graph in (*model.referenced, model.main)]
        self._values += model.operand_values
        return len(self._referenced) - 1

    def _pool_index(self, pool: ConstantPool) -> int:
        if pool not in self._pools:
            self._pools.append(pool)
        return self._pools.index(pool)

    def _add(self, operand: Operand) -> Value:
        self._operands.append(operand)
        return Value(self, len(self._operands) - 1)

    def _own(self, value: Value) -> Value:
        if getattr(value, "builder", None) is not self:
            raise InvalidArgumentError(f"{value!r} is no value of this builder")
        return value


_Given = list[tuple[OperandSpec, Any]]


def _bind(
    name: str, signature: Signature, positional: Sequence[Any], named: dict[str, Any]
) -> _Given:
    for form in signature.forms:
        values = dict(zip((spec.name for spec in form.specs), positional, strict=False))
        fits = len(positional) <= len(form.specs) and values.keys().isdisjoint(named)
        if fits and (given := _fill(form, values | named)) is not None:
            return given
    forms = " or ".join(f"({', '.join(s.name for s in form.specs)})" for form in signature.forms)
    raise InvalidArgumentError(f"{name} takes {forms}; got {len(positional)} values and {[*named]}")


def _fill(form: Form, values: dict[str, Any]) -> _Given | None:
    if values.keys() - {spec.name for spec in form.specs}:
        return None
    last = max((at for at, spec in enumerate(form.specs) if spec.name in values), default=0)
    given: _Given = []
    for spec in form.specs[: min(length for length in form.lengths if length > last)]:
        value = values.get(spec.name, spec.default)
        if (value is None and not spec.is_optional) or (
            spec.kind == "int" and isinstance(value, float)
        ):
            return None
        is_many = spec.is_variadic and isinstance(value, list | tuple)
        given += [(spec, item) for item in (value if is_many else [value])]
    return given


def _data_operand(given: _Given, outputs: list[Operand] | None) -> Operand:
    """The operand whose type the others follow."""
    for spec, value in given:
        if spec.kind == "data" and isinstance(value, Value):
            return value.operand
    return outputs[0] if outputs else tensor()


def _default_outputs(
    name: str, signature: Signature, given: _Given, data: Operand
) -> list[Operand]:
    values = {spec.name: value for spec, value in given}
    if graph := values.get("then") or values.get("body"):
        results = (graph.main.operands[index] for index in graph.main.output_indexes)
        return [o._replace(lifetime=Lifetime.TEMPORARY_VARIABLE, name="") for o in results]
    count = signature.outputs.lengths[0]
    if signature.outputs.specs[0].is_variadic:
        count = values["count"] if name == "SPLIT" else 1 if values["merge"] else 2
    outputs = []
    for spec in signature.outputs.spread(count) or ():
        kind = data.type if spec.kind == "cast" else spec.types(OperandType(data.type))[0]
        quantisation = FIXED_QUANTISATION.get((spec.kind, OperandType(kind)))
        if kind == data.type and kind in QUANTISED_TYPES:
            quantisation = quantisation or (data.scale, data.zero_point)
        elif kind in QUANTISED_TYPES:
            raise InvalidArgumentError(f"{name} needs `out`, to say how {spec.name} is quantised")
        scale, zero_point = quantisation or (0.0, 0)
        outputs.append(Operand(kind, (), scale, zero_point))
    return outputs
