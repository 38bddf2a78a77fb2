"""`publish`, `update` and `unpublish`."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from nnburst_shared.contract import defaults
from nnburst_shared.contract.errors import InvalidArgumentError
from nnburst_shared.contract.names import check_name
from nnburst_shared.contract.types import PadValue
from nnburst_shared.system.address import Address, socket_path
from nnburst_shared.system.clock import deadline_after

from .. import hal
from . import inline

_OF_A_CALLER = "name", "keep", "wait"
_updaters: dict[str, hal.Connection] = {}
"""By the driver's socket. Connecting would take longer than some updates do."""
os.register_at_fork(after_in_child=_updaters.clear)


def publish(
    name: str,
    model: hal.ModelSource | None = None,
    *,
    factory: str | Callable[..., Any] | None = None,
    address: Address | None = None,
    device: str = defaults.DEVICE,
    threads: int | None = None,
    options: Mapping[str, object] | None = None,
    signature: str | None = None,
    max_batch: int | None = None,
    state: Mapping[str, str] | None = None,
    pad: Mapping[str, PadValue] | None = None,
    timeout: float | None = None,
    feature_level: int | None = None,
    transport: str = "channel",
    idle_unload: float | None = None,
    call_timeout: float | None = None,
    **of_an_object: Any,
) -> int:
    """Makes a model, or a factory's object, the next version of a name, and returns its number.

    When it returns, every new call that follows the name gets this version. If it raises, the old
    version still serves. The keywords are `load`'s, or with a `factory` those of `share`. With
    `idle_unload`, the driver unloads it after that many seconds without a call.
    """
    if transport != "channel":
        raise InvalidArgumentError("a name has no transport; each client gives its own to load")
    if (model is None) == (factory is None) or callable(model):
        raise InvalidArgumentError(
            "publish needs either a model's file, or factory=... for an object"
        )
    if factory is not None and inline.is_on():
        raise inline.refusal("publish(factory=...)")
    deadline, _ = deadline_after(timeout), deadline_after(call_timeout)
    of_a_file: dict[str, Any] = {"options": options, "signature": signature, "state": state}
    engine: dict[str, Any] = {"threads": threads, "max_batch": max_batch, "pad": pad}
    source: hal.ModelSource | hal.PythonObject
    if factory is None:
        assert model is not None
        for keyword in (*of_an_object, *["call_timeout"] * (call_timeout is not None)):
            raise InvalidArgumentError(f"publish takes no {keyword} for a model's file")
        source, engine["max_batch"] = model, 1 if max_batch is None else max_batch
        engine |= of_a_file
    else:
        given = [keyword for keyword, value in of_a_file.items() if value is not None]
        engine["device"], device = None if device is defaults.DEVICE else device, "cpu"
        source, engine = _describe(name, factory, engine | of_an_object, given)
    with hal.connect(address, feature_level, deadline=deadline) as connection:
        limits: dict[str, Any] = {"idle_unload": idle_unload, "call_timeout": call_timeout}
        return connection.device(device, deadline=deadline).publish(
            name, source, deadline=deadline, **limits | engine
        )


def update(
    name: str,
    weights: Mapping[str, Any],
    *,
    address: Address | None = None,
    timeout: float | None = None,
) -> int:
    """Replaces some weights of what a name stands for, and returns the new version's number.

    That is an ONNX or .pt2 model, or an object that has `load_state_dict`. `weights` maps their
    names to arrays or tensors of the same shape and type. The guarantees are those of `publish`,
    and clients also keep their state.
    """
    address = inline.address_for("update", name, address)
    deadline, connection = (
        deadline_after(timeout),
        _updaters.pop(path := socket_path(address), None),
    )
    if not (connection and connection.is_alive):
        connection = hal.connect(address, deadline=deadline)
    try:
        return connection.update(name, weights, deadline=deadline)
    finally:
        if (
            not connection.has_quick_updates
            or _updaters.setdefault(path, connection) is not connection
        ):
            connection.close()


def unpublish(name: str, *, address: Address | None = None) -> None:
    """Takes a name away. Its running calls finish, and later ones fail until it is back."""
    address = inline.address_for("unpublish", name, address)
    _updaters.pop(socket_path(address), None)
    with hal.connect(address) as connection:
        connection.unpublish(name)


def _describe(
    name: str, factory: str | Callable[..., Any], settings: dict[str, Any], refused: list[str]
) -> tuple[hal.PythonObject, dict[str, Any]]:
    from .share import describe_object, share  # Slow to import, and a file needs none of it.

    known = (share.__kwdefaults__ or {}).keys() - _OF_A_CALLER
    for keyword in (*refused, *sorted(settings.keys() - known)):
        raise InvalidArgumentError(f"publish takes no {keyword} with a factory")
    replicas, engine = describe_object(factory, check_name(name), settings)
    return replicas[0], engine
