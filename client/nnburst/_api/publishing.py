"""`publish`, `update` and `unpublish`."""

from collections.abc import Mapping
from typing import Any

from nnburst_shared.contract.errors import InvalidArgumentError
from nnburst_shared.contract.types import PadValue
from nnburst_shared.system.address import Address
from nnburst_shared.system.clock import deadline_after

from .. import hal


def publish(
    name: str,
    model: hal.ModelSource,
    *,
    address: Address | None = None,
    device: str = "cpu",
    threads: int | None = None,
    options: Mapping[str, object] | None = None,
    signature: str | None = None,
    max_batch: int = 1,
    state: Mapping[str, str] | None = None,
    pad: Mapping[str, PadValue] | None = None,
    timeout: float | None = None,
    feature_level: int | None = None,
    transport: str = "channel",
    idle_unload: float | None = None,
) -> int:
    """Makes a model the next version of a name, and returns that version's number.

    When it returns, every new call of a Model that was loaded by the name gets this version. If it
    raises, the old version still serves. The keywords are `load`'s. With `idle_unload`, the driver
    unloads the model after that many seconds without a call.
    """
    if transport != "channel":
        raise InvalidArgumentError("a name has no transport; each client gives its own to load")
    deadline = deadline_after(timeout)
    with hal.connect(address, feature_level, deadline=deadline) as connection:
        return connection.device(device, deadline=deadline).publish(
            name,
            model,
            deadline=deadline,
            idle_unload=idle_unload,
            threads=threads,
            options=options,
            signature=signature,
            max_batch=max_batch,
            state=state,
            pad=pad,
        )


def update(
    name: str,
    weights: Mapping[str, Any],
    *,
    address: Address | None = None,
    timeout: float | None = None,
) -> int:
    """Replaces some weights of a name's ONNX or .pt2 model, and returns the new version's number.

    `weights` maps their names to arrays or tensors of the same shape and type. The guarantees are
    those of `publish`, and clients also keep their state.
    """
    deadline = deadline_after(timeout)
    with hal.connect(address, deadline=deadline) as connection:
        return connection.update(name, weights, deadline=deadline)


def unpublish(name: str, *, address: Address | None = None) -> None:
    """Takes a name away. Its running calls finish, and later ones fail until it is back."""
    with hal.connect(address) as connection:
        connection.unpublish(name)
