"""Finds the rows in a call of a batched method, and tells the worker which calls it may join."""

import hashlib
import zlib
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import numpy as np

from nnburst_shared.contract.sizes import length_class
from nnburst_shared.contract.types import Array
from nnburst_shared.objects import classes
from nnburst_shared.objects.messages import (
    CALL_ON_ROWS,
    MAY_BE_KEPT,
    NO_ROWS,
    NOT_COMPARABLE,
    NOT_PADDABLE,
    ONLY_COPIED,
    UNEQUAL_ROWS,
    BatchKey,
)
from nnburst_shared.objects.modes import current_modes
from nnburst_shared.objects.nesting import Folding, is_numbered, is_table, layout_of
from nnburst_shared.objects.tensors import as_array, is_plain_tensor, is_tensor

from .._calls import slabs
from .._calls.arguments import ArgumentPickler, is_shared
from .._calls.object_caller import Operation
from .._calls.resilient_object import ResilientObject

_MOST_ROWS = 2**32 - 1
_MOST_KNOWN_CALLS = 64
_NUMBERS = type(None), bool, int, float


class _KnownCall(NamedTuple):
    """What folding has made of a call, which holds for any with the same signature."""

    operation: Operation
    """Without its leaves."""
    key: BatchKey
    positions: list[int]
    """Of the leaves, among the call's arguments."""


class BatchedMethod:
    def __init__(self, shared: ResilientObject, facts: dict[str, Any], name: str) -> None:
        self._shared = shared
        self._number = list(facts["batched"]).index(name) + 1
        self._parameters, self._row_names = facts["batched"][name]
        self._pad = facts["pad"]
        self._picklers: list[_Digester] = []
        self._known: dict[Hashable, _KnownCall] = {}

    def prepare(self, operation: Operation) -> tuple[Operation, BatchKey]:
        """Calls get the very same key only if they differ in nothing but their leaves' values."""
        values = [*operation[3], *operation[4].values()]
        try:
            signature = _signature(values, operation[4])
            if known := self._known.get(signature):
                leaves = [values[at] for at in known.positions]
                return _with_leaves(known.operation, leaves), known.key
            found = self._fold(operation)
        except Exception:  # The call itself says what cannot be pickled.
            found = NOT_COMPARABLE
        if isinstance(found, int):
            return operation, BatchKey(0, self._number, found)
        if signature:
            self._remember(signature, values, [*range(len(operation[3])), *operation[4]], *found)
        return found

    def _remember(
        self,
        signature: Hashable,
        values: list[Any],
        places: list[int | str],
        folded: Operation,
        key: BatchKey,
    ) -> None:
        arrays = {places[n]: n for n, value in enumerate(values) if type(value) is np.ndarray}
        with_rows, _, leaves, *_ = folded[3]
        if key.state == ONLY_COPIED and len(leaves) == len(arrays):
            if len(self._known) >= _MOST_KNOWN_CALLS:
                self._known.clear()
            positions = [arrays[place] for place in with_rows if place in arrays]
            self._known[signature] = _KnownCall(_with_leaves(folded, []), key, positions)

    def _fold(self, operation: Operation) -> tuple[Operation, BatchKey] | int:
        """Returns what keeps the call out of any batch, if something does."""
        _, _, method, args, kwargs = operation
        args, kwargs, parameters = list(args), dict(kwargs), self._parameters
        names = parameters[: len(args)] + [str(at) for at in range(len(parameters), len(args))]
        folding, places, nodes = Folding(_as_array, self._pad), [], []
        for name in self._row_names:
            place: Any = names.index(name) if name in names else name
            if place is not name or name in kwargs:
                given: Any = kwargs if place is name else args
                places.append(place)
                nodes.append(folding.add(given[place], name))
                given[place] = None
        leaves = folding.leaves
        if len(counts := set(map(len, leaves))) > 1:
            return UNEQUAL_ROWS
        if not 0 < (rows := sum(counts)) <= _MOST_ROWS:
            return NO_ROWS
        if not (described := _describe(folding)):
            return NOT_PADDABLE
        layouts, lengths = described
        pickler = self._picklers.pop() if self._picklers else _Digester(self._shared)
        others = sorted((*zip(names, args, strict=True), *kwargs.items()))
        # A text may be a relative path.
        is_numeric = all(map(_holds_numbers, leaves)) and all(
            type(value) in _NUMBERS for _, value in (*others, *folding.others)
        )
        directory = "" if is_numeric else self._shared.directory()
        of_others = pickler.digest((method, current_modes(), others, directory))
        of_rows = pickler.digest((nodes, layouts))
        self._picklers.append(pickler)
        if not (of_others and of_rows):
            return NOT_COMPARABLE
        is_copied = not (of_others[1] or of_rows[1]) and all(map(_is_dense, leaves))
        state = ONLY_COPIED if is_copied else MAY_BE_KEPT
        key = BatchKey(rows, self._number, state, lengths, of_others[0], of_rows[0])
        folded = places, nodes, leaves, folding.pad_names, args, directory
        return (CALL_ON_ROWS, None, method, folded, kwargs), key


