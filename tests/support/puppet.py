"""Models for the puppet backend: y = x + 1, unless x[0] is one of the commands below.

With `sums`, y is the sum of all inputs so far, and each input is read only as its run ends.
"""

import json
import socket
from pathlib import Path

import numpy as np

from .plugin import nnburst_puppet as backend
from .waiting import PATIENCE


def vector(first, rest=0):
    return np.array([first, rest, rest, rest], np.float32)


CRASH = vector(backend.CRASH)
FAIL = vector(backend.FAIL)
FREEZE = vector(backend.FREEZE)
HOLD = vector(backend.HOLD)
HOLD_UNCANCELLABLY = vector(backend.HOLD_UNCANCELLABLY)


class Puppet:
    def __init__(
        self,
        folder: Path,
        name,
        on_prepare=None,
        run_seconds=0,
        bind_seconds=0,
        has_rows=False,
        sums=False,
        scales=False,
    ):
        self.name = name
        self.path = folder / f"{name}.puppet"
        self._loads = folder / f"{name}.loads"
        self._loads.touch()
        self._gate = socket.create_server(str(folder / f"{name}.gate"), family=socket.AF_UNIX)
        self._gate.settimeout(PATIENCE)
        script = {
            "bind_seconds": bind_seconds,
            "gate": self._gate.getsockname(),
            "has_rows": has_rows,
            "loads": str(self._loads),
            "on_prepare": on_prepare,
            "run_seconds": run_seconds,
            "scales": scales,
            "sums": sums,
        }
        self.path.write_bytes(backend.MARK + json.dumps(script).encode())

    @property
    def loads(self):
        return len(self._loads.read_text().splitlines())

    def held(self):
        """Waits until the backend is holding. Closing the returned socket lets it go on."""
        peer, _ = self._gate.accept()
        peer.settimeout(PATIENCE)
        return peer

    def close(self):
        self._gate.close()


def seen(array):
    return json.loads(array.tobytes().rstrip(b"\0"))
