"""The worker's C library, which answers repeated calls. It is optional, and loaded with ctypes."""

import ctypes
import functools
from collections.abc import Callable
from ctypes import POINTER, Structure, c_int, c_int64, c_uint32, c_void_p
from importlib.util import find_spec
from typing import Any, NamedTuple

from nnburst_shared.channel import polling
from nnburst_shared.contract.limits import RANK
from nnburst_shared.contract.types import Interface

ENGINE = ctypes.CFUNCTYPE(c_int, c_void_p, c_int)
"""Makes a Python function an `Engine` of request.h, which returns one of these."""
RAN, DECLINED, LATER = 0, 1, 3
START_REPEATS = ctypes.CFUNCTYPE(c_int, POINTER(ctypes.py_object), c_int)
COLLECT_REPEATS = ctypes.CFUNCTYPE(c_int, c_int)
MOST_MEMBERS, NO_ROWS = 256, -1

_LOOP = c_void_p
_SIGNATURES: dict[str, tuple[Any, ...]] = {  # The result, then the arguments.
    "board_bytes": (c_int64, c_int),
    "create_loop": (_LOOP, c_void_p, c_int, c_int, c_int),
    "open_channel": (None, _LOOP, c_int, c_void_p, c_int, c_int, c_int64, c_void_p, c_void_p),
    "close_channel": (None, _LOOP, c_int),
    "claim_channel": (c_int, _LOOP, c_int),
    "release_from_python": (c_int, _LOOP, c_int),
    "take_waiting_channel": (c_int, _LOOP, c_int),
    "set_batcher": (None, _LOOP, c_int, c_void_p),
    "set_python_only": (None, _LOOP, c_int),
    "set_request": (c_void_p, _LOOP, c_int, c_int, c_void_p),
    "cancel_call": (c_void_p, _LOOP, c_int, c_int64),
    "read_counts": (None, _LOOP, c_int, c_void_p),
    "read_latencies": (None, _LOOP, c_int, c_void_p),
    "summon_executor": (c_int, _LOOP),
    "reserve_executor": (c_int, _LOOP, c_int),
    "retire_executors": (None, _LOOP, c_int64),
    "set_exclusive": (None, _LOOP, c_int),
    "set_monitor_asleep": (None, _LOOP),
    "read_running_since": (None, _LOOP, c_void_p),
    "take_batch_sizes": (None, c_void_p, c_void_p),
    "lend": (None, c_void_p),
    "stop_lending": (c_int, c_void_p),
    "manage_gpu_memory": (c_int, *[c_void_p] * 5, c_int),
    "enter_if_awake": (c_int, c_void_p),
    "leave_tenant": (None, c_void_p),
    "last_registration": (POINTER(c_void_p),),
}


class Tensor(Structure):
    """As in request.h."""

    _fields_ = (
        ("data", c_void_p),
        ("capacity", c_int64),
        ("item_size", c_int64),
        ("position", c_int64),
        ("row_axis", c_int64),
        ("bytes", c_int64),
        ("rank", c_int64),
        ("extents", c_int64 * RANK),
        ("rule_rank", c_int64),
        ("rule", c_int64 * RANK),
    )


class Loan(Structure):
    """As in request.h. It starts as not lent."""

    _fields_ = (("is_lent", c_uint32), ("is_in_use", c_uint32))

    def lend(self) -> None:
        library().lend(ctypes.addressof(self))

    def take_back(self) -> None:
        """Waits for a run that has it."""
        if library().stop_lending(address := ctypes.addressof(self)):
            ctypes.CFUNCTYPE(None, c_void_p)(address_of("take_back"))(address)


class StateFields(Structure):
    """`State` in request.h."""

    _fields_ = (("loan", Loan), ("sequence", c_int64), ("has_advanced", c_int64))


class BatcherFields(Structure):
    """`Batcher` in loop.h."""

    _fields_ = (
        ("at_once", c_int64),
        ("most_rows", c_int64),
        ("shares_device", c_int64),
        ("trusted_rows", c_int64),
        ("declined_rows", c_int64),
        ("running", c_int64),
        ("running_calls", c_int64),
        ("crowd", c_int64),
        ("linger_ns", c_int64),
        ("ended_at", c_int64),
        ("answered", c_int64),
        ("batches_to_skip", c_int64),
        ("sizes", c_int64 * (MOST_MEMBERS + 1)),
    )


class RepeatFields(Structure):
    """`Repeat` in request.h."""

    _fields_ = (
        ("rows", c_int64),
        ("kind", c_void_p),
        ("sizes", ctypes.c_ubyte * 16),
        ("known", ctypes.c_char_p),
        ("known_at", c_int64),
        ("known_bytes", c_int64),
        ("owner", c_void_p),
        ("start", START_REPEATS),
        ("collect", COLLECT_REPEATS),
    )


class RequestFields(Structure):
    """`Request` in request.h."""

    _fields_ = (
        ("engine", c_void_p),
        ("batch_engine", c_void_p),
        ("kind", POINTER(c_int64)),
        ("state", POINTER(StateFields)),
        ("state_tensors", c_int64),
        ("argument", c_void_p),
        ("uses_threads", POINTER(c_int64)),
        ("tensors", POINTER(Tensor)),
        ("inputs", c_int64),
        ("outputs", c_int64),
        ("is_reshapable", c_int64),
        ("own_shapes", ctypes.c_char_p),
        ("own_words", c_int64),
        ("reply", POINTER(c_int64)),
        ("last_reply", POINTER(c_int64)),
        ("last_words", c_int64),
        ("has_new_shapes", c_int64),
        ("has_failed", c_int64),
        ("usual_ns", c_int64),
        ("rows", c_int64),
        ("counts_bytes", c_int64),
        ("version", c_int64),
        ("repeat", POINTER(RepeatFields)),
    )


class NativeCall(NamedTuple):
    """What a binding offers to the loop. The binding must keep it valid."""

    engine: Any
    """The name of an `Engine` function in the library, or an ENGINE. None if it only batches."""
    argument: Structure | c_int64
    uses_threads: c_int64
    """Not 0 while a run takes more than one core. The backend may change it at any time."""
    interface: Interface
    """The shapes that the function takes. An output without a shape is not written in place."""
    cancel: Callable[[], None] | None = None
    """Ends a run early, from another thread. The call never runs again."""
    batch_engine: str | None = None
    """The name of a `BatchEngine` function in the library."""


@functools.cache
def path() -> str | None:
    """None if the library was not built, or NNBURST_POLLING=0 turns it off."""
    spec = find_spec(f"{__name__}._library") if polling.is_available() else None
    return spec.origin if spec else None


@functools.cache
def library() -> ctypes.PyDLL:
    """Its functions keep the GIL. The few that block are called by their addresses."""
    loaded = ctypes.PyDLL(path())
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(loaded, name)
        function.restype, function.argtypes = result, arguments
    return loaded


def blocking_serve() -> Callable[[int, int, int], int]:
    """The library's `serve`, which lets go of the GIL."""
    return ctypes.CFUNCTYPE(c_int, _LOOP, c_int, c_int)(address_of("serve"))


def blocking_wake() -> Callable[[int, bytes, int], None]:
    """The library's `wake_callers`, which lets go of the GIL."""
    return ctypes.CFUNCTYPE(None, _LOOP, ctypes.c_char_p, c_int)(address_of("wake_callers"))


def address_of(function: Any) -> int:
    if function is None:
        return 0
    found = getattr(library(), function) if isinstance(function, str) else function
    return c_void_p.from_buffer(found).value or 0  # `cast` would put it in a reference cycle.
