"""A lane for `Model.run`: finds the plan for a call's inputs, and copies them in."""

import weakref
from collections.abc import Hashable

import numpy as np

from nnburst_shared.contract.elements import encode_strings
from nnburst_shared.contract.types import Array

from .placed_call import Input, Plan
from .shared_arrays import locate
from .slot import Lane


class CopyingLane(Lane):
    def stage(self, feeds: dict[str, Array], wanted: tuple[str, ...]) -> Plan:
        # Calls with equal keys have equal requests, so a known key needs no checking.
        key: tuple[Hashable, ...] = wanted
        data = feeds
        for name, array in feeds.items():
            key += (name, array.shape)
            if array.dtype.hasobject:
                data = data | {name: _encode(array)}
                key += (data[name].size,)
            elif array.base is not None and (shared := locate(array)):
                key += (id(shared[0]), shared[1])
        plan = self.plans.get(key) or self._plan(key, feeds, data, wanted)
        for name, view in plan.inputs.items():
            view[...] = data[name]
        return plan

    def _plan(
        self,
        key: Hashable,
        feeds: dict[str, Array],
        data: dict[str, Array],
        wanted: tuple[str, ...],
    ) -> Plan:
        lane = weakref.ref(self)

        def forget(_: object) -> None:  # The plan must not keep a freed array's pool mapped.
            if alive := lane():
                alive.plans.pop(key, None)

        inputs = []
        for name, array in feeds.items():
            place = locate(array)
            shared = (weakref.ref(place[0], forget), place[1]) if place else None
            inputs.append(Input(name, array.shape, data[name].nbytes, shared))
        self.check_usable()
        plan = Plan(self._signature, inputs, wanted)
        self.add(key, plan)
        return plan


def _encode(strings: Array) -> Array:
    """Padded to a power of two, so that texts of similar length share a plan."""
    encoded = encode_strings(strings)
    return np.frombuffer(encoded.ljust(1 << len(encoded).bit_length(), b"\0"), np.uint8)
