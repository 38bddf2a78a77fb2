"""Runs one case through the client and the driver."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np

from nnburst_shared.contract import limits
from nnburst_shared.contract.errors import (
    DeviceUnavailableError,
    Error,
    GeneralFailureError,
    InvalidArgumentError,
    MissedDeadlineError,
)
from nnburst_shared.contract.shapes import is_known
from nnburst_shared.contract.types import Array, OutputShape
from nnburst_shared.graph.types import declared_shape

from ... import hal
from .judging import find_fault
from .vectors import Case

PASSED, FAILED, UNSUPPORTED = "passed", "failed", "unsupported"
_PATIENCE_SECONDS = 120
_ENDLESS_LOOP_TIMEOUT_NS = 1_000_000
_Shapes = Sequence[OutputShape] | None


class Verdict(NamedTuple):
    outcome: str
    reason: str = ""


def _through_burst(model: hal.PreparedModel, request: hal.Request, loop: int | None) -> _Shapes:
    with model.configure_execution_burst() as burst:
        return burst.execute(request, deadline=_deadline(), loop_timeout=loop).output_shapes


def _synchronously(model: hal.PreparedModel, request: hal.Request, loop: int | None) -> _Shapes:
    return model.execute(request, deadline=_deadline(), loop_timeout=loop).output_shapes


def _reusably(model: hal.PreparedModel, request: hal.Request, loop: int | None) -> _Shapes:
    with model.create_reusable_execution(request, loop_timeout=loop) as execution:
        execution.compute(_deadline())
        return execution.compute(_deadline()).output_shapes


def _fenced(model: hal.PreparedModel, request: hal.Request, loop: int | None) -> _Shapes:
    with model.execute_fenced(request, deadline=_deadline(), loop_timeout=loop) as fence:
        fence.wait()
    return None


PATHS: dict[str, Callable[[hal.PreparedModel, hal.Request, int | None], _Shapes]] = {
    "burst": _through_burst,
    "synchronous": _synchronously,
    "reusable": _reusably,
    "fenced": _fenced,
}


def run_case(device: hal.Device, case: Case, path: str, open_shapes: bool) -> Verdict:
    main = _with_open_outputs(case.main) if open_shapes and not case.expects_failure else case.main
    shapes_out = [
        declared_shape(o) for o in main.operands if o.lifetime == hal.Lifetime.SUBGRAPH_OUTPUT
    ]
    if path == "fenced" and not case.expects_failure and not all(map(is_known, shapes_out)):
        return Verdict(UNSUPPORTED, "a fenced execution needs outputs of known shapes")
    with ExitStack() as stack:
        model = _model(case._replace(main=main), stack)
        try:
            try:
                prepared = stack.enter_context(device.prepare_model(model, deadline=_deadline()))
            except InvalidArgumentError:
                if not case.expects_failure and not all(device.get_supported_operations(model)):
                    return Verdict(UNSUPPORTED, "the device lacks an operation")
                raise
            results = [np.empty(array.size, array.dtype) for array in case.expected]
            request = hal.Request(list(map(_input, case.inputs)), list(map(_raw, results)))
            loop_timeout = (
                _ENDLESS_LOOP_TIMEOUT_NS if case.expects_failure else limits.LOOP_TIMEOUT_NS
            )
            shapes = PATHS[path](prepared, request, loop_timeout)
        except DeviceUnavailableError:
            raise
        except Error as error:
            is_refusal = isinstance(
                error, InvalidArgumentError | GeneralFailureError | MissedDeadlineError
            )
            return (
                Verdict(PASSED)
                if case.expects_failure and is_refusal
                else Verdict(FAILED, str(error))
            )
    if case.expects_failure:
        return Verdict(FAILED, "it ran, and should have failed")
    fault = find_fault(case, results, shapes)
    return Verdict(FAILED if fault else PASSED, fault)


def _deadline() -> int | None:
    return hal.deadline_after(_PATIENCE_SECONDS)


def _model(case: Case, stack: ExitStack) -> hal.Model:
    pools = []
    if case.pool_values:
        pools.append(pool := stack.enter_context(hal.Memory(len(case.pool_values))))
        pool.buf[:] = case.pool_values
    return hal.Model(case.main, case.referenced, case.inline_values, pools, case.relaxed)


def _with_open_outputs(graph: hal.Subgraph) -> hal.Subgraph:
    operands = [
        operand._replace(dimensions=(0,) * len(operand.dimensions))
        if operand.lifetime == hal.Lifetime.SUBGRAPH_OUTPUT
        else operand
        for operand in graph.operands
    ]
    return graph._replace(operands=operands)


def _raw(array: Array) -> memoryview:
    """Returns the array as plain bytes. An empty output gets one byte."""
    return array.reshape(-1).view(np.uint8).data if array.size else memoryview(bytearray(1))


def _input(array: Array | None) -> memoryview | None:
    return None if array is None else _raw(array)
