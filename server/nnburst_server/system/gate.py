"""Lets many threads work side by side, until one needs a moment in which none does."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Gate:
    """Any number of threads may be inside `with gate`. Closing it goes ahead of new ones."""

    def __init__(self, patience_seconds: float | None = None) -> None:
        self._patience_seconds = patience_seconds
        self._changed = threading.Condition()
        self._inside = 0
        self._is_closed = False

    def __enter__(self) -> None:
        with self._changed:
            while self._is_closed:
                self._changed.wait()
            self._inside += 1

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._inside -= 1
            if self._is_closed:
                self._changed.notify_all()

    @contextmanager
    def closed(self) -> Iterator[bool]:
        """Yields True once nobody is inside, or False if it has given up."""
        with self._changed:
            is_alone = self._close()
        try:
            yield is_alone
        finally:
            if is_alone:
                self._open()

    def _close(self) -> bool:
        """This one gives up only for a timeout, so only one thread at a time may close it."""
        self._is_closed = True
        is_alone = self._changed.wait_for(lambda: not self._inside, self._patience_seconds)
        if not is_alone:
            self._open()
        return is_alone

    def _open(self) -> None:
        with self._changed:
            self._is_closed = False
            self._changed.notify_all()
