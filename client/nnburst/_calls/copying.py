"""Makes the C object that checks and copies the plain arrays of `Model.run`."""

from typing import TypeAlias

import numpy as np

from nnburst_shared.contract.types import Interface

from .placed_call import PlacedCall
from .result_memory import ResultMemory
from .slabs import Block

try:
    from . import _copying
except ImportError:
    _BUILT = False
else:
    _BUILT = True

EXTENSION = "nnburst._calls._copying"
Copier: TypeAlias = "_copying.Copier"


def can_copy(interface: Interface) -> bool:
    specs = *interface.inputs, *interface.outputs
    has_inputs = any(not spec.optional for spec in interface.inputs)
    has_outputs = any(not spec.optional for spec in interface.outputs)
    # NumPy's own number types are the ones that have a buffer.
    return (
        _BUILT
        and has_inputs
        and has_outputs
        and all(spec.dtype.isbuiltin != 2 and spec.dtype.kind in "biufc" for spec in specs)
    )


def copier_for(call: PlacedCall, results: ResultMemory) -> Copier:
    layout = call.layout
    sides = (layout.interface.inputs, layout.inputs), (layout.interface.outputs, layout.outputs)
    places = tuple(
        (spec.name, np.dtype(spec.dtype.type), spec.dtype.itemsize, call.memory_of(region))
        for specs, regions in sides
        for spec in specs
        if (region := regions.get(spec.name))
    )
    names = dict.fromkeys(layout.wanted)
    return _copying.Copier(
        places, len(layout.inputs), names, np.empty, results.new_array, np.ndarray, Block
    )
