"""The notation in which operations.py gives signatures, and matching operands against them.

A form lists operands in order, each `name[:kind][/rank][?|*][=default]`. `?` may have no value, and
`*` takes one operand or more. Those after a `|` may be left out together. The default kind is
an INT32 scalar. Most kinds depend on the operation's data type, which is that of its first `data`.
"""

import re
from ast import literal_eval
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from .types import TENSOR_TYPES, OperandType

Types = tuple[OperandType, ...]

F32, F16 = OperandType.TENSOR_FLOAT32, OperandType.TENSOR_FLOAT16
U8, S8 = OperandType.TENSOR_QUANT8_ASYMM, OperandType.TENSOR_QUANT8_ASYMM_SIGNED
Y8, Y16 = OperandType.TENSOR_QUANT8_SYMM, OperandType.TENSOR_QUANT16_SYMM
U16, PER_CHANNEL = OperandType.TENSOR_QUANT16_ASYMM, OperandType.TENSOR_QUANT8_SYMM_PER_CHANNEL
I32, B8 = OperandType.TENSOR_INT32, OperandType.TENSOR_BOOL8
FLOATS: Types = (F32, F16)
QUANT8: Types = (U8, S8)
ANY_TENSOR: Types = tuple(sorted(TENSOR_TYPES))


def _real(data: OperandType) -> Types:
    return (OperandType.FLOAT16 if data == F16 else OperandType.FLOAT32,)


def _fixed(*types: OperandType) -> Callable[[OperandType], Types]:
    return lambda data: types


def _unless_float(*types: OperandType) -> Callable[[OperandType], Types]:
    return lambda data: (data,) if data in FLOATS else types


# Lowering needs the values of these, and not only their shapes.
_PARAMETER_KINDS: dict[str, Callable[[OperandType], Types]] = {
    "int": _fixed(OperandType.INT32),
    "flag": _fixed(OperandType.BOOL),
    "real": _real,
    "list": _fixed(I32),
    "subgraph": _fixed(OperandType.SUBGRAPH),
}
_KINDS = _PARAMETER_KINDS | {
    "data": lambda data: (data,),
    "same": lambda data: (data,),  # With the scale and zero point of the first data.
    "unit": lambda data: (data,),  # If quantised, over [0, 1).
    "signed_unit": lambda data: (data,),  # If quantised, over [-1, 1).
    "element": lambda data: _real(data) if data in FLOATS else (OperandType.INT32,),
    "filter": lambda data: (data,) if data in FLOATS else (data, PER_CHANNEL),
    "bias": _unless_float(I32),
    "box": _unless_float(U16),
    "anchor": _unless_float(Y16),
    "delta": _unless_float(*QUANT8),
    "cast": lambda data: (F32, F16, I32, U8) if data in (F32, F16, I32, U8) else (data,),
    "float": _fixed(*FLOATS),
    "quant": _fixed(*QUANT8),
    "ints": _fixed(I32),
    "bools": _fixed(B8),
    "u8": _fixed(U8),
    "y8": _fixed(Y8),
    "y16": _fixed(Y16),
    "tensor": _fixed(*ANY_TENSOR),
    "any": _fixed(*ANY_TENSOR, *(t for t in OperandType if t not in TENSOR_TYPES)),
}
_SPEC = re.compile(r"(\w+)(?::(\w+))?(?:/(\d))?([?*]?)(?:=(\S+))?")
FIXED_QUANTISATION = {
    ("unit", U8): (1 / 256, 0),
    ("unit", S8): (1 / 256, -128),
    ("signed_unit", U8): (1 / 128, 128),
    ("signed_unit", S8): (1 / 128, 0),
}


class OperandSpec(NamedTuple):
    name: str
    kind: str
    rank: int | None
    is_optional: bool
    is_variadic: bool
    default: Any

    @property
    def is_parameter(self) -> bool:
        return self.kind in _PARAMETER_KINDS

    def types(self, data: OperandType) -> Types:
        return _KINDS[self.kind](data)


