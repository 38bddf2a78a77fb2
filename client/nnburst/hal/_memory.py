"""Shared memory, and the tokens under which a burst's driver remembers it."""

import itertools
import operator
import threading
import weakref
from collections.abc import Callable, Sequence
from multiprocessing.shared_memory import SharedMemory

import numpy as np
from numpy.typing import DTypeLike

from nnburst_shared.contract.errors import ClosedError, InvalidArgumentError
from nnburst_shared.contract.types import Array, Pool
from nnburst_shared.system.closing import Closing
from nnburst_shared.system.finalizers import Finalizer
from nnburst_shared.system.segments import Segment
from nnburst_shared.system.weak_bag import WeakBag


class Memory(Closing):
    """A pool: `Memory(size)` makes one, and `Memory(shared_memory)` uses one that you own."""

    def __init__(self, source: int | SharedMemory) -> None:
        if isinstance(source, SharedMemory):
            segment = Segment.attach(Pool(source.name, source.size))
        elif isinstance(source, int | np.integer) and source > 0:
            segment = Segment.create(operator.index(source))
        else:
            raise InvalidArgumentError(f"expected a positive size or a SharedMemory: {source!r}")
        self.name = segment.name
        self.size = segment.size
        self._open_segment: Segment | None = segment
        self._holds: WeakBag[Hold] = WeakBag()
        self._kept: set[Hold] = set()

    @property
    def buf(self) -> memoryview:
        return self._segment.buf

    def array(self, shape: int | Sequence[int], dtype: DTypeLike, offset: int = 0) -> Array:
        """A view, which stays valid after the memory is closed."""
        if np.dtype(dtype).hasobject:
            raise InvalidArgumentError("Python objects cannot lie in shared memory")
        try:
            return np.ndarray(shape, dtype, buffer=self._segment.mapping, offset=offset)
        except (TypeError, ValueError) as error:
            raise InvalidArgumentError(
                f"no array of shape {shape} at offset {offset} of {self.size} bytes: {error}"
            ) from None

    def keep(self, hold: "Hold") -> None:
        """Keeps a hold for as long as this object lives."""
        self._kept.add(hold)

    def close(self) -> None:
        """Ends every hold on the pool, and unlinks it if this object created it."""
        segment, self._open_segment = self._open_segment, None
        for hold in self._holds:
            hold._entry = None
        self._kept.clear()
        if segment:
            segment.unlink()

    @property
    def _segment(self) -> Segment:
        if (segment := self._open_segment) is None:
            raise ClosedError("the memory is closed")
        return segment


class CacheEntry:
    """A pool's token. It is released when no hold or execution refers to this entry."""

    __slots__ = ("__weakref__", "hold", "segment", "token")

    def __init__(self, token: int, segment: Segment) -> None:
        self.token = token
        self.segment = segment
        self.hold: Callable[[], Hold | None] = lambda: None


class Hold:
    """Keeps a pool alive, and mapped in one burst's driver, until the last reference to it goes."""

    __slots__ = ("__weakref__", "_entry", "token")

    def __init__(self, entry: CacheEntry) -> None:
        self.token = entry.token
        self._entry: CacheEntry | None = entry


class MemoryCache:
    """One burst's tokens. `release` may be called in any thread, inside any other call."""

    def __init__(self, release: Callable[[int], None]) -> None:
        self._release = release
        self._tokens = itertools.count()
        self._lock = threading.RLock()
        # It removes an entry only if that is still the dead one, so caching again cannot race.
        self._entries: weakref.WeakValueDictionary[int, CacheEntry] = weakref.WeakValueDictionary()

    def cache(self, memory: Memory) -> Hold:
        segment = memory._segment
        with self._lock:
            if (entry := self.find(segment)) is None:
                entry = self._entries[id(segment)] = CacheEntry(next(self._tokens), segment)
                Finalizer(entry, _release_token, weakref.ref(self), entry.token)
            if (hold := entry.hold()) is None:
                hold = Hold(entry)
                entry.hold = weakref.ref(hold)
                memory._holds.add(hold)
            return hold

    def find(self, segment: Segment) -> CacheEntry | None:
        return self._entries.get(id(segment))


def _release_token(cache: "weakref.ref[MemoryCache]", token: int) -> None:
    if alive := cache():
        alive._release(token)
