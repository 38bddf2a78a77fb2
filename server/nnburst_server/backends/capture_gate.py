"""Keeps the engines of a GPU's worker out of the way of a CUDA graph's capture.

While any stream captures, a wait for the whole device fails, and spoils the capture. An engine
may do that in any of its calls, as ONNX Runtime does. A capture also changes PyTorch's
generator and workspaces. So whatever runs an engine's code passes the gate, and a capture closes
it. Launching a graph, copying, and waiting for one stream need no gate.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic

# Others wait while the gate is closing, so a long run must not keep it so.
_PATIENCE_SECONDS = 0.1
_PAUSE_SECONDS = 1.0


class CaptureGate:
    """Any number of threads may be inside `with gate`."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._inside = 0
        self._is_closed = False
        self._stays_open_until = 0.0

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
        """Yields True once nobody is inside, or False if that cannot be had soon."""
        is_alone = self._close()
        try:
            yield is_alone
        finally:
            if is_alone:
                self._open()

    def _close(self) -> bool:
        with self._changed:
            if self._is_closed or (self._inside and monotonic() < self._stays_open_until):
                return False
            self._is_closed = True
            if self._changed.wait_for(lambda: not self._inside, _PATIENCE_SECONDS):
                return True
            self._stays_open_until = monotonic() + _PAUSE_SECONDS
            self._open()
            return False

    def _open(self) -> None:
        with self._changed:
            self._is_closed = False
            self._changed.notify_all()


gate = CaptureGate()
