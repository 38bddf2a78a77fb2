"""What a worker and the daemon tell each other of GPU memory, in memory that both have mapped.

Each rings a socket after it has written. gpu.h has the same structures. Times are the nanoseconds
of time.monotonic.
"""

from ctypes import Structure, c_char, c_int64, c_ubyte

GPUS, TENANTS, REFUSAL_BYTES = 16, 1024, 512
AWAKE_ON_GPU, FALLING_ASLEEP, ASLEEP_ON_HOST = range(3)
NO_ORDER, ORDER_TO_SLEEP, ORDER_TO_STAY = range(3)
"""The daemon gives an order, and the worker clears it. No call starts while one is to sleep."""
NO_REQUEST, ASKING, GRANTED, REFUSED = range(4)
"""A tenant asks for its own bytes if it is asleep, and for `wanted_bytes` more."""
TO_USE, TO_CAPTURE, TO_START = range(3)
"""A request's purpose. TO_START is for the worker's context."""


class Tenant(Structure):
    """The memory that sleeps and wakes together: an object's, or a model file's."""

    _fields_ = (
        ("state", c_int64),
        ("users", c_int64),  # The threads that keep it awake.
        ("blocked", c_int64),  # Those of them that wait for memory, and so would not notice.
        ("used_at", c_int64),
        ("touched_at", c_int64),  # When PyTorch last began to use the GPU for it.
        ("touched_outside_at", c_int64),  # The same, on a thread that is none of its users.
        ("woke_at", c_int64),
        ("failed_at", c_int64),  # When it last could not sleep.
        ("order", c_int64),
        ("quiet_at", c_int64),  # The daemon has seen that all work begun before then has stopped.
        ("request", c_int64),
        ("purpose", c_int64),
        ("wanted_gpu", c_int64),
        ("wanted_bytes", c_int64),
        ("asked_at", c_int64),
        ("failures", c_int64),  # How often the GPU has lacked what this request was granted.
        ("sleeps", c_int64),
        ("wakes", c_int64),
        ("wake_ns", c_int64),  # How long the latest took.
        ("host_bytes", c_int64),
        ("bytes", c_int64 * GPUS),  # On each GPU while it is awake.
        ("refusal", c_char * REFUSAL_BYTES),  # Why its latest request was refused, if it was.
    )


class Ledger(Structure):
    """The first tenant is the worker's object. In a worker of model files it never sleeps."""

    _fields_ = (
        ("count", c_int64),
        ("own_thread", c_int64),  # The id of the thread that obeys orders.
        ("uuids", c_ubyte * 16 * GPUS),
        ("tenants", Tenant * TENANTS),
    )


def socket_beside(worker_socket: str) -> str:
    """Where the daemon takes ledgers."""
    return f"{worker_socket.rpartition('-')[0]}-gpu"
