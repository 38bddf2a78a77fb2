"""Whoever waits for a request's answer."""

import threading
from collections.abc import Callable
from typing import Protocol


class Requester(Protocol):
    """A gRPC call's context is one."""

    def is_active(self) -> bool: ...

    def add_callback(self, callback: Callable[[], None], /) -> bool:
        """It is called when the request ends or is given up. False if that has happened."""


class PendingRequest:
    """For a request that has no gRPC call to itself."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._callbacks: list[Callable[[], None]] | None = []

    def is_active(self) -> bool:
        return self._callbacks is not None

    def add_callback(self, callback: Callable[[], None]) -> bool:
        with self._lock:
            if self._callbacks is not None:
                self._callbacks.append(callback)
            return self.is_active()

    def end(self) -> None:
        with self._lock:
            callbacks, self._callbacks = self._callbacks, None
        for callback in callbacks or ():
            callback()
