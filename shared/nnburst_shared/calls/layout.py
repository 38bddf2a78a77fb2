"""Where the tensors of a call lie.

A workspace has two pools. The fixed pool holds the inputs, and the outputs whose shapes follow from
the inputs. The growable pool holds the other outputs, and is replaced when one needs more room. A
tensor may also lie in shared memory that the caller brings.
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from ..contract import shapes
from ..contract.elements import byte_size, round_up
from ..contract.errors import InvalidArgumentError
from ..contract.types import Argument, Interface, OutputShape, Shape

FIXED, GROWABLE = "fixed", "growable"
_PAGE = 4096
_LARGEST_DOUBLING = 1 << 20
# A declared shape can be wrong, so a huge output gets room only once the model has produced it.
_LARGEST_GUESS = 1 << 30


class Region(NamedTuple):
    pool: Hashable
    """FIXED, GROWABLE, or any value that stands for a pool of the caller's."""
    offset: int
    length: int
    padding: int = 0
    """Room for an input to grow into."""


class InputTensor(NamedTuple):
    name: str
    shape: Shape
    length: int
    region: Region | None = None
    """Set if the tensor already lies in shared memory."""


class RequestArguments(NamedTuple):
    inputs: tuple[Argument | None, ...]
    outputs: tuple[Argument | None, ...]
    pools: tuple[Hashable, ...]


def pool_size(needed: int) -> int:
    """Adds up to an eighth, so that a slowly growing tensor seldom needs a new pool."""
    return round_up(max(1, needed), max(_PAGE, 1 << max(0, needed.bit_length() - 4)))


class CallLayout:
    """The layout for one set of input shapes and wanted outputs.

    `outputs` maps each wanted output to its region in the caller's memory, or to None.

    With `rooms`, each tensor gets at least the room that it had in earlier layouts, so that this
    one also fits their shapes. The layout adds its own tensors to `rooms`.
    """

    def __init__(
        self,
        interface: Interface,
        inputs: Sequence[InputTensor],
        outputs: Mapping[str, Region | None],
        rooms: dict[Hashable, int] | None = None,
    ) -> None:
        self._rooms = {} if rooms is None else rooms
        self.interface = interface
        self.wanted = outputs
        self.fixed_size = 0
        self.input_shapes = {tensor.name: tensor.shape for tensor in inputs}
        self.inputs = {t.name: t.region or self._reserve(("in", t.name), t.length) for t in inputs}
        self.outputs = {name: region for name, region in outputs.items() if region}
        self.predicted_shapes: dict[str, Shape] = {}

        given = self.input_shapes
        extents = shapes.named_extents(
            (spec, given[spec.name]) for spec in interface.inputs if spec.name in given
        )
        for spec in interface.outputs:
            if spec.name not in outputs or outputs[spec.name] or spec.dtype.hasobject:
                continue
            shape = shapes.predict(spec, extents)
            if shape is not None and (size := byte_size(spec.dtype, shape)) <= _LARGEST_GUESS:
                _, offset, length, padding = self._reserve(("out", spec.name), max(1, size))
                self.outputs[spec.name] = Region(FIXED, offset, length + padding)
                self.predicted_shapes[spec.name] = shape

    def place_growable(self, capacities: Mapping[str, int]) -> int:
        """Lays out the growable pool, and returns its size. That is 0 if no output needs it."""
        size = 0
        for name, own_region in self.wanted.items():
            if not own_region and (name in capacities or name not in self.predicted_shapes):
                self.outputs[name] = Region(GROWABLE, size, capacities.get(name, _PAGE))
                size += self.outputs[name].length
        return size

    def grown(
        self, capacities: Mapping[str, int], results: Sequence[OutputShape]
    ) -> dict[str, int]:
        """Returns `capacities`, raised for each result that did not fit."""
        raised = dict(capacities)
        for spec, result in zip(self.interface.outputs, results, strict=True):
            if result.is_sufficient:
                continue
            if own_region := self.wanted[spec.name]:
                raise InvalidArgumentError(
                    f"output {spec.name!r} has the shape {result.dimensions} and needs "
                    f"{result.length} bytes of shared memory, not {own_region.length}"
                )
            raised[spec.name] = max(pool_size(result.length), raised.get(spec.name, 0))
        return raised

    def arguments(self) -> RequestArguments:
        """The layout as a HAL request has it. Call `place_growable` first."""
        pools: dict[Hashable, int] = {}

        def argument(region: Region | None, shape: Shape | None = None) -> Argument | None:
            if not region:
                return None
            index = pools.setdefault(region.pool, len(pools))
            return Argument(index, region.offset, region.length, shape, region.padding)

        inputs = tuple(
            argument(self.inputs.get(spec.name), self.input_shapes.get(spec.name))
            for spec in self.interface.inputs
        )
        outputs = tuple(argument(self.outputs.get(spec.name)) for spec in self.interface.outputs)
        return RequestArguments(inputs, outputs, tuple(pools))

    def _reserve(self, key: Hashable, length: int) -> Region:
        room = self._rooms.get(key, length)
        if room < length:  # A tensor that has grown once is likely to grow again.
            room = max(pool_size(length), min(2 * length, _LARGEST_DOUBLING))
        self._rooms[key] = room
        region = Region(FIXED, self.fixed_size, length, room - length)
        self.fixed_size += round_up(max(1, room))
        return region
