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
from nnburst_shared.system.clock import deadline_after
from nnburst_shared.system.paths import is_installed, module_files, search_path

from .. import hal
from .._calls import copying
from .._calls.load_spec import LoadSpec
from .._calls.resilient_object import ResilientObject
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
    waits for the building. With only a `name`, it follows the object that the driver's config file
    has under that name.
    """
    extensions.warn_once_if_missing(copying.EXTENSION)
    deadline_after(timeout), deadline_after(call_timeout)  # Refuses a bad one now.
    settings: dict[str, Any] = {"batched": batched, "max_batch": max_batch, "replicas": replicas}
    settings |= {"concurrency": concurrency, "stateful": stateful, "threads": threads, "pad": pad}
    sources: list[hal.PythonObject] | list[hal.FollowedName]
    if factory is None:
        is_plain = (
            not (args or kwargs or batched or pad or max_batch or threads) and stateful is None
        )
        if not isinstance(name, str) or not is_plain or (replicas, concurrency) != (1, 1):
            raise InvalidArgumentError(
                "share needs a factory, or else only the name of an object in the driver's config"
            )
        sources, engine = [hal.FollowedName(name, replica=0)], {}
    else:
        plan = plan_object(_surroundings, factory, args=args, kwargs=kwargs, name=name, **settings)
        engine = {"threads": threads, "max_batch": plan.max_batch}
        # During a worker's import, reading them all would make them part of that object's identity.
        variables = None if hosting.importing else dict(os.environb)
        common = plan.label, plan.terms, replicas, plan.content, plan.code, variables
        sources = [hal.PythonObject(identity, *common) for identity in plan.identities]
    path = chosen_path(address)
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


def _surroundings() -> Surroundings:
    with os_errors("cannot find the working directory", InvalidArgumentError):
        directory = os.getcwd()
    files = module_files().items()
    own = {name: file for name, file in files if name not in MAIN_NAMES and not is_installed(file)}
    return Surroundings(directory, search_path(), own)
