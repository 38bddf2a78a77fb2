"""A model's batches, as the C loop knows them."""

import ctypes
import weakref
from collections.abc import Hashable
from ctypes import c_int64

from ... import native
from ...backends.rows import RowAxes
from ...statistics.counters import Counters


class NativeBatcher:
    def __init__(self, row_axes: RowAxes, at_once: int, shares_device: bool) -> None:
        self.row_axes = row_axes
        self._fields = native.BatcherFields(at_once=at_once, shares_device=shares_device)
        self.address = ctypes.addressof(self._fields)
        self._kinds: weakref.WeakValueDictionary[Hashable, c_int64] = weakref.WeakValueDictionary()

    def set_limits(self, most_rows: int, trusted_rows: int) -> None:
        self._fields.most_rows, self._fields.trusted_rows = most_rows, trusted_rows

    def set_lingering(self, seconds: float) -> None:
        self._fields.linger_ns = int(seconds * 1e9)

    @property
    def declined_rows(self) -> int:
        """Those of a batch that the loop has left to Python's trial. 0 once that has passed."""
        rows: int = self._fields.declined_rows
        return rows if rows > self._fields.trusted_rows else 0

    def kind_of(self, key: Hashable) -> c_int64:
        """The same object for equal keys. The loop compares their addresses."""
        return self._kinds.setdefault(key, c_int64())

    def add_sizes(self, counters: Counters) -> None:
        """Adds the batches that the loop has run since the last time."""
        native.library().take_batch_sizes(self.address, sizes := type(self._fields.sizes)())
        for size, batches in enumerate(sizes):
            if batches:
                counters.count_batches(size, batches)
