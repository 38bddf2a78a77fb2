"""Keeps the threads of a session's pool from working, while other callers need the cores.

A session's threads are fixed when it is made, and a second session would hold the weights twice.
But the engine calls the callback of an asynchronous run on one of these threads. So each thread
gets a run that fails at once, with a callback that blocks. Real runs then do all their own work.

Eight clients of MiniLM on two cores make 190 calls/s with this, and 140 without.
"""

import ctypes
import threading
from ctypes import c_size_t, c_void_p

from . import c_api

_CALLBACK = ctypes.CFUNCTYPE(None, ctypes.py_object, c_void_p, c_size_t, c_void_p)
_RESUME_SECONDS = 5.0


class IdlePool:
    def __init__(self, session: int, threads: int) -> None:
        self._session = session
        self._threads = threads
        self._changed = threading.Condition()
        self._is_paused = False
        self._unfinished = 0
        self._pausing_thread = 0

    def pause(self) -> None:
        """It can be called again at any time, and then catches the threads that it has missed."""
        with self._changed:
            self._is_paused, self._pausing_thread = True, threading.get_ident()
            missing = self._threads - self._unfinished
            self._unfinished += missing
        for left in range(missing, 0, -1):
            try:
                c_api.call("RunAsync", self._session, None, *[None] * 6, _callback, id(self))
            except c_api.EngineError:
                self._finish(left)
                raise

    def resume(self) -> None:
        with self._changed:
            self._is_paused = False
            self._changed.notify_all()

    def resume_and_wait(self) -> bool:
        """Returns whether all the blocking runs have ended."""
        self.resume()
        with self._changed:
            return self._changed.wait_for(lambda: not self._unfinished, _RESUME_SECONDS)

    def block(self) -> None:
        with self._changed:
            # A pool whose queue is full has its caller do the work.
            if threading.get_ident() != self._pausing_thread:
                self._changed.wait_for(lambda: not self._is_paused)
        self._finish(1)

    def _finish(self, count: int) -> None:
        with self._changed:
            self._unfinished -= count
            self._changed.notify_all()


def _block(pool: IdlePool, outputs: int, count: int, status: int) -> None:
    c_api.release("Status", status)
    pool.block()


_callback = _CALLBACK(_block)
