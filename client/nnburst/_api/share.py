"""`share`."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from nnburst_shared.contract.errors import InvalidArgumentError, os_errors
from nnburst_shared.objects.fingerprint import MAIN_NAMES
from nnburst_shared.objects.plans import plan_object
from nnburst_shared.objects.recipe import Surroundings
from nnburst_shared.system import extensions
from nnburst_shared.system.address import Address, chosen_path
from nnburst_shared.system.clock import deadline_after
from nnburst_shared.system.paths import is_installed

from .. import hal
from .._calls import copying
from .._calls.load_spec import LoadSpec
from .object_handle import ObjectHandle
from .proxy import new_proxy


def share(
    factory: str | Callable[..., Any] | None = None,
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
    take, and `call_timeout` those of each call. With only a `name`, it follows the object that the
    driver's config file has under that name.
    """
    extensions.warn_once_if_missing(copying.EXTENSION)
    deadline = deadline_after(timeout)
    deadline_after(call_timeout)  # Refuses a bad one now.
    if factory is None:
        is_plain = not (args or kwargs or batched or max_batch or stateful or threads)
        if not isinstance(name, str) or not is_plain or replicas != 1:
            raise InvalidArgumentError(
                "share needs a factory, or else only the name of an object in the driver's config"
            )
        return new_proxy(_follow(name, chosen_path(address), deadline, call_timeout))
    plan = plan_object(
        _surroundings,
        factory,
        args=args,
        kwargs=kwargs,
        name=name,
        batched=batched,
        max_batch=max_batch,
        replicas=replicas,
        stateful=stateful,
        threads=threads,
    )
    engine = {"threads": threads, "max_batch": plan.max_batch}
    sources = (
        hal.PythonObject(identity, plan.label, plan.terms, replicas, plan.content, plan.code)
        for identity in plan.identities
    )
    specs = [
        LoadSpec(source, chosen_path(address), "cpu", None, "channel", engine) for source in sources
    ]
    handle = ObjectHandle(specs, bool(stateful), call_timeout)
    handle.build(deadline)
    return new_proxy(handle)


def _follow(
    name: str, address: str | None, deadline: int | None, call_timeout: float | None
) -> ObjectHandle:
    with hal.connect(address, deadline=deadline) as connection:
        first = hal.FollowedName(name, replica=0)
        options = connection.device().prepare_model(first, deadline=deadline).options_of_name
    engine = {"max_batch": options.get("max_batch", 1)}
    specs = [
        LoadSpec(first._replace(replica=number), address, "cpu", None, "channel", engine)
        for number in range(options.get("replicas", 1))
    ]
    call_timeout = options.get("call_timeout") if call_timeout is None else call_timeout
    handle = ObjectHandle(specs, "stateful" in options, call_timeout)
    handle.build(deadline)
    return handle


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