class _Digester(ArgumentPickler):
    def digest(self, value: object) -> tuple[bytes, bool] | None:
        """With whether it has buffers. None if one is shared memory, which a call may write to."""
        pickled, buffers = self.dumps(value)
        digest = hashlib.blake2b(pickled, digest_size=8)
        for buffer in buffers:
            if is_shared(buffer):
                return None
            digest.update(buffer.raw())
        return digest.digest(), bool(buffers)

    def reduce_object(self, value: Any) -> Any:
        reduced = super().reduce_object(value)
        if (
            isinstance(value, type)
            and reduced is not NotImplemented
            and value.__module__ != "builtins"
        ):
            return bytes, (classes.version_of(value),)  # Its pickle differs between processes.
        return reduced


def _signature(values: list[Any], keywords: Iterable[str]) -> Hashable:
    """None unless all are numbers, or arrays of them. It replaces each tensor by its array."""
    facts: list[object] = [current_modes(), *keywords]
    places: dict[int, int] = {}  # An array that is there twice must arrive as one.
    for at, value in enumerate(values):
        if (kind := type(value)) in _NUMBERS:
            facts.append((kind, repr(value)))  # Equal numbers may differ, as 0.0 and -0.0 do.
            continue
        values[at] = array = value if kind is np.ndarray else _as_array(value)
        if array is None or not _holds_numbers(array) or array.dtype.metadata is not None:
            return None
        first = places.setdefault(id(value), at)
        facts.append((kind, array.dtype, array.shape, array.flags.num, first))
    return tuple(facts)


def _with_leaves(folded: Operation, leaves: list[Array]) -> Operation:
    _, _, method, (places, nodes, _, pad_names, args, directory), kwargs = folded
    return CALL_ON_ROWS, None, method, (places, nodes, leaves, pad_names, args, directory), kwargs


def _describe(folding: Folding) -> tuple[list[object], int] | None:
    """The leaves' layouts, and a number for the classes of their padded extents."""
    layouts: list[object] = []
    padded: list[int] = []
    for leaf, name, pad_name in zip(folding.leaves, folding.names, folding.pad_names, strict=True):
        layout, shape = layout_of(leaf)
        if pad_name and shape:
            padded += map(length_class, shape)
            shape = ()
        elif pad_name == name and type(leaf) is list and isinstance(leaf[0], list | np.ndarray):
            return None
        index = (is_numbered(leaf), leaf.index.dtype) if is_table(leaf) else None
        layouts.append((layout, shape, pad_name, index))
    return layouts, zlib.crc32(repr(padded).encode()) & 0xFF if padded else 0


def _as_array(tensor: Any) -> Array | None:
    is_plain = type(tensor).__name__ == "Tensor" and is_plain_tensor(tensor) and tensor.is_cpu
    if not is_plain or tensor.requires_grad or slabs.slab_at(tensor.data_ptr()):
        return None
    return as_array(tensor)


def _holds_numbers(leaf: Any) -> bool:
    return leaf.dtype.kind in "biufc" if type(leaf) is np.ndarray else is_tensor(leaf)


def _is_dense(leaf: Any) -> bool:
    return type(leaf) is np.ndarray and not leaf.dtype.hasobject
