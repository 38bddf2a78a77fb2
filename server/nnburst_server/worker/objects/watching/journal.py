"""Tells the daemon what the object has read, and its clients too, who may outlive the daemon."""

import os
import threading
from collections.abc import Callable

from nnburst_shared.objects.reads import Record, journal_line
from nnburst_shared.objects.status_page import StatusPage


class Journal:
    def __init__(self, tell_daemon: Callable[[Record], None]) -> None:
        self._tell_daemon = tell_daemon
        self._lines: list[bytes] = []
        self._page: StatusPage | None = None
        self._lock = threading.RLock()
        self._worker = os.getpid()

    def add(self, record: Record) -> None:
        if os.getpid() != self._worker:  # A child of the object.
            return
        with self._lock:
            self._tell_daemon(record)
            (self._page.add_to_journal if self._page else self._lines.append)(journal_line(record))

    def create_page(self) -> StatusPage:
        with self._lock:
            self._page, self._lines = StatusPage.create(b"".join(self._lines)), []
            return self._page
