"""Progress on stderr: a line that is rewritten on a terminal, and a rare one in a log."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic

from nnburst_shared.system.closing import Closing

from .table import printable

_TERMINAL_SECONDS, _LOG_SECONDS = 0.1, 10.0
_QUIET_SECONDS = 1.0
_ERASE_LINE = "\r\x1b[K"


class Progress(Closing):
    """Work that ends within a second shows nothing."""

    def __init__(self) -> None:
        self._is_terminal = sys.stderr.isatty()
        self._due = monotonic() + _QUIET_SECONDS

    def show(self, text: str) -> None:
        if monotonic() >= self._due:
            self._due = monotonic() + (_TERMINAL_SECONDS if self._is_terminal else _LOG_SECONDS)
            self._write(text, end="" if self._is_terminal else "\n")

    def say(self, text: str) -> None:
        """A line that stays."""
        self._write(text, end="\n")

    def close(self) -> None:
        self._write("", end="")

    def _write(self, text: str, end: str) -> None:
        print(_ERASE_LINE * self._is_terminal + text, end=end, file=sys.stderr, flush=True)


@contextmanager
def while_preparing(model: str) -> Iterator[None]:
    began, done = monotonic(), threading.Event()

    def tick() -> None:
        with Progress() as progress:
            while not done.wait(_TERMINAL_SECONDS):
                progress.show(f"preparing {printable(model)}: {monotonic() - began:.0f} s")

    ticker = threading.Thread(target=tick)
    ticker.start()
    try:
        yield
    finally:
        done.set()
        ticker.join()
