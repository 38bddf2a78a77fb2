"""Recurrent operations. QUANTIZED_LSTM is defined by its integer arithmetic, and runs in NumPy."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ..activation import activate
from ..net import FLOAT, Tensor, concat
from .cells import Cell, LstmCell, RnnCell, times
from .movement import pad

_CellType = type[RnnCell] | type[LstmCell]
_QUANTISED_GATE_LIMIT = 8


def _once(cell: Cell, x: Tensor) -> list[Tensor]:
    x.expect("x", cell.states[0].shape[0], x.shape[1])
    return list(cell.step(cell.weigh(x), *cell.states))


def _over_time(
    cell: Cell, x: Tensor, aux: Tensor | None, time_major: int, backward: bool = False
) -> tuple[Tensor, list[Tensor]]:
    """The output at every time, and the last states."""
    order = (0, 1, 2) if time_major else (1, 0, 2)
    if aux:
        aux.expect("aux", *x.shape[:2], aux.shape[2])
    weighed = cell.weigh(x, aux).transpose(*order)
    if weighed.shape[1] != cell.states[0].shape[0]:
        raise ValueError(f"x of shape {x.shape} has another batch than h")
    *states, outputs = x.net.scan(cell.step, cell.states, weighed, backward)
    return outputs.transpose(*order), states


def _lstm(x: Tensor, **given: Any) -> list[Tensor]:
    cell = LstmCell(given)
    h, c = _once(cell, x)
    scratch = np.zeros((x.shape[0], len(cell.gates) * cell.units), FLOAT)
    return [x.net.constant(scratch), h, c, h]


def _unidirectional(kind: _CellType, x: Tensor, time_major: int, **given: Any) -> list[Tensor]:
    outputs, states = _over_time(kind(given), x, None, time_major)
    return [outputs, *states][: len(x.net.results)]


def _bidirectional(
    kind: _CellType, x: Tensor, aux: Tensor | None, time_major: bool, merge: bool, **given: Any
) -> list[Tensor]:
    forward, backward = kind(given, "forward_"), kind(given, "backward_")
    if forward.has_aux_weights != backward.has_aux_weights:
        raise ValueError("both directions need aux weights, or neither")
    shared_aux = aux if forward.has_aux_weights else None
    # Without weights for it, aux is the backward cell's own input.
    backward_x = aux if aux and not shared_aux else x
    ahead, ahead_states = _over_time(forward, x, shared_aux, time_major)
    behind, behind_states = _over_time(backward, backward_x, shared_aux, time_major, backward=True)
    outputs = [concat([ahead, behind], 2)] if merge else [ahead, behind]
    return outputs if len(outputs) == len(x.net.results) else outputs + ahead_states + behind_states


def _svdf(
    x: Tensor,
    feature_weights: Tensor,
    time_weights: Tensor,
    bias: Tensor | None,
    state: Tensor,
    rank: int,
    activation: int,
) -> list[Tensor]:
    batch, (filters, length) = x.shape[0], time_weights.shape
    past = state.expect("state", batch, filters * length).reshape(batch, filters, length)
    newest = times(x, feature_weights).reshape(batch, filters, 1)
    memory = concat([past.cut({2: slice(-1)}), newest], 2)
    units = filters // max(1, rank)
    y = (memory * time_weights).reshape(batch, units, rank * length).reduce("ReduceSum", [2])
    y = y.reshape(batch, units)
    if bias:
        y += bias.expect("bias", units)
    shifted = pad(memory, [[0, 0], [0, 0], [0, 1]]).cut({2: slice(1, None)})
    return [shifted.reshape(*state.shape), activate(y, activation)]


def _quantised_16bit_lstm(x: Tensor, h: Tensor, c: Tensor, **given: Tensor) -> list[Tensor]:
    # Android multiplies [x, h] by [recurrent, weights], so the columns do not match their names.
    joined = concat([x.real, h.expect("h", *c.shape).real], 1)

    def gate(name: str, function: str) -> Tensor:
        weights = concat([given[f"recurrent_{name}"], given[f"weights_{name}"]], 1)
        assert x.codes and weights.codes
        bias = given[f"bias_{name}"].expect(f"bias_{name}", c.shape[1]).cast(FLOAT)
        total: Tensor = times(joined, weights.real) + bias * (x.codes.scale * weights.codes.scale)
        return total.apply("Clip", -_QUANTISED_GATE_LIMIT, _QUANTISED_GATE_LIMIT).apply(function)

    c = gate("forget", "Sigmoid") * c.real + gate("input", "Sigmoid") * gate("cell", "Tanh")
    return [c, gate("output", "Sigmoid") * c.apply("Tanh")]


TABLE: dict[str, Callable[..., list[Tensor]]] = {
    "RNN": lambda x, **given: _once(RnnCell(given), x) * 2,
    "LSTM": _lstm,
    "UNIDIRECTIONAL_SEQUENCE_RNN": partial(_unidirectional, RnnCell),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": partial(_unidirectional, LstmCell),
    "BIDIRECTIONAL_SEQUENCE_RNN": partial(_bidirectional, RnnCell),
    "BIDIRECTIONAL_SEQUENCE_LSTM": partial(_bidirectional, LstmCell),
    "SVDF": _svdf,
    "QUANTIZED_16BIT_LSTM": _quantised_16bit_lstm,
}
