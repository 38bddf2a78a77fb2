"""`share`."""

import hashlib
import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import PurePath
from typing import Any

from nnburst_shared.contract import limits, wire
from nnburst_shared.contract.errors import InvalidArgumentError, os_errors
from nnburst_shared.objects.fingerprint import MAIN_NAMES, fingerprint, pickle_main_by_value
from nnburst_shared.objects.recipe import Surroundings, write_recipe
from nnburst_shared.system.address import Address, chosen_path
from nnburst_shared.system.clock import deadline_after
from nnburst_shared.system.paths import is_installed

from .. import hal
from .._calls.load_spec import LoadSpec
from .object_handle import ObjectHandle
from .proxy import new_proxy

_DEFAULT_MAX_BATCH = 32
_IMPORT_NAME = re.compile(r"(\w+(?:\.\w+)*):(\w+(?:\.\w+)*)")


def share(
    factory: str | Callable[..., Any],
    *,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    name: str | None = None,
    batched: Sequence[str] = (),
    max_batch: int | None = None,
    replicas: int = 1,
    stateful: bool = False,
    threads: int | None = None,
    address: Address | None = None,
    timeout: float | None = None,
    call_timeout: float | None = None,
) -> Any:
    """Builds `factory(*args, **kwargs)` in the driver, or finds it there, and returns a proxy.

    `factory` is a callable or "module:name". Equal factories and arguments, or equal names, mean
    one object. `batched` names the methods whose first argument and result are independent rows.
    A call on a `stateful` object is never repeated. `timeout` is the seconds that building may
    take, and `call_timeout` those of each call.
    """
    deadline = deadline_after(timeout)
    deadline_after(call_timeout)  # Refuses a bad one now.
    factory = _checked_factory(factory)
    batched = sorted({batched} if isinstance(batched, str) else set(batched))
    _check_settings(args, kwargs, name, batched, max_batch, replicas)
    args, kwargs = tuple(args), dict(kwargs or {})
    engine = {"threads": threads, "max_batch": max_batch or (_DEFAULT_MAX_BATCH if batched else 1)}
    settings = {"batched": batched, "replicas": replicas, "stateful": bool(stateful), **engine}
    terms = {key: repr(value) for key, value in settings.items()}
    label, surroundings = _label(factory), _surroundings(batched, replicas)
    pickle_main_by_value()
    try:
        content, code = write_recipe(surroundings, factory, args, kwargs)
        arguments = args, sorted(kwargs.items())
        if name is None:
            modules = [factory.partition(":")[0]] if isinstance(factory, str) else []
            identity = fingerprint((factory, arguments, terms, surroundings.directory), modules)
        else:
            identity = name.encode(errors="surrogatepass")
            terms |= {
                "the factory": re.split("[:.]", label)[-1],
                "the arguments": _summary(arguments),
            }
    except Exception as error:
        raise InvalidArgumentError(
            f"the factory {label} or its arguments cannot be pickled: {error}; "
            "have the factory make such things itself"
        ) from None
    specs = []
    for number in range(replicas):
        own = hashlib.sha256(b"%d %d %b" % (name is None, number, identity)).digest()
        source = hal.PythonObject(
            own, wire.encode_text(name or label), terms, replicas, content, code
        )
        specs.append(LoadSpec(source, chosen_path(address), "cpu", None, "channel", engine))
    handle = ObjectHandle(specs, bool(stateful), call_timeout)
    handle.build(deadline)
    return new_proxy(handle)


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
    args: object, kwargs: object, name: object, batched: list[str], max_batch: object, replicas: Any
) -> None:
    if not isinstance(args, list | tuple) or not isinstance(kwargs, Mapping | None):
        raise InvalidArgumentError("args is a list and kwargs a dict, as in args=['a name']")
    if name is not None and not (isinstance(name, str) and name):
        raise InvalidArgumentError(f"a name is a string that is not empty, not {name!r}")
    if type(replicas) is not int or not 1 <= replicas <= limits.REPLICAS:
        raise InvalidArgumentError(f"replicas must be 1 to {limits.REPLICAS}, not {replicas!r}")
    if max_batch is not None and (type(max_batch) is not int or max_batch < 1):
        raise InvalidArgumentError(f"max_batch must be 1 to {limits.BATCH_ROWS}, not {max_batch!r}")
    if max_batch not in (None, 1) and not batched:
        raise InvalidArgumentError("max_batch needs the methods to batch, as in batched=['encode']")


def _label(factory: str | Callable[..., Any]) -> str:
    if isinstance(factory, str):
        return factory
    named = factory if hasattr(factory, "__qualname__") else type(factory)
    module = "__main__" if named.__module__ in MAIN_NAMES else named.__module__
    return f"{module}:{named.__qualname__}"


def _summary(arguments: object) -> str:
    """Equal for equal arguments. Of one that has no sure equality, it tells only the type."""

    def plain(value: object) -> object:
        if isinstance(value, list | tuple):
            return [plain(item) for item in value]
        if isinstance(value, dict):
            return {repr(plain(key)): plain(item) for key, item in value.items()}
        if isinstance(value, PurePath):
            return str(value)
        is_plain = isinstance(value, str | bytes | int | float | None)
        return value if is_plain else f"<{type(value).__name__}>"

    text = ascii(plain(arguments))
    return (
        text
        if len(text) < 200
        else f"{text[:200]}... ({hashlib.sha256(text.encode()).hexdigest()})"
    )


def _surroundings(batched: list[str], replicas: int) -> Surroundings:
    with os_errors("cannot find the working directory", InvalidArgumentError):
        directory = os.getcwd()
    # From their dictionaries, since a lazy module would import itself for an attribute.
    members = {name: getattr(module, "__dict__", {}) for name, module in sys.modules.copy().items()}
    files = {name: found.get("__file__") for name, found in members.items()}
    own = {
        name: file
        for name, file in files.items()
        if isinstance(file, str) and name not in MAIN_NAMES and not is_installed(file)
    }
    path = [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]
    return Surroundings(directory, path, own, batched, replicas)
