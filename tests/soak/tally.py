"""One client's counts for each kind of call. They are in a file, so they outlive the client."""

import mmap
import sys
import threading
import traceback
from pathlib import Path

CHECKED, WRONG, TIMEOUTS, FAILURES, ROUNDS, EVENTS, SLOWEST_MS = COLUMNS = range(7)
"""FAILURES are dead peers and lost state. ROUNDS counts only those without a failure.

EVENTS shows that a kind went the way that it is there to test. `Workload.event` names them.
"""


class Tally:
    def __init__(self, path, kind):
        with open(path := Path(f"{path}.{kind}"), "a+b") as file:
            file.truncate(8 * len(COLUMNS))
            self.counts = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")
        self._name, self._lock = path.name, threading.Lock()

    @staticmethod
    def read(path, kind):
        """It keeps no descriptor, since a long run has hundreds of clients."""
        file = Path(f"{path}.{kind}")
        content = file.read_bytes() if file.exists() else b""
        return memoryview(content.ljust(8 * len(COLUMNS), b"\0")).cast("q").tolist()

    def add(self, column, count=1):
        with self._lock:
            self.counts[column] += count

    def check(self, found, expected):
        self.add(CHECKED)
        if found != expected:
            self.add(WRONG)
            place = traceback.extract_stack(limit=2)[0]
            problem = f"{found!r:.300} instead of {expected!r:.300}"
            print(f"{self._name}, line {place.lineno}: {problem}", file=sys.stderr, flush=True)
