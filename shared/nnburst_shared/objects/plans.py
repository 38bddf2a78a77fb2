"""Turns the keywords of `share` into what the driver needs to find or build an object."""

import hashlib
import os
import re
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from numbers import Real
from pathlib import PurePath
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from ..contract import limits
from ..contract.channel_messages import encode_text
from ..contract.errors import InvalidArgumentError
from ..contract.names import replica_identity
from ..contract.sizes import parse_size
from .devices import checked_device
from .environments import checked_requirements, find_interpreter, without_packages
from .fingerprint import (
    MAIN_NAMES,
    fingerprint,
    members_of,
    pickle_main_by_value,
    shallow_fingerprint,
)
from .functions import globals_of, is_generated, only_returns_a_variable
from .recipe import write_recipe
from .surroundings import Surroundings

_DEFAULT_MAX_BATCH = 32
_NOT_CLASS_DATA = "__dict__", "__weakref__", "__doc__"
_IMPORT_NAME = re.compile(r"(\w+(?:\.\w+)*):(\w+(?:\.\w+)*)")

Batched = Sequence[str] | Mapping[str, Sequence[str]]


class ObjectPlan(NamedTuple):
    """hal.proto's PythonObject describes most fields."""

    identities: list[bytes]
    """One for each replica."""
    label: str
    terms: dict[str, str]
    content: bytes
    code: dict[str, bytes]
    max_batch: int


def plan_object(
    find_surroundings: Callable[[], Surroundings],
    factory: str | Callable[..., Any],
    *,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    name: str | None = None,
    batched: Batched = (),
    pad: Mapping[str, float] | None = None,
    max_batch: int | None = None,
    replicas: int = 1,
    concurrency: int = 1,
    stateful: bool | None = None,
    threads: int | None = None,
    max_memory: int | str | None = None,
    python: str | os.PathLike[str] | None = None,
    requirements: Sequence[str] | None = None,
    device: object = None,
    cuda_graphs: bool = False,
) -> ObjectPlan:
    factory = _checked_factory(factory)
    rows = _checked_rows(batched)
    batched = _names(batched, "batched is a list of methods, or a dict from methods to arguments")
    _check_settings(args, kwargs, name, batched, max_batch)
    _check_count("replicas", replicas, limits.REPLICAS)
    _check_count("concurrency", concurrency, limits.CONCURRENCY)
    args, kwargs = tuple(args), dict(kwargs or {})
    max_batch = max_batch or (_DEFAULT_MAX_BATCH if batched else 1)
    settings: dict[str, Any] = {"batched": batched, "max_batch": max_batch, "replicas": replicas}
    settings |= {
        "concurrency": concurrency,
        "stateful": None if stateful is None else bool(stateful),
    }
    settings["pad"] = _checked_pad(pad, max_batch, stateful)
    settings |= {"device": checked_device(device), "cuda_graphs": bool(cuda_graphs)}
    if cuda_graphs:
        _check_graphs(settings)
    stated = settings | {"batched": rows or batched, "threads": threads}
    stated["max_memory"] = None if max_memory is None else parse_size(max_memory, "max_memory")
    label, surroundings = _label(factory), find_surroundings()._replace(**settings, rows=rows)
    surroundings = _in_environment(surroundings, python, requirements)
    stated |= {
        "python": surroundings.interpreter or None,
        "requirements": surroundings.requirements,
    }
    terms = {key: repr(value) for key, value in stated.items()}
    pickle_main_by_value()
    try:
        content, definitions = write_recipe(surroundings, factory, args, kwargs)
        arguments = args, sorted(kwargs.items())
        identity: str | bytes
        if name is None:
            modules = [factory.partition(":")[0]] if isinstance(factory, str) else []
            identity = fingerprint(
                (factory, arguments, terms), modules, not surroundings.has_own_packages
            )
            code = {}
        else:
            identity = name
            code = _digests(label, definitions)
            terms |= {
                "the factory": re.split("[:.]", label)[-1],
                "the arguments": _summary(arguments),
            }
    except Exception as error:
        raise InvalidArgumentError(
            f"the factory {label} or its arguments cannot be pickled: {error}; "
            "have the factory make such things itself"
        ) from None
    identities = [replica_identity(identity, number) for number in range(replicas)]
    return ObjectPlan(identities, encode_text(name or label), terms, content, code, max_batch)


def _in_environment(caller: Surroundings, python: object, requirements: object) -> Surroundings:
    if python is not None:
        caller = caller._replace(interpreter=find_interpreter(python, caller.directory))
    if requirements is not None:
        caller = caller._replace(requirements=checked_requirements(requirements))
    return without_packages(caller) if caller.has_own_packages else caller


def _checked_factory(factory: object) -> str | Callable[..., Any]:
    if callable(factory):
        return factory
    if not isinstance(factory, str) or not (found := _IMPORT_NAME.fullmatch(factory)):
        raise InvalidArgumentError(
            f"a factory is a callable or 'module:name', not {factory!r:.200}; "
            "to share an object that you have, pass `lambda: the_object`"
        )
    if found[1] != "__main__":
        return factory
    if not callable(own := getattr(sys.modules["__main__"], found[2], None)):
        raise InvalidArgumentError(f"__main__ has no class or function {found[2]!r}")
    return _checked_factory(own)


