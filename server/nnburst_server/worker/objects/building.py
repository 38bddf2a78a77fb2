"""Builds an object from its recipe."""

import functools
import inspect
import sys
import traceback
from collections.abc import Callable
from importlib import import_module
from typing import Any

from nnburst_shared.contract.errors import Error, InvalidArgumentError
from nnburst_shared.objects import hosting
from nnburst_shared.objects.recipe import read_factory, read_surroundings

from ...backends import ModelFile
from . import forks
from .event_loop import EventLoop
from .hosted import HostedObject
from .importing import adopt

_LONGEST_TRACEBACK = 7000


def build(file: ModelFile, loop: EventLoop, depends_on: Callable[[str], None]) -> HostedObject:
    """`depends_on` is told of each source file before that is read."""
    with open(file.path, "rb") as recipe:
        surroundings = read_surroundings(recipe)
        try:
            note_source = adopt(surroundings, depends_on)
            hosting.importing = file.label
            factory, args, kwargs = read_factory(recipe)
            factory = _find(factory) if isinstance(factory, str) else factory
            hosting.importing = ""
            note_source(sys.modules.get(getattr(factory, "__module__", "")))
            built = _call(factory, args, kwargs)
            if inspect.iscoroutine(built):
                built = loop.run_until_complete(built)
        except BaseException as error:
            forks.end_if_child(error)
            raise _build_failure(file, error) from None
    forks.end_if_child()
    return HostedObject(built, surroundings)


def _find(name: str) -> Any:
    module, _, attributes = name.partition(":")
    return functools.reduce(getattr, attributes.split("."), import_module(module))


def _call(factory: Any, args: Any, kwargs: Any) -> Any:
    try:
        return factory(*args, **kwargs)
    except TypeError as error:
        if not hasattr(factory, "__qualname__"):
            error.add_note("To share an object that you have, pass `lambda: the_object`.")
        raise


def _build_failure(file: ModelFile, error: BaseException) -> Error:
    summary = "".join(traceback.format_exception_only(error)).strip()[:900]
    text = "".join(traceback.format_exception(error))[-_LONGEST_TRACEBACK:]
    return InvalidArgumentError(f"cannot build {file.label}: {summary}\n\nIn the worker:\n{text}")
