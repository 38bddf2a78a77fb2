"""Work that goes on when its caller stops waiting for it."""

import copy
import os
import threading
import time
from collections.abc import Callable

from ..contract.errors import Error, ResourceExhaustedError, os_errors
from .clock import seconds_left
from .finalizers import Finalizer
from .waiting import wait_for_descriptor


class BackgroundJob:
    """Runs `work` in a thread. `descriptor` becomes readable when it is done."""

    def __init__(self, work: Callable[[], object]) -> None:
        self.is_done = False
        self.ended_at = 0.0
        self._error: Exception | None = None
        with os_errors("cannot start a background thread", ResourceExhaustedError):
            self.descriptor = os.eventfd(0)
        Finalizer(self, os.close, self.descriptor, in_children=True)
        try:
            threading.Thread(target=self._run, args=[work], name="nnburst", daemon=True).start()
        except RuntimeError:  # Early releases of Python 3.12 start no thread in an exit handler.
            self._run(work)

    def wait(self, deadline: int | None) -> bool:
        """Returns whether it is done."""
        if not self.is_done:
            wait_for_descriptor(self.descriptor, seconds_left(deadline))
        return self.is_done

    @property
    def has_failed(self) -> bool:
        return self._error is not None

    def raise_error(self) -> None:
        """Raises what the work raised, if anything."""
        if self._error:
            raise copy.copy(self._error) if isinstance(self._error, Error) else self._error

    def _run(self, work: Callable[[], object]) -> None:
        try:
            work()
        except Error as error:
            self._error = copy.copy(error)  # A copy has no traceback to keep the caller's objects.
        except Exception as error:
            self._error = error
        self.ended_at, self.is_done = time.monotonic(), True
        os.eventfd_write(self.descriptor, 1)
