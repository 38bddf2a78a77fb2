"""Pickles a call's arguments, and finds those that lie in shared memory."""

import itertools
from collections.abc import Sequence
from pickle import PickleBuffer
from typing import Any

import numpy as np

from nnburst_shared.contract.errors import Error, InvalidArgumentError
from nnburst_shared.objects.gpu_rooms import GpuRoom, open_in_worker, take_argument
from nnburst_shared.objects.messages import POOL_NAMES, WRITTEN_BACK, Place, place_in_message
from nnburst_shared.objects.pickling import ValuePickler
from nnburst_shared.system.gpu_sharing import GpuMemory

from .. import hal
from . import slabs
from .resilient_object import ResilientObject


class ArgumentPickler(ValuePickler):
    is_for_worker = True
    room: GpuRoom | None = None

    def __init__(self, shared: ResilientObject) -> None:
        super().__init__()
        self._shared = shared

    def reduce_object(self, value: Any) -> Any:
        if type(value) is GpuMemory:
            return open_in_worker, (value.handle, value.uuid)
        if type(value) is GpuRoom:
            return GpuRoom, (value.memory, value.used)
        if self.room and (place := self.room.put(value)):
            return take_argument, (self.room.memory, *place)
        # A proxy of this very object arrives as the real thing, or the worker would call itself.
        refer = getattr(type(value), "__nnburst_reduce_for__", None)
        return (refer and refer(value, self._shared)) or super().reduce_object(value)

    def is_shared(self, address: int) -> bool:
        return slabs.slab_at(address) is not None

    def refusal(self, name: str, args: Any, kwargs: Any, error: Exception) -> Error:
        """Names the argument that cannot be pickled."""
        for label, value in itertools.chain(enumerate(args), kwargs.items()):
            try:
                self.dumps(value)
            except Exception:
                what = f"argument {label!r} of {name}, a {type(value).__name__},"
                return InvalidArgumentError(f"{what} cannot be pickled: {error}")
        return InvalidArgumentError(f"the arguments of {name} cannot be pickled: {error}")


def is_shared(buffer: PickleBuffer) -> bool:
    return _find(buffer) is not None


def place_buffers(buffers: Sequence[PickleBuffer]) -> tuple[list[Place], list[hal.Memory]]:
    """Where each buffer goes, and the pools that the call borrows for them."""
    places: list[Place] = []
    pools: list[hal.Memory] = []
    for buffer in buffers:
        if not (found := _find(buffer)):
            places.append(place_in_message(buffer))
            continue
        pool, offset = found
        if pool and pool not in pools and len(pools) < len(POOL_NAMES):
            pools.append(pool)
        places.append((pools.index(pool), offset) if pool in pools else (WRITTEN_BACK, 0))
    return places, pools


def _find(buffer: PickleBuffer) -> tuple[hal.Memory | None, int] | None:
    """For memory from `empty`: its pool, unless that is inherited, and its offset."""
    array = memoryview(buffer).obj
    if not isinstance(array, np.ndarray) or array.base is None or not array.size:
        return None
    if not (slab := slabs.slab_of(array)):
        return None
    return slab.own_memory, array.ctypes.data - slab.address
