"""Passes what is printed and logged on to the daemon's stderr."""

import os
import sys
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress

_MOST_CHUNKS = 16
_PATIENCE_SECONDS = 2.0
_GAP = b"\nnnburst: nobody read stderr, so output was left out here; `nnburst logs` has it\n"


class Echo:
    """A slow reader slows the writers down and gets everything. One that has stopped does not."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._chunks: deque[bytes] = deque()
        self._written = 0
        self._is_stalled = False
        threading.Thread(target=self._pass_on, name="echo", daemon=True).start()

    def write(self, chunk: bytes) -> None:
        with self._changed:
            if self._await(lambda: len(self._chunks) < _MOST_CHUNKS):
                self._chunks.append(chunk)
                self._changed.notify_all()
            elif self._chunks[-1] is not _GAP:
                self._chunks.append(_GAP)

    def flush(self) -> None:
        with self._changed:
            goal = self._written + len(self._chunks)
            self._await(lambda: self._written >= goal)

    def _await(self, is_reached: Callable[[], bool]) -> bool:
        while not (is_reached() or self._is_stalled):
            self._is_stalled = not self._changed.wait(_PATIENCE_SECONDS)
        return is_reached()

    def _pass_on(self) -> None:
        while True:
            with self._changed:
                chunk = self._changed.wait_for(lambda: self._chunks)[0]
            with suppress(OSError):  # Its reader has gone.
                while chunk:
                    chunk = chunk[os.write(sys.stderr.fileno(), chunk) :]
            with self._changed:
                self._chunks.popleft()
                self._written, self._is_stalled = self._written + 1, False
                self._changed.notify_all()
