"""Tells the worker which calls of a batched method may run as one."""

import hashlib
from contextlib import suppress
from typing import Any

import numpy as np

from nnburst_shared.objects.modes import current_modes
from nnburst_shared.objects.tensors import is_tensor

from .._calls.arguments import ArgumentPickler, is_shared
from .._calls.message_workspace import NO_BATCH
from .._calls.resilient_object import ResilientObject


def as_batched(
    shared: ResilientObject, name: str, first: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, Any, tuple[int, bytes]]:
    """Returns the arguments with the rows first, and what the worker needs to find a batch."""
    if not args and first in kwargs:
        kwargs = dict(kwargs)
        args = (kwargs.pop(first),)
    if args and (layout := _layout_of_rows(args[0])) and len(args[0]):
        with suppress(Exception):  # The call itself says what cannot be pickled.
            others = name, layout, current_modes(), args[1:], sorted(kwargs.items())
            pickled, buffers = ArgumentPickler(shared).dumps(others)
            # A call may write to shared memory, so equal content does not make it equal.
            if not any(map(is_shared, buffers)):
                digest = hashlib.blake2b(pickled, digest_size=16)
                for buffer in buffers:
                    digest.update(buffer.raw())
                return args, kwargs, (len(args[0]), digest.digest())
    return args, kwargs, NO_BATCH


def _layout_of_rows(rows: Any) -> str:
    """Equal for values whose rows can be joined. "" for any other value."""
    if type(rows) is list:
        return "list"
    if type(rows) is np.ndarray and rows.ndim:
        return f"array {rows.dtype!r} {rows.shape[1:]}"
    if is_tensor(rows) and rows.ndim:
        return f"tensor {rows.dtype} {rows.shape[1:]} {rows.device} {rows.requires_grad}"
    return ""
