"""Compares results with a case's, within the HAL's tolerances. No I/O."""

from collections.abc import Sequence

import numpy as np

from nnburst_shared.contract.types import Array, OutputShape
from nnburst_shared.graph.types import TENSOR_TYPES

from ... import hal
from .vectors import Case

_FLOAT32_TOLERANCE = 1e-5, 5 * 2.0**-23
_FLOAT16_TOLERANCE = 5 * 2.0**-10, 5 * 2.0**-10
_MOBILENET_STEPS = 3


def find_fault(case: Case, results: Sequence[Array], shapes: Sequence[OutputShape] | None) -> str:
    """What is wrong with the results, or "". A fenced execution reports no shapes."""
    for position, (result, expected) in enumerate(zip(results, case.expected, strict=True)):
        operand = case.main.operands[case.main.output_indexes[position]]
        fault = _shape_fault(operand, expected, shapes[position]) if shapes else ""
        if case.multinomial_tolerance:
            fault = fault or _frequency_fault(case, result)
        elif position not in case.ignored:
            fault = fault or _value_fault(result.ravel()[: expected.size], expected.ravel(), case)
        if fault:
            return f"output {position} {fault}"
    return ""


def _shape_fault(operand: hal.Operand, expected: Array, found: OutputShape) -> str:
    declared, shape = operand.dimensions, found.dimensions
    is_open = not declared and operand.type in TENSOR_TYPES
    # An extent of 0 is real if the expected output is empty, and unknown if it is not.
    fits = len(declared) == len(shape) and all(
        a == b or (not a and expected.size) for a, b in zip(declared, shape, strict=True)
    )
    if (is_open or fits) and found.length == expected.nbytes:
        return ""
    return f"has the shape {shape}; expected {declared}, with {expected.size} elements"


def _tolerance(dtype: np.dtype[np.generic], case: Case) -> tuple[float, float]:
    if dtype.kind == "f":
        operands = (o for graph in (case.main, *case.referenced) for o in graph.operands)
        has_float16 = any(operand.type == hal.OperandType.TENSOR_FLOAT16 for operand in operands)
        is_coarse = case.relaxed or has_float16 or dtype == np.float16
        return _FLOAT16_TOLERANCE if is_coarse else _FLOAT32_TOLERANCE
    if dtype.kind == "b":
        return 0, 0
    return _MOBILENET_STEPS if dtype.itemsize == 1 and "mobilenet" in case.name else 1, 0


def _value_fault(found: Array, expected: Array, case: Case) -> str:
    absolute, relative = _tolerance(expected.dtype, case)
    close = np.isclose(found.astype(float), expected.astype(float), relative, absolute, True)
    if close.all():
        return ""
    at = close.argmin()
    return (
        f"has {(~close).sum()} of {close.size} values wrong; "
        f"the first, at {at}, is {found[at]} and not {expected[at]}"
    )


def _frequency_fault(case: Case, drawn: Array) -> str:
    logits = np.atleast_2d(np.asarray(case.inputs[0], float))
    weights = np.exp(logits - logits.max(1, keepdims=True))
    for row, samples in zip(weights, drawn.reshape(len(weights), -1), strict=True):
        if not 0 <= samples.min() <= samples.max() < len(row):
            return "has a class that does not exist"
        shares = np.bincount(samples, minlength=len(row)) / len(samples)
        if (gap := np.abs(shares - row / row.sum()).max()) > case.multinomial_tolerance:
            return f"has a class whose frequency is off by {gap:.3f}"
    return ""
