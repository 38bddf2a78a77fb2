"""Keeps the engines of a GPU's worker out of the way of a CUDA graph's capture.

While any stream captures, a wait for the whole device fails, and spoils the capture. An engine
may do that in any of its calls, as ONNX Runtime does. A capture also changes PyTorch's
generator and workspaces. So whatever runs an engine's code passes the gate, and a capture closes
it. Launching a graph, copying, and waiting for one stream need no gate.
"""

from time import monotonic

from ..system.gate import Gate

# Others wait while the gate is closing, so a long run must not keep it so.
_PATIENCE_SECONDS = 0.1
_PAUSE_SECONDS = 1.0


class CaptureGate(Gate):
    """Closing it gives way to a long run, and to another capture."""

    def __init__(self) -> None:
        super().__init__(_PATIENCE_SECONDS)
        self._stays_open_until = 0.0

    def _close(self) -> bool:
        if self._is_closed or (self._inside and monotonic() < self._stays_open_until):
            return False
        if not (is_alone := super()._close()):
            self._stays_open_until = monotonic() + _PAUSE_SECONDS
        return is_alone


gate = CaptureGate()
