"""All that a worker needs to build an object. It is JSON, a newline, and then pickles."""

import io
import json
import os
import pickle
import sys
from collections.abc import Sequence
from types import CodeType, FunctionType
from typing import Any, BinaryIO, NamedTuple

import cloudpickle

from ..contract.errors import InvalidArgumentError
from . import classes
from .fingerprint import fingerprint

_PYTHON = "{}.{}".format(*sys.version_info)


class Surroundings(NamedTuple):
    """What the worker takes over from the caller, before it reads any pickle."""

    directory: str
    path: list[str]
    modules: dict[str, str]
    """The files of the caller's own modules, for those that its path does not lead to."""
    batched: Sequence[str] = ()
    max_batch: int = 1
    replicas: int = 1
    concurrency: int = 1
    stateful: bool | None = None
    python: str = _PYTHON


def write_recipe(
    surroundings: Surroundings, factory: object, args: Any, kwargs: Any
) -> tuple[bytes, dict[str, bytes]]:
    """Returns it with a digest of each function that it holds by value."""
    file = io.BytesIO()
    file.write(json.dumps(surroundings._asdict()).encode() + b"\n")
    pickler = _NotingDefinitions(file)
    pickler.dump((factory, args, kwargs))
    pickler.dump([(classes.key_of(kind), kind) for kind in pickler.classes])
    return file.getvalue(), pickler.code


def read_surroundings(file: BinaryIO) -> Surroundings:
    found = Surroundings(**json.loads(file.readline()))
    if found.python != _PYTHON:
        raise InvalidArgumentError(
            f"the caller has Python {found.python} and the driver {_PYTHON}, so they cannot share "
            "code; start the driver in the caller's environment"
        )
    return found


def read_factory(file: BinaryIO) -> tuple[Any, Any, Any]:
    unpickler = pickle.Unpickler(file)
    factory, args, kwargs = unpickler.load()
    for key, kind in unpickler.load():
        classes.remember(key, kind)
    return factory, args, kwargs


class _NotingDefinitions(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file, protocol=5)
        self.classes: list[type] = []
        self.code: dict[str, bytes] = {}

    def reducer_override(self, value: Any) -> Any:
        reduced = super().reducer_override(value)
        if reduced is not NotImplemented and isinstance(value, type):
            self.classes.append(value)
        elif reduced is not NotImplemented and isinstance(value, FunctionType):
            name, path = value.__qualname__, value.__code__.co_filename
            # A lambda's name does not tell it from another program's, unless its file does.
            if value.__name__ != "<lambda>" or os.path.isfile(path):
                key = ascii((name, path) if value.__name__ == "<lambda>" else name)
                self.code.setdefault(key, fingerprint(_instructions(value.__code__)))
        return reduced


def _instructions(code: CodeType) -> tuple[Any, ...]:
    constants = [_instructions(c) if isinstance(c, CodeType) else c for c in code.co_consts]
    return code.co_code, code.co_names, constants
