"""Keeps a model's runs in Python apart from the moments at which its weights change."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class WeightChanges:
    """Any number of threads may be inside `with changes`. A change goes ahead of new ones."""

    def __init__(self) -> None:
        self.version = 0
        """Of the name, from the first update in place on."""
        self._changed = threading.Condition()
        self._inside = 0
        self._is_closed = False

    def __enter__(self) -> int:
        with self._changed:
            while self._is_closed:
                self._changed.wait()
            self._inside += 1
            return self.version

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._inside -= 1
            if self._is_closed:
                self._changed.notify_all()

    @contextmanager
    def changing_to(self, version: int) -> Iterator[None]:
        """For one thread at a time."""
        with self._changed:
            self._is_closed = True
            self._changed.wait_for(lambda: not self._inside)
        try:
            yield
            self.version = version
        finally:
            with self._changed:
                self._is_closed = False
                self._changed.notify_all()
