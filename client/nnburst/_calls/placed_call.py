"""A call's layout, with the arrays that show it in a workspace's pools."""

import weakref
from collections.abc import Hashable, Mapping, Sequence
from typing import cast

import numpy as np

from nnburst_shared.calls.layout import FIXED, GROWABLE, CallLayout, InputTensor, Region
from nnburst_shared.contract.elements import decode_strings
from nnburst_shared.contract.shapes import check_inputs
from nnburst_shared.contract.structures import decode_structure
from nnburst_shared.contract.types import Array, Interface, Shape

from .. import hal


class PlacedCall:
    """An input in the caller's own shared memory has a weak reference as its region's pool."""

    def __init__(
        self,
        interface: Interface,
        inputs: Sequence[InputTensor],
        wanted: Sequence[str],
        rooms: dict[Hashable, int] | None = None,
    ) -> None:
        check_inputs(interface.inputs, {tensor.name: tensor.shape for tensor in inputs})
        self.layout = CallLayout(interface, inputs, dict.fromkeys(wanted), rooms)
        self.is_reshapable = rooms is not None
        self.execution: hal.Execution | None = None
        self.inputs: dict[str, Array] = {}
        """The inputs that must be copied in. Strings are shown as their encoded bytes."""
        self.outputs: dict[str, Array] = {}
        self.shown_shapes: tuple[hal.OutputShape, ...] | None = None
        """The result that `outputs` shows. None if they must be read again after the next run."""
        self._pools: dict[Hashable, hal.Memory] = {}
        self._views: dict[str, tuple[hal.Memory, int, Shape]] = {}
        self._output_dtypes = {spec.name: spec.dtype for spec in interface.outputs}

    def use_fixed_pool(self, pool: hal.Memory) -> None:
        self._pools[FIXED], layout = pool, self.layout
        dtypes = {spec.name: spec.dtype for spec in layout.interface.inputs}
        for name, (place, offset, length, _) in layout.inputs.items():
            if place == FIXED:
                self.inputs[name] = (
                    pool.array(length, np.uint8, offset)
                    if dtypes[name].hasobject
                    else pool.array(layout.input_shapes[name], dtypes[name], offset)
                )
        for name in layout.wanted:
            if name in layout.predicted_shapes:
                self._show_output(name, layout.predicted_shapes[name])
            else:
                self.outputs[name] = np.empty(0, self._output_dtypes[name])

    def use_growable_pool(self, pool: hal.Memory) -> None:
        self._pools[GROWABLE], self.shown_shapes = pool, None

    def request(self) -> hal.Request:
        inputs, outputs, pools = self.layout.arguments()
        memories = [_find_pool(self._pools, pool) for pool in pools]
        return hal.Request(inputs, outputs, memories, True, self.is_reshapable)

    def memory_of(self, region: Region) -> memoryview:
        """A region of one of the workspace's pools, with its padding."""
        return self._pools[region.pool].buf[region.offset :][: region.length + region.padding]

    def show_results(self, shapes: tuple[hal.OutputShape, ...]) -> None:
        """Points `outputs` at the results of a run."""
        self.shown_shapes = shapes
        for spec, result in zip(self.layout.interface.outputs, shapes, strict=True):
            if not (region := self.layout.outputs.get(spec.name)):
                continue
            if spec.dtype.hasobject:
                texts = decode_strings(self.memory_of(region), result.dimensions)
                value = decode_structure(spec.name, texts) if spec.value_type else texts
                self.outputs[spec.name] = value
                self.shown_shapes = None
            else:
                self._show_output(spec.name, result.dimensions)

    def _show_output(self, name: str, shape: Shape) -> None:
        place, offset, _, _ = self.layout.outputs[name]
        pool = self._pools[place]
        if self._views.get(name) != (pool, offset, shape):
            self.outputs[name] = pool.array(shape, self._output_dtypes[name], offset)
            self._views[name] = pool, offset, shape


def _find_pool(own: Mapping[Hashable, hal.Memory], pool: Hashable) -> hal.Memory:
    memory = own.get(pool) or cast("weakref.ref[hal.Memory]", pool)()
    assert memory, "the caller holds the array for the length of the call"
    return memory
