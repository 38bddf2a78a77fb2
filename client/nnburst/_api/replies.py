"""Turns a shared object's reply into a value or an exception."""

import builtins
import io
import pickle
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NoReturn

from nnburst_shared.contract import errors
from nnburst_shared.contract.errors import GeneralFailureError
from nnburst_shared.objects.devices import receiving
from nnburst_shared.objects.messages import FAILED, THE_OBJECT, Description

from .._calls.message_workspace import unpickling_failure


class WorkerTraceback(Exception):
    """The cause of an exception that an object has raised, so that its traceback is printed too."""


class _Unpickler(pickle.Unpickler):
    find: Callable[[int], Any]

    def persistent_load(self, index: int) -> Any:
        return self.find(index)


def load_with_references(
    pickled: bytes, buffers: list[Any], kind_sent: str, refer: Callable[[Description | None], Any]
) -> Any:
    """`refer` makes a proxy or a stream. None stands for the object itself."""
    with receiving(kind_sent):
        return _load(pickled, buffers, refer)


def _load(pickled: bytes, buffers: list[Any], refer: Callable[[Description | None], Any]) -> Any:
    file = io.BytesIO(pickled)
    # All of them first, so that the worker is told to drop them even if the rest cannot be read.
    references = list(map(refer, pickle.load(file)))
    unpickler = _Unpickler(file, buffers=buffers)
    unpickler.find = lambda index: refer(None) if index == THE_OBJECT else references[index]
    try:
        return unpickler.load()
    except Exception as error:
        raise unpickling_failure(error) from error
    finally:
        references.clear()  # The unpickler is in a cycle, and would keep them.


def raise_failure(kind: int, value: Any) -> NoReturn:
    if kind == FAILED:
        raise getattr(errors, value[0])(value[1])
    pickled, buffers, bases, summary, text = value
    try:
        error = pickle.loads(pickled, buffers=buffers) if pickled else None
    except Exception as failure:
        summary = f"{summary} (this process cannot unpickle it: {failure!r})"
        error = _built_in_error(bases, summary)
    if not isinstance(error, BaseException):
        error = GeneralFailureError(f"the object raised {summary}")
    try:
        raise error from WorkerTraceback(f"\n{text}")
    finally:
        del error  # Its traceback has this frame, and the cycle would keep the arguments.


def _built_in_error(bases: Sequence[str], message: str) -> object:
    """For a class that only the worker has. So `except ValueError` still catches its subclass."""
    for name in bases:
        with suppress(AttributeError, TypeError):  # It is a later Python's, or needs more.
            if name not in ("Exception", "BaseException", "object"):
                return getattr(builtins, name)(message)
    return None
