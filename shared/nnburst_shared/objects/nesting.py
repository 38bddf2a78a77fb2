"""Takes a nested value apart into its *leaves*, which have rows, and an *outline* of all the rest.

Calls with equal outlines can be joined leaf by leaf, and their result divided in the same way.
"""

import copy
import copyreg
import dataclasses
import functools
import operator
import sys
from collections import UserDict
from collections.abc import Callable, Container, Sequence
from types import FunctionType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from ..contract.types import Array
from .tensors import AS_ARRAYS, destination, find_torch

_LEAF, _TENSOR_AS_ARRAY, _OTHER, _TUPLE, _DICT, _REDUCED = range(6)
_NAMED_TUPLE, _LIST, _ARRAY, _TENSOR, _TABLE = range(6, 11)
_ATOMS = frozenset((type(None), bool, int, float, str, bytes))

Outline = tuple[Any, ...]
"""One of the first six numbers above, and what is needed to make such a value."""


class Folded(NamedTuple):
    """It is unpickled as the value that it stands for."""

    outline: Outline
    leaves: Sequence[Any]


class Folding:
    def __init__(self, as_array: Callable[[Any], Array | None], pad: Container[str] = ()) -> None:
        """A tensor is replaced by its `as_array`, if it has one, since arrays are far quicker."""
        self.leaves: list[Any] = []
        self.names: list[str] = []
        self.pad_names: list[str] = []
        """For each leaf, the name in `pad` that it has or lies within, or ""."""
        self.others: list[tuple[str, Any]] = []
        """What has no rows, with its name."""
        self._as_array, self._pad = as_array, pad
        self._known: dict[tuple[int, str], tuple[Outline, object]] = {}

    def add(self, value: Any, name: str, pad_name: str = "") -> Outline:
        sort, add = _sort_of(type(value)), self.add
        pad_name = name if name in self._pad else pad_name
        if sort >= _LIST and _has_rows(value, sort):
            return self._add_leaf(value, sort, name, pad_name)
        if sort == _TUPLE:
            return _TUPLE, None, *[add(item, name, pad_name) for item in value]
        if sort == _DICT:
            items = [add(v, k if type(k) is str else name, pad_name) for k, v in value.items()]
            return _DICT, tuple(value), *items
        if sort == _NAMED_TUPLE:
            fields = zip(value, value._fields, strict=True)
            return _TUPLE, type(value), *[add(*field, pad_name) for field in fields]
        if sort == _REDUCED:
            make, arguments, state, pairs = _reduced(value)
            # The named ones come first, so that a leaf which is there twice is known by its name.
            named = add((pairs, state), name, pad_name)
            return _REDUCED, make, named, add(arguments, name, pad_name)
        self.others.append((name, value))
        return _OTHER, value

    def _add_leaf(self, value: Any, sort: int, name: str, pad_name: str) -> Outline:
        if known := self._known.get(key := (id(value), pad_name)):
            return known[0]
        array = self._as_array(value) if sort == _TENSOR else None
        outline = _LEAF if array is None else _TENSOR_AS_ARRAY, len(self.leaves)
        self._known[key] = outline, value
        self.leaves.append(value if array is None else array)
        self.names.append(name)
        self.pad_names.append(pad_name)
        return outline


def unfold(outline: Outline, leaves: Sequence[Any], is_own: bool = False) -> Any:
    """Unless the leaves are the caller's own, a tensor gets a copy of its array."""
    return _make(outline, list(leaves), is_own)


def _make(node: Outline, leaves: list[Any], is_own: bool) -> Any:
    sort = node[0]
    if sort == _TENSOR_AS_ARRAY and type(array := leaves[node[1]]) is np.ndarray:
        if (device := destination.get()) != AS_ARRAYS and (torch := find_torch()):
            tensor = torch.from_numpy(array)
            leaves[node[1]] = tensor.to(device or "cpu", copy=not is_own)
        elif not is_own:
            leaves[node[1]] = array.copy()
    if sort <= _OTHER:
        return node[1] if sort == _OTHER else leaves[node[1]]
    items = [_make(item, leaves, is_own) for item in node[2:]]
    if sort == _DICT:
        return dict(zip(node[1], items, strict=True))
    if sort == _REDUCED:
        (pairs, state), arguments = items
        return copy.copy(_Reduction((node[1], arguments, state, None, iter(pairs.items()))))
    return tuple.__new__(node[1] or tuple, items)


def unfold_call(call: list[Any], leaves: Sequence[Any] = ()) -> None:
    """Makes a CALL of a CALL_ON_ROWS. `leaves` are the caller's own, and replace the call's."""
    places, outlines, given, _, args, _ = call[2]
    values = unfold((_TUPLE, None, *outlines), leaves or given, is_own=bool(leaves))
    args, kwargs = list(args), dict(call[3])
    for place, value in zip(places, values, strict=True):
        (kwargs if type(place) is str else args)[place] = value
    call[2], call[3] = args, kwargs


def replace_dense(value: Any, replace: Callable[[Any], Any]) -> Any:
    """With `replace(x)` for each array or tensor in its containers. They are copied if need be.

    One that is there twice is replaced once.
    """
    known: dict[int, tuple[Any, Any]] = {}

    def replace_once(dense: Any) -> Any:
        if id(dense) not in known:
            known[id(dense)] = replace(dense), dense
        return known[id(dense)][0]

    return walk(value, replace_once, None)


