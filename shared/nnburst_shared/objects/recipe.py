"""All that a worker needs to build an object: a line of JSON, and then pickles."""

import io
import pickle
from contextlib import suppress
from types import FunctionType
from typing import Any, BinaryIO

from . import classes, scripts
from .fingerprint import fingerprint
from .portable import PortablePickler
from .surroundings import Surroundings


def write_recipe(
    surroundings: Surroundings, factory: object, args: Any, kwargs: Any
) -> tuple[bytes, list[type | FunctionType]]:
    """Returns it with the classes and functions that it holds by value."""
    surroundings.write(file := io.BytesIO())
    pickler = _NotingDefinitions(file)
    pickler.dump((factory, args, kwargs))
    kinds = [found for found in pickler.definitions if isinstance(found, type)]
    versions = list(map(fingerprint, kinds))
    pickler.dump([(classes.key_of(*pair), pair[0]) for pair in zip(kinds, versions, strict=True)])
    pickler.dump((list(zip(kinds, versions, strict=True)), pickler.definitions))
    return file.getvalue(), pickler.definitions


def read_factory(file: BinaryIO) -> tuple[Any, Any, Any]:
    """The file must be past its first line."""
    unpickler = pickle.Unpickler(file)
    factory, args, kwargs = unpickler.load()
    for key, kind in unpickler.load():
        classes.adopt(key, kind)
    with suppress(EOFError):  # The recipe in a pickled proxy of format 1 ends here.
        versions, definitions = unpickler.load()
        classes.built_with.update(versions)
        for definition in definitions:
            scripts.put_in_main(definition)
    return factory, args, kwargs


class _NotingDefinitions(PortablePickler):
    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file, protocol=5)
        self.definitions: list[type | FunctionType] = []

    def reduce_code(self, value: Any) -> Any:
        reduced = super().reduce_code(value)
        if reduced is not NotImplemented and value.__module__ != "builtins":
            self.definitions.append(value)
        return reduced
