"""`share`."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from nnburst_shared.contract.errors import InvalidArgumentError, os_errors
from nnburst_shared.objects import hosting
from nnburst_shared.objects.fingerprint import MAIN_NAMES
from nnburst_shared.objects.plans import Batched, plan_object
from nnburst_shared.objects.surroundings import Surroundings
from nnburst_shared.system import extensions
from nnburst_shared.system.address import Address, chosen_path
from nnburst_shared.system.clock import check_keep, deadline_after
from nnburst_shared.system.paths import is_installed, module_files, search_path

from .. import hal
from .._calls import copying
from .._calls.load_spec import LoadSpec
from .._calls.resilient_object import ResilientObject
from . import inline
from .object_handle import ObjectHandle
from .proxy import Target


def share(
    factory: str | Callable[..., Any] | None = None,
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
    device: Any = None,
    cuda_graphs: bool = False,
    keep: float = 0,
    wait: bool = True,
    address: Address | None = None,
    timeout: float | None = None,
    call_timeout: float | None = None,
) -> Any:
    """Builds `factory(*args, **kwargs)` in the driver, or finds it there, and returns a proxy.

    `factory` is a callable or "module:name". Equal factories and arguments, or equal names, mean
    one object. `batched` names the methods whose first argument and result are independent rows,
    or maps each to the arguments that are. `pad` fills rows up to the longest of a batch.
    `concurrency` is how many calls and streams may be under way at once. `stateful=False` says
    that no call changes the object, and True that even batched calls do. `timeout` is the seconds
    that building may take, and `call_timeout` those of each call. Without `wait`, the first use
    waits for the building. With only a `name`, it gets the object that is published, configured or
    shared under that name. The object outlives its last client by `keep` seconds. A worker that has
    grown past `max_memory` is replaced. The worker runs in the virtual environment or interpreter
    `python`, or in an environment that uv makes for `requirements`.

    A module is moved to `device`. Arrays and tensors arrive there as tensors, and results come back
    in the kind that the call sent. `cuda_graphs` is your word that batched methods have no effects
    in Python, and has them replayed as CUDA graphs.
    """
    extensions.warn_once_if_missing(copying.EXTENSION)
    deadline_after(timeout), deadline_after(call_timeout)  # Refuses a bad one now.
    settings: dict[str, Any] = {
        "args": args,
        "kwargs": kwargs,
        "batched": batched,
        "pad": pad,
        "max_batch": max_batch,
        "replicas": replicas,
        "concurrency": concurrency,
        "stateful": stateful,
        "threads": threads,
        "max_memory": max_memory,
        "python": python,
        "requirements": requirements,
        "device": device,
        "cuda_graphs": cuda_graphs,
    }
    engine: dict[str, Any] = {"keep": keep} if check_keep(keep) else {}
    sources: Sequence[hal.PythonObject | hal.FollowedName]
    if factory is None:
        if not isinstance(name, str):
            raise InvalidArgumentError("share needs a factory, or the name of an object")
        for keyword in given_settings(settings):
            raise InvalidArgumentError(f"{keyword} needs a factory; a name has its own settings")
        sources = [hal.FollowedName(name, replica=0)]
    elif not inline.is_on():
        sources, options = describe_object(factory, name, settings)
        engine |= options
    path = chosen_path(address)
    if inline.is_on():
        from .inline.sharing import share_inline  # Slow to import.

        return share_inline(factory, name, settings, keep, wait, (timeout, call_timeout))
    specs = [LoadSpec(source, path, "cpu", None, "channel", engine) for source in sources]
    handle = ObjectHandle(list(map(ResilientObject, specs)), timeout, call_timeout)
    if hosting.importing:
        pass  # The module that shares an object is imported by that object's worker too.
    elif not wait:
        handle.start_building()
    else:
        try:
            handle.build()
        except BaseException:
            handle.close()
            raise
    return Target(handle).proxy


def given_settings(settings: Mapping[str, Any]) -> list[str]:
    """Those that are not at their defaults."""
    defaults = share.__kwdefaults__ or {}
    given = [name for name, value in settings.items() if value not in (defaults[name], [], {})]
    return given + ["requirements"] * (settings["requirements"] == [])


def describe_object(
    factory: str | Callable[..., Any], name: str | None, settings: Mapping[str, Any]
) -> tuple[list[hal.PythonObject], dict[str, Any]]:
    """Each replica, and the keywords with which to prepare it."""
    plan = plan_object(_surroundings, factory, name=name, **settings)
    # During a worker's import, reading them all would make them part of that object's identity.
    variables = None if hosting.importing else dict(os.environb)
    common = plan.label, plan.terms, len(plan.identities), plan.content, plan.code, variables
    replicas = [hal.PythonObject(identity, *common) for identity in plan.identities]
    return replicas, {"threads": settings.get("threads"), "max_batch": plan.max_batch}


def _surroundings() -> Surroundings:
    with os_errors("cannot find the working directory", InvalidArgumentError):
        directory = os.getcwd()
    files = module_files().items()
    own = {name: file for name, file in files if name not in MAIN_NAMES and not is_installed(file)}
    return Surroundings(directory, search_path(), own)
