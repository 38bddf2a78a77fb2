"""One step of a recurrent operation.

A cell multiplies its inputs by their weights apart from the step, so that a sequence needs one
large product, and only the recurrent one runs in the loop.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from ..activation import activate
from ..net import Tensor, concat

_GATES = "input", "forget", "cell", "output"
_NORM_EPSILON = 1e-8


class Cell(Protocol):
    states: list[Tensor]
    """As they start. The first is the output."""

    def weigh(self, x: Tensor, aux: Tensor | None = None) -> Tensor: ...

    def step(self, weighed: Tensor, /, *states: Tensor) -> Sequence[Tensor]: ...


def _side(given: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """The inputs, with those of one direction under their plain names."""
    own = {name.removeprefix(prefix): v for name, v in given.items() if name.startswith(prefix)}
    return {name: value for name, value in given.items() if name != "aux"} | own


def times(x: Tensor, weights: Tensor) -> Tensor:
    return x @ weights.transpose(1, 0)


class RnnCell:
    def __init__(self, given: Mapping[str, Any], prefix: str = "") -> None:
        self._given = given = _side(given, prefix)
        self._units = units = given["weights"].shape[0]
        given["recurrent"].expect("recurrent", units, units)
        given["bias"].expect("bias", units)
        self.states = [given["h"].expect("h", given["h"].shape[0], units)]
        self.has_aux_weights = bool(given.get("aux"))

    def weigh(self, x: Tensor, aux: Tensor | None = None) -> Tensor:
        weighed: Tensor = times(x, self._given["weights"]) + self._given["bias"]
        if not aux:
            return weighed
        return weighed + times(
            aux, self._given["aux"].expect("aux weights", self._units, aux.shape[-1])
        )

    def step(self, weighed: Tensor, /, *states: Tensor) -> Sequence[Tensor]:
        total = weighed + times(states[0], self._given["recurrent"])
        return [activate(total, self._given["activation"])]


class LstmCell:
    def __init__(self, given: Mapping[str, Any], prefix: str = "") -> None:
        self._given = given = _side(given, prefix)
        self.gates = _GATES if given["weights_input"] else _GATES[1:]
        self.units, width = given["recurrent_output"].shape
        batch = given["h"].shape[0]
        self.states = [
            given["h"].expect("h", batch, width),
            given["c"].expect("c", batch, self.units),
        ]
        self.has_aux_weights = bool(given.get("aux_forget"))
        self._has_norm = any(given.get(f"norm_{gate}") for gate in self.gates)
        self._recurrent = self._joined("recurrent", width).transpose(1, 0)
        if projection := given["projection"]:
            self._projection = projection.expect("projection", width, self.units).transpose(1, 0)
        elif width != self.units:
            raise ValueError(f"without a projection, h must be as wide as c, and not {width}")

    def weigh(self, x: Tensor, aux: Tensor | None = None) -> Tensor:
        weighed = times(x, self._joined("weights", x.shape[-1]))
        if aux:
            weighed += times(aux, self._joined("aux", aux.shape[-1]))
        return weighed if self._has_norm else weighed + self._joined("bias")

    def step(self, weighed: Tensor, /, *states: Tensor) -> Sequence[Tensor]:
        given, (h, c) = self._given, states
        parts = (weighed + h @ self._recurrent).split(len(self.gates), 1)
        sums = dict(zip(self.gates, parts, strict=True))

        def total(gate: str, cell: Tensor) -> Tensor:
            z = sums[gate]
            if given.get(f"peephole_{gate}"):
                z += self._of_gate("peephole", gate) * cell
            if not self._has_norm:
                return z
            norm, bias = self._of_gate("norm", gate), self._of_gate("bias", gate)
            return z.apply("LayerNormalization", norm, bias, epsilon=_NORM_EPSILON)

        forget = total("forget", c).apply("Sigmoid")
        admit = total("input", c).apply("Sigmoid") if "input" in sums else 1 - forget
        c = forget * c + admit * activate(total("cell", c), given["activation"])
        c = _limit(c, given["cell_clip"])
        h = total("output", c).apply("Sigmoid") * activate(c, given["activation"])
        if given["projection"]:
            h @= self._projection
            if bias := given["projection_bias"]:
                h += bias.expect("projection_bias", h.shape[1])
            h = _limit(h, given["projection_clip"])
        return h, c

    def _of_gate(self, stem: str, gate: str, *columns: int) -> Tensor:
        tensor: Tensor | None = self._given.get(name := f"{stem}_{gate}")
        if not tensor:
            raise ValueError(f"{name} needs a value, since its fellows have one")
        return tensor.expect(name, self.units, *columns)

    def _joined(self, stem: str, *columns: int) -> Tensor:
        return concat([self._of_gate(stem, gate, *columns) for gate in self.gates], 0)


def _limit(x: Tensor, bound: float) -> Tensor:
    return x.apply("Clip", -bound, bound) if bound > 0 else x
