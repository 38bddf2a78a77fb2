"""What happens to a call whose worker dies, or whose results do not fit.

- Results that do not fit wait in the worker. The call makes room and collects them.
- If the worker dies, the call runs again on its replacement.
- If the worker died while the call was running, the call may be the cause. From then on it runs
  while the worker runs nothing else. It fails only if the worker dies during such a run.
"""

from collections.abc import Callable
from typing import TypeVar

from ..channel.mailbox import COLLECT, RUN, RUN_ALONE
from ..contract.errors import (
    ClosedError,
    DeadObjectError,
    Error,
    MissedDeadlineError,
    NameChangedError,
    OutputInsufficientSizeError,
    StateLostError,
)
from ..contract.types import OutputShape

__all__ = ["COLLECT", "RUN", "RUN_ALONE", "Interruption", "retry"]

Interruption = DeadObjectError | OutputInsufficientSizeError
_Result = TypeVar("_Result")
# Other callers' crashes must not use these up. The limit is for a worker that never gets to a call.
_MOST_ATTEMPTS = 100
_MOST_FAILED_RECONNECTIONS = 8


def retry(
    error: Interruption,
    *,
    attempt: Callable[[int], _Result],
    make_room: Callable[[tuple[OutputShape, ...]], None],
    reconnect: Callable[[], None],
) -> _Result:
    """Finishes a call whose first attempt raised `error`. `attempt` takes an ExecutionMode."""
    mode, is_suspect = RUN, False
    for _ in range(_MOST_ATTEMPTS):
        if isinstance(error, OutputInsufficientSizeError):
            make_room(error.output_shapes)
            mode = COLLECT
        elif error.was_running and mode == RUN_ALONE:
            raise DeadObjectError(f"this call crashed or hung twice: {error}", was_running=True)
        else:
            _recover(error, reconnect)
            is_suspect |= error.was_running
            mode = RUN_ALONE if is_suspect else RUN
        try:
            return attempt(mode)
        except (DeadObjectError, OutputInsufficientSizeError) as again:
            error = again.with_traceback(None)  # A traceback would keep this frame in a cycle.
    raise error


def _recover(cause: DeadObjectError, reconnect: Callable[[], None]) -> None:
    for attempts_left in reversed(range(_MOST_FAILED_RECONNECTIONS)):
        try:
            return reconnect()
        except DeadObjectError as failure:
            if not attempts_left:
                raise DeadObjectError(str(failure)) from None
        except (ClosedError, MissedDeadlineError, NameChangedError, StateLostError):
            raise
        except Error as failure:
            raise DeadObjectError(f"{cause}; recovery failed: {failure}") from None
    return None
