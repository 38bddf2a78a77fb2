"""Loads each update into the memory that the version before last has freed.

Fresh pages would take as long as all the rest of a load. Each thread has a heap of its own, so one
thread does it all. When updates pause, it gives the memory back and ends.
"""

import queue
import threading
from collections.abc import Callable

from . import heap

_PAUSE_SECONDS = 1.0


class UpdateLoader:
    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self.is_active = False

    def start(self, job: Callable[[], None]) -> None:
        with self._lock:
            if not self.is_active:
                threading.Thread(target=self._run, name="updates", daemon=True).start()
                self.is_active = True
            self._jobs.put(job)

    def _run(self) -> None:
        while True:
            try:
                self._jobs.get(timeout=_PAUSE_SECONDS)()
            except queue.Empty:
                with self._lock:
                    if self._jobs.empty():
                        self.is_active = False
                        break
        heap.trim_own()
