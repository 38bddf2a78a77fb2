"""Builds an object from its recipe."""

import functools
import inspect
import os
import sys
import traceback
from collections.abc import Callable
from importlib import import_module
from typing import Any

from nnburst_shared.contract.errors import (
    DeviceUnavailableError,
    Error,
    InvalidArgumentError,
    ResourceExhaustedError,
)
from nnburst_shared.objects import hosting
from nnburst_shared.objects.devices import move_module
from nnburst_shared.objects.reads import FileRead, Record
from nnburst_shared.objects.recipe import read_factory
from nnburst_shared.objects.surroundings import PYTHON, Surroundings

from ...backends import ModelFile, gpu_memory
from . import directories, forks
from .event_loop import EventLoop
from .hosted import HostedObject
from .importing import adopt, modules_found
from .placement import Placement
from .watching.files import FileWatch
from .watching.journal import Journal
from .watching.variables import watch_variables

_LONGEST_TRACEBACK = 7000


def build(file: ModelFile, loop: EventLoop, journal: Journal) -> HostedObject:
    with open(file.path, "rb") as recipe:
        surroundings = Surroundings.read(recipe)
        if surroundings.python != PYTHON and not surroundings.has_own_packages:
            raise InvalidArgumentError(
                f"{file.label} was shared from Python {surroundings.python}, whose code does not "
                f"run in {PYTHON}; share it again"
            )
        directories.move_to(surroundings.directory)
        first_directory = os.stat(os.curdir)
        files = FileWatch(
            journal.add if surroundings.requirements is None else _outside_cache(journal)
        )
        placement = None
        sought = adopt(surroundings, files.note_module)
        try:
            with files.building(), watch_variables(journal.add, files.mention):
                hosting.importing = file.label
                factory, args, kwargs = read_factory(recipe)
                recipe.close()
                files.mention_arguments((args, kwargs))
                factory = _find(factory) if isinstance(factory, str) else factory
                hosting.importing = ""
                files.mention(factory)
                if surroundings.device:
                    placement = Placement(surroundings.device, surroundings.cuda_graphs)
                built = _call(factory, args, kwargs)
                if inspect.iscoroutine(built):
                    built = loop.run_until_complete(built)
                forks.end_if_child()
                if placement:
                    move_module(built, placement.device)
        except BaseException as error:
            forks.end_if_child(error)
            if isinstance(error, DeviceUnavailableError) and surroundings.device and not placement:
                raise
            raise _build_failure(file, error) from None
        finally:
            journal.add(modules_found(surroundings, sought))
    if os.path.samestat(first_directory, os.stat(os.curdir)):
        directories.home = surroundings.directory
    return HostedObject(built, surroundings, journal.create_page(), placement)


def _outside_cache(journal: Journal) -> Callable[[Record], None]:
    """The requirements stand for the files of their environment, which may be made again."""

    def add(record: Record) -> None:
        if not (isinstance(record, FileRead) and record.path.startswith(sys.prefix + os.sep)):
            journal.add(record)

    return add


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
    if refusal := gpu_memory.refusal_behind(error):
        return ResourceExhaustedError(f"cannot build {file.label}: {refusal}")
    summary = "".join(traceback.format_exception_only(error)).strip()[:900]
    text = "".join(traceback.format_exception(error))[-_LONGEST_TRACEBACK:]
    return InvalidArgumentError(f"cannot build {file.label}: {summary}\n\nIn the worker:\n{text}")
