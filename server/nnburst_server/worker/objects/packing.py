"""Pickles what the object returns or raises, in the thread that has run it."""

import itertools
import os
import pickle
import threading
import traceback
from collections.abc import Callable, Sequence
from pickle import PickleBuffer
from typing import Any, NamedTuple

from nnburst_shared.objects.gpu_rooms import at_hand, take_result
from nnburst_shared.objects.members import special_methods
from nnburst_shared.objects.messages import (
    FAILED,
    RAISED,
    THE_OBJECT,
    VALUE,
    WITH_REFERENCES,
    Description,
)
from nnburst_shared.objects.pickling import ValuePickler
from nnburst_shared.objects.staying import Survey, is_data, is_stream

from ...backends import gpu_memory
from . import forks

_IMMUTABLE = type(None), int, float, complex, str, bytes, tuple, frozenset


class Staying(NamedTuple):
    number: int
    value: Any
    is_stream: bool
    has_path: bool


Packed = tuple[int, bytes, Sequence[PickleBuffer], Sequence[Staying]]
"""A reply's kind, pickle and buffers, and the values that it refers to."""


class _MayHaveParts(Exception):
    pass


class _CopyPickler(ValuePickler):
    brings_tensors_to_host = True


class _DataPickler(_CopyPickler):
    """For most results, which are only data. It gives up on any other."""

    root: object

    def reduce_object(self, value: Any) -> Any:
        if value is self.root or not is_data(value):
            raise _MayHaveParts
        if (room := at_hand.get()) and (place := room.put(value)):
            return take_result, place
        return super().reduce_object(value)


class _ReferringPickler(_CopyPickler):
    def __init__(self, root: object, indexes: dict[int, int]) -> None:
        super().__init__()
        self._root, self._indexes = root, indexes

    def persistent_id(self, value: object) -> int | None:
        index = self._indexes.get(id(value))
        if index is None and value is self._root:
            raise pickle.PicklingError("it refers to the shared object")
        return index


class _Picklers(threading.local):
    def __init__(self, root: object) -> None:
        self.data = _DataPickler()
        self.data.root = root


class Packer:
    def __init__(self, built: object, is_held: Callable[[object], bool]) -> None:
        self._root = object() if isinstance(built, _IMMUTABLE) else built
        self._is_held = is_held
        self._picklers = _Picklers(self._root)
        # Random, so that no reference to an earlier worker means anything in this one.
        self._first_number = int.from_bytes(os.urandom(7))
        self._numbers = itertools.count(self._first_number)

    def result(
        self,
        box: list[Any],
        owner: object = None,
        kind: int = VALUE,
        attribute: tuple[tuple[str, ...] | None] | None = None,
    ) -> Packed:
        """`box` has the only reference to the result. `owner` is the part that gave it, if any.

        For an attribute's value, `attribute` has its path or None.
        """
        forks.end_if_child()
        try:
            if box[0] is not self._root:
                pickled, buffers = self._picklers.data.dumps(box[0])
                return kind, pickled, buffers, ()
        except Exception:
            pass
        except BaseException as error:
            return self.error(error)
        try:
            return self._with_references(box, owner, kind, attribute)
        except BaseException as error:
            message = f"the result, a {type(box[0]).__name__}, cannot be pickled: {error}"
            return failure("GeneralFailureError", message)

    def copy(self, box: list[Any]) -> Packed:
        try:
            return VALUE, *_CopyPickler().dumps(box[0]), ()
        except BaseException as error:  # As from `copy.deepcopy` itself.
            return self.error(error)

    def error(self, error: BaseException) -> Packed:
        forks.end_if_child(error)
        # On a full card a private copy would raise the same. But it has no budget, and never wakes.
        refusal, tenant = gpu_memory.refusal_behind(error), gpu_memory.of_worker
        if refusal and tenant and (tenant.is_asleep or "--gpu-memory" in refusal):
            return failure("ResourceExhaustedError", f"the call does not fit: {refusal}")
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals.get("__package__") == __package__:
            frames = frames.tb_next
        text = "".join(traceback.format_exception(type(error), error, frames))
        summary = "".join(traceback.format_exception_only(error)).strip()
        # Pickle the error apart, so that the traceback arrives even if the caller lacks its class.
        try:
            pickled, buffers = _CopyPickler().dumps(error)
        except Exception as cause:
            pickled, buffers, summary = b"", [], f"{summary} (it cannot be pickled: {cause})"
        bases = [base.__name__ for base in type(error).__mro__ if base.__module__ == "builtins"]
        content = [bytearray(buffer.raw()) for buffer in buffers]
        return RAISED, pickle.dumps((pickled, content, bases, summary, text)), (), ()

    def _with_references(
        self,
        box: list[Any],
        owner: object,
        kind: int,
        attribute: tuple[tuple[str, ...] | None] | None,
    ) -> Packed:
        root = self._root
        survey = Survey([root] if owner is None else [root, owner], self._is_held)
        leaves = survey.leaves(box)
        indexes = {id(root): THE_OBJECT} if any(value is root for value, _ in leaves) else {}
        staying: list[Staying] = []
        described: list[Description] = []

        def keep(value: Any, is_shared: bool) -> None:
            path = attribute[0] if attribute and value is box[0] else None
            is_read = is_stream(value) and not survey.is_live(value, is_shared)
            indexes[id(value)], number = len(staying), next(self._numbers)
            staying.append(Staying(number, value, is_read, path is not None and not is_read))
            special = None if is_read else special_methods(type(value))
            identity = self._first_number ^ id(value)
            described.append(((number, path), identity, type(value).__name__, special))

        for value, is_shared in leaves:
            if value is not root and survey.must_stay(value, is_shared, attribute is not None):
                keep(value, is_shared)
        pickler = _ReferringPickler(root, indexes)
        try:
            pickled, buffers = pickler.dumps(box[0])
        except Exception:
            for value, is_shared in leaves:
                try:
                    pickler.dumps(value)
                except Exception:
                    keep(value, is_shared)
            pickled, buffers = pickler.dumps(box[0])
        if not indexes:
            return kind, pickled, buffers, ()
        return kind + WITH_REFERENCES, pickle.dumps(described) + pickled, buffers, staying


def plain(kind: int, value: object = None) -> Packed:
    return kind, pickle.dumps(value), (), ()


def failure(error_name: str, message: str) -> Packed:
    return plain(FAILED, (error_name, message))


def given_up() -> Packed:
    """In place of a result that may have been cut short. Its caller may not have timed out yet."""
    forks.end_if_child()
    return failure("MissedDeadlineError", "the model did not answer by the deadline")
