"""Which values in a result cross as copies, and which stay in the worker. No I/O.

Plain data is copied. The object stays, and so do its live parts: all else that it refers to,
directly or not. A new value stays if it is an iterator or a method, or if it holds a live part,
since a copy would cut it off from the object.
"""

import copyreg
import enum
import functools
import gc
import io
import sys
import types
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

_CONTAINERS = tuple, list, dict, set, frozenset, deque, OrderedDict, defaultdict, Counter
_VALUES = (
    *(int, float, complex, str, bytes, bytearray, memoryview, slice, BaseException, enum.Enum),
    *(types.NoneType, types.NotImplementedType, types.EllipsisType, types.ModuleType, type),
)
_ARRAY_MARKS = "__array__", "__array_interface__", "toarray"
_METHODS = types.MethodType, types.BuiltinMethodType, types.MethodWrapperType
_WRAPPERS = types.FunctionType, types.CellType, types.MethodType, functools.partial
# What only a running function holds is no part of the object.
_RUNNING = types.FrameType, types.GeneratorType, types.CoroutineType, types.AsyncGeneratorType
_STREAM_METHODS = {"send", "throw", "close", "asend", "athrow", "aclose"}

_PLAIN_CONSTRUCTORS = object.__new__, list.__new__, dict.__new__, set.__new__

PLAIN, CONTAINER, OTHER = range(3)


def _classify(kind: Any) -> int:
    if kind in _CONTAINERS or issubclass(kind, tuple):
        return CONTAINER
    is_frozen = getattr(getattr(kind, "__dataclass_params__", None), "frozen", False)
    is_hashed_by_value = kind.__hash__ is not None and kind.__eq__ is not object.__eq__
    is_immutable = is_frozen or (is_hashed_by_value and not kind.__dictoffset__)
    is_array = any(hasattr(kind, mark) for mark in _ARRAY_MARKS)
    is_dtype = (kind.__module__, kind.__name__) == ("torch", "dtype")
    is_plain = issubclass(kind, _VALUES) or is_array or is_dtype or is_immutable
    return PLAIN if is_plain and not issubclass(kind, _METHODS) else OTHER


_class_of: Callable[[type], int] = functools.lru_cache(4096)(_classify)


def is_data(value: Any) -> bool:
    """Whether it is plain, or one of Python's containers."""
    if _class_of(kind := type(value)) != OTHER:
        return True
    if kind is types.BuiltinFunctionType:
        return isinstance(value.__self__, types.ModuleType | type | None)
    return kind is types.FunctionType and _is_importable(value)


def is_stream(value: object) -> bool:
    """An iterator with other methods, such as a cursor, is none: reading ahead would upset them."""
    return _has_only_stream_methods(type(value))


def _children(value: Any) -> Iterator[tuple[Any, int]]:
    """Each with its reference count."""
    found = gc.get_referents(value)
    if type(value) is types.FunctionType:
        found = [value.__closure__, value.__defaults__]
    return zip(found, list(map(sys.getrefcount, found)), strict=True)


def _count_of_one_owner() -> int:
    box = [object()]
    return next(_children(box))[1]


_ONE_OWNER = _count_of_one_owner()


class Survey:
    """Of one result. `owners` are the object, and the part whose method has run."""

    def __init__(self, owners: Sequence[object], is_held: Callable[[object], bool]) -> None:
        self._root, self._is_held = owners[0], is_held
        self._live = set(map(id, owners))
        self._frontier = list(owners)

    def leaves(self, box: list[Any]) -> list[tuple[Any, bool]]:
        """What is not a container, each with whether anything outside the result may refer to it.

        `box` has the only reference of the caller to the result.
        """
        found: list[tuple[Any, bool]] = []
        seen, left = set(), [(box, False)]
        while left:
            container, is_shared = left.pop()
            for child, count in _children(container):
                if id(child) not in seen:
                    seen.add(id(child))
                    is_container = _class_of(type(child)) == CONTAINER and child is not self._root
                    (left if is_container else found).append(
                        (child, is_shared or count > _ONE_OWNER)
                    )
        return found

    def is_live(self, value: object, is_shared: bool) -> bool:
        """The search costs as much as the object is large, so a value with one owner skips it."""
        if not is_shared:
            return False
        if self._is_held(value):
            return True
        while id(value) not in self._live and self._frontier:
            self._search_further()
        return id(value) in self._live

    def must_stay(self, value: Any, is_shared: bool, is_attribute: bool) -> bool:
        if is_data(value):
            return False
        kind: Any = type(value)
        # A property of an extension type often makes a new wrapper for a part that it keeps.
        if is_attribute and (is_shared or kind.__new__ not in _PLAIN_CONSTRUCTORS):
            return True
        is_iterator = _is_iterator(kind) and not issubclass(kind, io.IOBase)
        if is_iterator or issubclass(kind, _METHODS) or self.is_live(value, is_shared):
            return True
        return self._holds_a_part(value, is_shared)

    def _holds_a_part(self, value: Any, is_shared: bool) -> bool:
        """A class with its own way of pickling, such as spaCy's Doc, is taken at its word."""
        seen, left = {id(value)}, [(value, is_shared)] if _is_open(type(value)) else []
        while left:
            holder, is_shared = left.pop()
            for child, count in _children(holder):
                if id(child) in seen or not _is_open(kind := type(child)):
                    continue
                seen.add(id(child))
                left.append((child, may_be_live := is_shared or count > _ONE_OWNER))
                is_instance = _class_of(kind) == OTHER and kind not in _WRAPPERS
                if is_instance and self.is_live(child, may_be_live):
                    return True
        return False

    def _search_further(self) -> None:
        functions = [value for value in self._frontier if type(value) is types.FunctionType]
        others = [
            value
            for value in self._frontier
            if type(value) is not types.FunctionType and type(value) not in _RUNNING
        ]
        found = gc.get_referents(*others) + [function.__closure__ for function in functions]
        searched = {kind for kind in set(map(type, found)) if _class_of(kind) != PLAIN}
        new = {id(value): value for value in found if type(value) in searched}
        self._frontier = [new[key] for key in new.keys() - self._live]
        self._live.update(new)


def _is_importable(function: Any) -> bool:
    found = sys.modules.get(function.__module__)
    for name in function.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is function


def _is_iterator(kind: type) -> bool:
    return hasattr(kind, "__next__") or hasattr(kind, "__anext__")


def _decide_stream(kind: type) -> bool:
    public = (name for name in dir(kind) if not name.startswith("_"))
    methods = {name for name in public if callable(getattr(kind, name, None))}
    return _is_iterator(kind) and methods <= _STREAM_METHODS


def _decide_open(kind: Any) -> bool:
    """Whether pickling copies all that its instances refer to."""
    if _class_of(kind) != OTHER:
        return _class_of(kind) == CONTAINER
    is_default = kind.__reduce_ex__ is object.__reduce_ex__ and kind.__reduce__ is object.__reduce__
    is_default &= kind not in copyreg.dispatch_table and kind not in _RUNNING
    return is_default or kind in _WRAPPERS


_has_only_stream_methods: Callable[[type], bool] = functools.lru_cache(4096)(_decide_stream)
_is_open: Callable[[type], bool] = functools.lru_cache(4096)(_decide_open)
