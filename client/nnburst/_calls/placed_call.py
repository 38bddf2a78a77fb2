"""Where the tensors of one kind of call lie."""

import weakref
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from nnburst_shared.contract import shapes
from nnburst_shared.contract.elements import byte_size, decode_strings, round_up
from nnburst_shared.contract.types import Array, Shape

from .. import hal
from .._api.signature import ModelSignature

_FIRST_CAPACITY = 4096
# A declared shape can be wrong, so a huge output gets room only once the model has produced it.
_LARGEST_GUESS = 1 << 30


class Input(NamedTuple):
    name: str
    shape: Shape
    length: int
    shared: "tuple[weakref.ref[hal.Memory], int] | None" = None
    """Its pool and offset, if it is passed as it lies."""


class _Region(NamedTuple):
    pool: hal.Memory
    offset: int
    length: int


class Plan:
    """Inputs, and outputs whose shapes follow from theirs, lie in the fixed pool and never move.

    The other outputs lie in the open pool, which is replaced when one outgrows it.
    """

    def __init__(
        self, signature: ModelSignature, inputs: Sequence[Input], wanted: Sequence[str]
    ) -> None:
        signature.check_shapes({tensor.name: tensor.shape for tensor in inputs})
        self.execution: hal.Execution | None = None
        self.inputs: dict[str, Array] = {}
        self.outputs: dict[str, Array] = {}
        self.shapes: tuple[hal.OutputShape, ...] | None = None
        """What `outputs` shows, unless it must be read again after every run."""
        self._signature = signature
        self._tensors = {tensor.name: tensor for tensor in inputs}
        self._wanted = wanted
        self._regions: dict[str, _Region] = {}
        self._input_offsets: dict[str, int] = {}
        self._predicted: dict[str, tuple[int, Shape]] = {}
        self._viewed: dict[str, tuple[hal.Memory, int, Shape]] = {}
        self.fixed_size = 0

        for tensor in inputs:
            if not tensor.shared:
                self._input_offsets[tensor.name] = self._reserve(tensor.length)
        extents = shapes.named_extents((signature.inputs[t.name], t.shape) for t in inputs)
        for name in wanted:
            spec = signature.outputs[name]
            shape = None if spec.dtype.hasobject else shapes.predict(spec, extents)
            if shape is not None and (size := byte_size(spec.dtype, shape)) <= _LARGEST_GUESS:
                self._predicted[name] = self._reserve(size), shape

    def place_fixed(self, pool: hal.Memory) -> None:
        self._fixed = pool
        for name, offset in self._input_offsets.items():
            tensor, dtype = self._tensors[name], self._signature.inputs[name].dtype
            self.inputs[name] = (
                pool.array(tensor.length, np.uint8, offset)
                if dtype.hasobject
                else pool.array(tensor.shape, dtype, offset)
            )
        for name in self._wanted:
            dtype = self._signature.outputs[name].dtype
            if name in self._predicted:
                offset, shape = self._predicted[name]
                self._regions[name] = _Region(pool, offset, max(1, byte_size(dtype, shape)))
                self._view(name, shape)
            else:
                self.outputs[name] = np.empty(0, dtype)

    def open_capacities(self, needed: Mapping[str, int]) -> dict[str, int]:
        """The room for each output of the open pool, given what some have been seen to need."""
        return {
            name: needed.get(name, _FIRST_CAPACITY)
            for name in self._wanted
            if name in needed or name not in self._predicted
        }

    def place_open(self, pool: hal.Memory, capacities: Mapping[str, int]) -> None:
        offset = 0
        for name, capacity in capacities.items():
            self._regions[name] = _Region(pool, offset, capacity)
            offset += capacity
        self.shapes = None

    def request(self) -> hal.Request:
        pools: dict[hal.Memory, int] = {}

        def argument(region: _Region, shape: Shape | None = None) -> hal.Argument:
            index = pools.setdefault(region.pool, len(pools))
            return hal.Argument(index, region.offset, region.length, shape)

        inputs = [
            argument(self._input_region(tensor), tensor.shape) if tensor else None
            for tensor in map(self._tensors.get, self._signature.inputs)
        ]
        outputs = [
            argument(region) if region else None
            for region in map(self._regions.get, self._signature.outputs)
        ]
        return hal.Request(inputs, outputs, list(pools), growable_outputs=True)

    def show(self, output_shapes: tuple[hal.OutputShape, ...]) -> None:
        """Makes `outputs` show the results of a run."""
        self.shapes = output_shapes
        for spec, result in zip(self._signature.outputs.values(), output_shapes, strict=True):
            if (region := self._regions.get(spec.name)) is None:
                continue
            if spec.dtype.hasobject:
                encoded = region.pool.buf[region.offset : region.offset + region.length]
                self.outputs[spec.name] = decode_strings(encoded, result.dimensions)
                self.shapes = None
            else:
                self._view(spec.name, result.dimensions)

    def _reserve(self, length: int) -> int:
        offset = self.fixed_size
        self.fixed_size += round_up(max(1, length))
        return offset

    def _input_region(self, tensor: Input) -> _Region:
        if not tensor.shared:
            return _Region(self._fixed, self._input_offsets[tensor.name], tensor.length)
        reference, offset = tensor.shared
        pool = reference()
        assert pool, "the caller holds the array for the length of the call"
        return _Region(pool, offset, tensor.length)

    def _view(self, name: str, shape: Shape) -> None:
        pool, offset, _ = self._regions[name]
        if self._viewed.get(name) != (pool, offset, shape):
            self.outputs[name] = pool.array(shape, self._signature.outputs[name].dtype, offset)
            self._viewed[name] = pool, offset, shape