def walk(
    value: Any, replace: Callable[[Any], Any], note: Callable[[Any, bool], None] | None
) -> Any:
    """`replace_dense`, for each mention. `note` sees all else, and whether that is a container."""
    if (sort := _sort_of(type(value))) in (_ARRAY, _TENSOR):
        return replace(value)
    if note:
        note(value, _TUPLE <= sort <= _LIST)
    if sort in (_OTHER, _TABLE):
        return value
    if sort == _REDUCED:
        make, arguments, state, pairs = _reduced(value)
        old: Any = pairs, state, arguments
    else:
        old = value.values() if sort == _DICT else value
    if sort == _LIST and not note and _ATOMS.issuperset(map(type, old)):
        return value
    new = [walk(item, replace, note) for item in old]
    if all(map(operator.is_, new, old)):
        return value
    if sort == _REDUCED:
        return copy.copy(_Reduction((make, new[2], new[1], None, iter(new[0].items()))))
    if sort == _DICT:
        return dict(zip(value, new, strict=True))
    return new if sort == _LIST else tuple.__new__(type(value), new)


def is_container(value: object) -> bool:
    return _TUPLE <= _sort_of(type(value)) <= _LIST


def is_table(value: object) -> bool:
    """Whether it is a DataFrame or a Series of pandas."""
    return _sort_of(type(value)) == _TABLE


def is_numbered(table: Any) -> bool:
    """Whether its index only counts its rows, as that of a new table does."""
    index = table.index
    is_plain = index.name is None and index.dtype == np.int64
    return bool(is_plain and (index.to_numpy() == np.arange(len(index))).all())


def layout_of(leaf: Any, is_on_any_device: bool = False) -> tuple[tuple[Any, ...], tuple[int, ...]]:
    """What leaves must have in common to be joined, and apart from that the shape of a row."""
    sort = _sort_of(kind := type(leaf))
    if sort == _ARRAY:
        dtype = leaf.dtype
        return (leaf.ndim, dtype.kind if dtype.kind in "SU" else _name_of(dtype)), leaf.shape[1:]
    if sort == _TENSOR:
        facts = kind, leaf.ndim, str(leaf.dtype), is_on_any_device or str(leaf.device)
        return (*facts, is_on_any_device or leaf.requires_grad), tuple(leaf.shape[1:])
    if sort == _LIST:
        return (), ()
    columns = leaf.dtypes.items() if leaf.ndim == 2 else [(leaf.name, leaf.dtype)]
    return (kind, *columns, *leaf.index.names, repr(leaf.attrs)), ()


def reduce_guarded(value: Any) -> tuple[Any, ...] | None:
    """Pickle fills a list or a dict through its own methods, which a frozen one refuses."""
    kind: Any = type(value)
    is_default = kind.__reduce_ex__ is object.__reduce_ex__ and kind.__reduce__ is object.__reduce__
    if not (isinstance(value, list | dict) and is_default) or kind in copyreg.dispatch_table:
        return None
    if not any(type(getattr(kind, n, None)) is FunctionType for n in ("extend", "__setitem__")):
        return None
    base: Any = list if isinstance(value, list) else dict
    return _filled, (kind, base, base.copy(value)), value.__getstate__()


def _reduced(value: Any) -> tuple[Any, Any, Any, dict[Any, Any]]:
    """What makes a record, its arguments, its state and its items."""
    reduced = reduce_guarded(value) or _reduce_slots(value) or value.__reduce_ex__(5)
    make, arguments, state, _, pairs = (*reduced, None, None, None)[:5]
    return make, arguments, state, dict(pairs or ())


def _filled(kind: type, base: Any, items: object) -> object:
    base.__init__(container := base.__new__(kind), items)
    return container


def _reduce_slots(value: Any) -> tuple[Any, ...] | None:
    """Such a dataclass would give its fields as a list, which looks like rows."""
    if hasattr(value, "__dict__") or not dataclasses.is_dataclass(value):
        return None
    fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return _with_slots, (type(value), fields)


def _with_slots(kind: Any, fields: dict[str, Any]) -> object:
    record = object.__new__(kind)
    for name, value in fields.items():
        object.__setattr__(record, name, value)
    return record


class _Reduction:
    """Its copy is the value that was reduced."""

    def __init__(self, reduced: tuple[Any, ...]) -> None:
        self._reduced = reduced

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return self._reduced


def _has_rows(value: Any, sort: int) -> bool:
    if sort == _TENSOR:
        is_dense = value.layout is sys.modules["torch"].strided and not value.is_nested
        return is_dense and bool(value.ndim)
    return sort != _ARRAY or value.ndim > 0


def _classify(kind: Any) -> int:
    exact = {tuple: _TUPLE, dict: _DICT, list: _LIST, np.ndarray: _ARRAY}
    torch, pandas = sys.modules.get("torch"), sys.modules.get("pandas")
    if kind in exact:
        return exact[kind]
    if issubclass(kind, getattr(torch, "Tensor", ())):
        return _TENSOR
    if kind in (getattr(pandas, "DataFrame", None), getattr(pandas, "Series", None)):
        return _TABLE
    if issubclass(kind, tuple) and hasattr(kind, "_fields") and not kind.__dictoffset__:
        return _NAMED_TUPLE
    is_record = issubclass(kind, tuple | dict | UserDict | SimpleNamespace)
    is_open = kind not in copyreg.dispatch_table and not issubclass(kind, list)
    return _REDUCED if is_open and (is_record or dataclasses.is_dataclass(kind)) else _OTHER


_sort_of: Callable[[type], int] = functools.lru_cache(4096)(_classify)
_name_of: Callable[[Any], str] = functools.lru_cache(256)(repr)