class Form:
    """One way to give an operation's inputs, or its outputs."""

    def __init__(self, text: str) -> None:
        self.specs: list[OperandSpec] = []
        self.lengths: list[int] = []
        for group in text.split("|"):
            self.specs += map(_parse_spec, group.split())
            self.lengths.append(len(self.specs))

    def spread(self, count: int) -> list[OperandSpec] | None:
        """The spec of each of `count` operands, if the form takes that many."""
        for position, spec in enumerate(self.specs):
            if spec.is_variadic and count >= len(self.specs):
                extra = [spec] * (count - len(self.specs))
                return self.specs[:position] + extra + self.specs[position:]
        return self.specs[:count] if count in self.lengths else None

    def counts(self) -> Iterator[str]:
        more = " or more" if any(spec.is_variadic for spec in self.specs) else ""
        return (f"{length}{more}" for length in self.lengths)


class Match(NamedTuple):
    """The spec of each of an operation's operands."""

    form: Form
    inputs: list[OperandSpec]
    outputs: list[OperandSpec]


class Signature:
    def __init__(
        self,
        data_types: Types,
        *forms: str,
        outputs: str = "y:data",
        max_rank: int | None = 4,
        level: int = 5,
        level_of_type: dict[OperandType, int] | None = None,
    ) -> None:
        self.data_types = data_types
        self.max_rank = max_rank
        self._level = level
        self._level_of_type = level_of_type or {}
        self._texts = forms, outputs

    @cached_property
    def forms(self) -> list[Form]:
        return list(map(Form, self._texts[0]))

    @cached_property
    def outputs(self) -> Form:
        return Form(self._texts[1])

    def level(self, first_type: int) -> int:
        """The feature level that brought the operation for this type of its first input."""
        return self._level_of_type.get(OperandType(first_type), self._level)

    def match(self, input_types: Sequence[int], output_types: Sequence[int]) -> Match:
        """Raises ValueError with the reason if no form fits."""
        if (outputs := self.outputs.spread(len(output_types))) is None:
            raise _wrong_count("outputs", [self.outputs], len(output_types))
        types = [*input_types, *output_types]
        nearest: tuple[int, str] | None = None
        for form in self.forms:
            if (inputs := form.spread(len(input_types))) is not None:
                if not (misfit := self._misfit(inputs + outputs, types, len(inputs))):
                    return Match(form, inputs, outputs)
                nearest = max(nearest or misfit, misfit)
        if nearest:
            raise ValueError(nearest[1])
        raise _wrong_count("inputs", self.forms, len(input_types))

    def _misfit(
        self, specs: list[OperandSpec], types: list[int], inputs: int
    ) -> tuple[int, str] | None:
        first = next((at for at, spec in enumerate(specs) if spec.kind == "data"), None)
        data = F32 if first is None else types[first]
        for at in range(len(specs)) if first is None else (first, *range(len(specs))):
            allowed = self.data_types if at == first else specs[at].types(OperandType(data))
            if types[at] not in allowed:
                role = f"input {at}" if at < inputs else f"output {at - inputs}"
                expected = " or ".join(kind.name for kind in allowed)
                got = OperandType(types[at]).name
                return at, f"{role} ({specs[at].name}) must be {expected}, not {got}"
        return None


def _parse_spec(word: str) -> OperandSpec:
    found = _SPEC.fullmatch(word)
    assert found, word
    name, kind, rank, mark, default = found.groups()
    return OperandSpec(
        name,
        kind or "int",
        int(rank) if rank else None,
        mark == "?",
        mark == "*",
        literal_eval(default) if default else None,
    )


def _wrong_count(role: str, forms: Sequence[Form], count: int) -> ValueError:
    counts = sorted({text for form in forms for text in form.counts()}, key=lambda t: (len(t), t))
    return ValueError(f"it takes {' or '.join(counts)} {role}, not {count}")
