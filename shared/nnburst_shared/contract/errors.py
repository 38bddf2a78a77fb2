"""The HAL's status codes, and the exception for each."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

from .types import OutputShape


class ErrorStatus(IntEnum):
    NONE = 0
    DEVICE_UNAVAILABLE = 1
    GENERAL_FAILURE = 2
    OUTPUT_INSUFFICIENT_SIZE = 3
    INVALID_ARGUMENT = 4
    MISSED_DEADLINE_TRANSIENT = 5
    MISSED_DEADLINE_PERSISTENT = 6
    RESOURCE_EXHAUSTED_TRANSIENT = 7
    RESOURCE_EXHAUSTED_PERSISTENT = 8
    DEAD_OBJECT = 10000


class Error(Exception):
    """The base of every nnburst error. `status` is the HAL's code for it."""

    status = ErrorStatus.GENERAL_FAILURE

    def __init__(self, message: str, *, status: ErrorStatus | None = None) -> None:
        super().__init__(message)
        if status is not None:
            self.status = status


class DeviceUnavailableError(Error):
    """No driver answers, or it cannot be used from here."""

    status = ErrorStatus.DEVICE_UNAVAILABLE


class GeneralFailureError(Error):
    """The engine failed, or the driver could not do what was asked."""


class ClosedError(GeneralFailureError):
    """This process has closed the object."""


class BusyError(GeneralFailureError):
    """The object is already running a call."""


class OutputInsufficientSizeError(Error):
    """An output's region was too small. `output_shapes` says what each output needs."""

    status = ErrorStatus.OUTPUT_INSUFFICIENT_SIZE

    def __init__(self, message: str, *, output_shapes: tuple[OutputShape, ...] = ()) -> None:
        super().__init__(message)
        self.output_shapes = output_shapes


class InvalidArgumentError(Error, ValueError):
    """A model, input or option is wrong."""

    status = ErrorStatus.INVALID_ARGUMENT


class NameChangedError(InvalidArgumentError):
    """The name that a model follows is gone, or has other inputs or outputs now."""


class MissedDeadlineError(Error, TimeoutError):
    """The call's deadline passed."""

    status = ErrorStatus.MISSED_DEADLINE_TRANSIENT


class ResourceExhaustedError(Error):
    """Memory or descriptors ran out, or a limit was passed."""

    status = ErrorStatus.RESOURCE_EXHAUSTED_TRANSIENT


class DeadObjectError(Error):
    """The worker or the daemon is gone. `was_running`: it died while it ran this very call."""

    status = ErrorStatus.DEAD_OBJECT

    def __init__(self, message: str, *, was_running: bool = False) -> None:
        super().__init__(message)
        self.was_running = was_running


class StateLostError(Error):
    """The worker died with a model's state. The next call starts from the first state."""

    status = ErrorStatus.DEAD_OBJECT


_CLASS_OF_STATUS: dict[ErrorStatus, type[Error]] = {
    ErrorStatus.DEVICE_UNAVAILABLE: DeviceUnavailableError,
    ErrorStatus.GENERAL_FAILURE: GeneralFailureError,
    ErrorStatus.INVALID_ARGUMENT: InvalidArgumentError,
    ErrorStatus.MISSED_DEADLINE_TRANSIENT: MissedDeadlineError,
    ErrorStatus.MISSED_DEADLINE_PERSISTENT: MissedDeadlineError,
    ErrorStatus.RESOURCE_EXHAUSTED_TRANSIENT: ResourceExhaustedError,
    ErrorStatus.RESOURCE_EXHAUSTED_PERSISTENT: ResourceExhaustedError,
}
_EXHAUSTION = {errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOSPC}


def from_status(code: int, message: str) -> Error:
    if code not in _CLASS_OF_STATUS:
        return GeneralFailureError(f"{message} (status {code})")
    status = ErrorStatus(code)
    return _CLASS_OF_STATUS[status](message, status=status)


def from_exception(exception: Exception) -> Error:
    """Gives a foreign exception a status, so that it can cross a process boundary."""
    if isinstance(exception, Error):
        return exception
    message = f"{type(exception).__name__}: {exception}"
    if isinstance(exception, MemoryError) or getattr(exception, "errno", None) in _EXHAUSTION:
        return ResourceExhaustedError(message)
    if message == "RuntimeError: can't start new thread":  # Python has no class for it.
        return ResourceExhaustedError(
            "the driver cannot start a thread; close unused clients, or raise its `ulimit -u` "
            "or its cgroup's pids.max"
        )
    return GeneralFailureError(message)


def past_limit(what: str, amount: int, limit: int, advice: str = "") -> ResourceExhaustedError:
    return ResourceExhaustedError(
        f"{what}: {amount} is past the limit of {limit}{advice and '; '}{advice}",
        status=ErrorStatus.RESOURCE_EXHAUSTED_PERSISTENT,
    )


@contextmanager
def os_errors(action: str, kind: type[Error]) -> Iterator[None]:
    """Turns an OSError into `kind`, or into ResourceExhaustedError where something ran out."""
    try:
        yield
    except Error:  # MissedDeadlineError is an OSError too.
        raise
    except OSError as error:
        message = f"{action}: {error.strerror or error}"
        if error.errno == errno.EMFILE:
            message += "; close unused models and arrays, or raise `ulimit -n`"
        raise (ResourceExhaustedError if error.errno in _EXHAUSTION else kind)(message) from error
