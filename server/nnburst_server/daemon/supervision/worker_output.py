"""Reads what one worker prints, and logs it line by line."""

import os
import re
import select
import threading
import time
from collections.abc import Set
from contextlib import suppress
from datetime import datetime

from .logs import Logs

_CHUNK_BYTES = 64 << 10
"""All that a pipe holds."""
_LONGEST_LINE = 8 << 10
_UNFINISHED_MILLISECONDS = 1000
_GATHERING_SECONDS = 0.005
_RECORD = re.compile(rb"[\d-]{10} [\d:,]{12} [A-Z]+ \[\d+\] ")
_ESCAPES = re.compile(rb"\x1b\[[0-?]*[ -/]*[@-~]")


class WorkerOutput:
    def __init__(self, logs: Logs) -> None:
        self.names: dict[int, Set[str]] = {}
        """Of each model in the worker. Their logs get its lines."""
        self._logs = logs
        self._lock = threading.Lock()
        self._pipe = -1
        self._pid = 0
        self._unfinished = self._tail = b""

    @property
    def latest_line(self) -> str:
        """The last one that is not blank, as a terminal would show it."""
        lines = _ESCAPES.sub(b"", self._tail).splitlines()
        return next(filter(bytes.strip, reversed(lines)), b"").decode(errors="replace")

    def start(self, pipe: int, pid: int) -> None:
        """It closes the pipe once the worker and all its children have."""
        os.set_blocking(pipe, False)
        self._pipe, self._pid = pipe, pid
        try:
            threading.Thread(target=self._follow, name="worker-output", daemon=True).start()
        except RuntimeError:
            self._close()
            raise

    def flush(self) -> None:
        """Logs all that has been printed by now."""
        self._read(ends_line=True)
        if self._logs.echo:
            self._logs.echo.flush()

    def _follow(self) -> None:
        poller = select.poll()
        poller.register(self._pipe, select.POLLIN)
        while True:
            is_quiet = not poller.poll(_UNFINISHED_MILLISECONDS if self._unfinished else None)
            if (chunk := self._read(ends_line=is_quiet)) == b"":
                return self._close()
            if chunk and len(chunk) < _CHUNK_BYTES // 4:
                time.sleep(_GATHERING_SECONDS)  # Or each `print` would cost the daemon two rounds.

    def _close(self) -> None:
        with self._lock:
            os.close(self._pipe)
            self._pipe = -1

    def _read(self, ends_line: bool) -> bytes | None:
        """Returns None if there is nothing to read now, and b"" at the end."""
        with self._lock:
            chunk = None
            with suppress(BlockingIOError):
                chunk = os.read(self._pipe, _CHUNK_BYTES) if self._pipe >= 0 else b""
            *lines, rest = (self._unfinished + (chunk or b"")).split(b"\n")
            rest = rest[rest.rstrip(b"\r").rfind(b"\r") + 1 :]
            if rest and (ends_line or chunk == b"" or len(rest) > _LONGEST_LINE):
                lines, rest = [*lines, rest], b""
            self._unfinished = rest
            self._tail = (self._tail + (chunk or b""))[-_LONGEST_LINE:]
            if lines:
                self._log(lines)
            if chunk and self._logs.echo:
                self._logs.echo.write(chunk)
            return chunk

    def _log(self, lines: list[bytes]) -> None:
        now = datetime.now().isoformat(" ", "milliseconds").replace(".", ",")
        head = f"{now} OUTPUT [{self._pid}] ".encode()
        # Of a line that a progress bar has rewritten, only the last form is kept.
        shown = (line.rstrip(b"\r").rpartition(b"\r")[2] for line in lines)
        text = b"".join(b"%b%b\n" % (b"" if _RECORD.match(line) else head, line) for line in shown)
        self._logs.write(text, set().union(*self.names.copy().values()))