def _check_settings(
    args: object, kwargs: object, name: object, batched: list[str], max_batch: object
) -> None:
    if not isinstance(args, list | tuple) or not isinstance(kwargs, Mapping | None):
        raise InvalidArgumentError("args is a list and kwargs a dict, as in args=['a name']")
    if name is not None and not (isinstance(name, str) and name):
        raise InvalidArgumentError(f"a name is a string that is not empty, not {name!r}")
    if max_batch is not None and (type(max_batch) is not int or max_batch < 1):
        raise InvalidArgumentError(f"max_batch must be 1 to {limits.BATCH_ROWS}, not {max_batch!r}")
    if max_batch not in (None, 1) and not batched:
        raise InvalidArgumentError("max_batch needs the methods to batch, as in batched=['encode']")


def _names(given: Any, advice: str) -> list[str]:
    names = [given] if isinstance(given, str) else given
    if not (isinstance(names, Collection) and all(isinstance(name, str) for name in names)):
        raise InvalidArgumentError(f"{advice}, not {given!r:.200}")
    return sorted(set(names))


def _checked_rows(batched: Batched) -> dict[str, list[str]]:
    rows = {}
    for method, names in batched.items() if isinstance(batched, Mapping) else ():
        advice = f"batched needs the names of the arguments of {method!r} that are rows"
        rows[method] = _names(names or None, advice)
    return dict(sorted(rows.items(), key=str))


def _checked_pad(pad: Any, max_batch: int, stateful: bool | None) -> dict[str, float]:
    if pad is None or pad == {}:
        return {}
    is_named = isinstance(pad, Mapping) and all(isinstance(name, str) for name in pad)
    if not (is_named and all(isinstance(value, Real | np.bool_) for value in pad.values())):
        raise InvalidArgumentError(f"pad is a dict from names to numbers, not {pad!r:.200}")
    if max_batch == 1:
        raise InvalidArgumentError("only batches are padded; give `batched`, or leave out `pad`")
    if stateful:
        raise InvalidArgumentError(
            "the padding would enter the state; leave out `pad` or `stateful`"
        )
    return {name: np.asarray(pad[name]).item() for name in sorted(pad)}


def _check_graphs(settings: Mapping[str, Any]) -> None:
    if not (settings["device"].startswith("cuda") and settings["batched"]):
        raise InvalidArgumentError("cuda_graphs needs device='cuda', and the methods in `batched`")
    if settings["stateful"] or settings["concurrency"] > 1:
        raise InvalidArgumentError(
            "a graph is captured in an extra run, while nothing else runs; leave out cuda_graphs, "
            "or else stateful=True and concurrency"
        )


def _check_count(keyword: str, count: object, most: int) -> None:
    if type(count) is not int or not 1 <= count <= most:
        raise InvalidArgumentError(f"{keyword} must be 1 to {most}, not {count!r}")


def _label(factory: str | Callable[..., Any]) -> str:
    if isinstance(factory, str):
        return factory
    named = factory if hasattr(factory, "__qualname__") else type(factory)
    module = "__main__" if named.__module__ in MAIN_NAMES else named.__module__
    return f"{module}:{named.__qualname__}"


def _digests(label: str, definitions: Sequence[type | FunctionType]) -> dict[str, bytes]:
    """Of each thing whose edit makes a named object another. The data in a closure is not one."""
    parts: dict[str, list[object]] = {}
    if (module := label.partition(":")[0]) != "__main__":
        parts["the module"] = [module]
    for found in definitions:
        if isinstance(found, type):
            data = {n: m for n, m in members_of(found).items() if n not in _NOT_CLASS_DATA}
            parts.setdefault(ascii(found.__qualname__), []).append((found.__bases__, data))
        elif only_returns_a_variable(found) and label.endswith(found.__qualname__):
            parts.pop("the module", None)  # Each caller has made its own object to start from.
        else:
            code = found.__code__, found.__defaults__, found.__kwdefaults__
            parts.setdefault(ascii(found.__qualname__), []).append(code)
            used = {} if is_generated(found) else globals_of(found)
            parts |= {f"global {name!a}": [value] for name, value in used.items()}
    return {name: shallow_fingerprint(part) for name, part in parts.items()}


def _summary(arguments: object) -> str:
    """Equal for equal arguments, and short enough for a message."""

    def plain(value: object) -> object:
        if isinstance(value, list | tuple):
            return [plain(item) for item in value]
        if isinstance(value, dict):
            return {repr(plain(key)): plain(item) for key, item in value.items()}
        if isinstance(value, PurePath):
            return str(value)
        is_plain = isinstance(value, str | bytes | int | float | None)
        return (
            value
            if is_plain
            else f"<{type(value).__name__} {shallow_fingerprint(value).hex()[:16]}>"
        )

    text = ascii(plain(arguments))
    return (
        text
        if len(text) < 200
        else f"{text[:200]}... ({hashlib.sha256(text.encode()).hexdigest()})"
    )
