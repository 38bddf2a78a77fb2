"""Progress on stderr: a line that is rewritten on a terminal, and a rare one in a log."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic

from nnburst_shared.system.closing import Closing
from nnburst_shared.system.terminal import (
    ERASE_LINE,
    QUIET_SECONDS,
    is_terminal,
    live_line,
    printable,
)

_TERMINAL_SECONDS, _LOG_SECONDS = 0.1, 10.0


class Progress(Closing):
    """Work that ends within a second shows nothing."""

    def __init__(self) -> None:
        self._is_terminal = sys.stderr.isatty()
        self._due = monotonic() + QUIET_SECONDS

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
        print(ERASE_LINE * self._is_terminal + text, end=end, file=sys.stderr, flush=True)


@contextmanager
def while_preparing(model: str) -> Iterator[None]:
    began, done = monotonic(), threading.Event()

    def describe() -> str:
        return f"preparing {printable(model)}: {monotonic() - began:.0f} s"

    if is_terminal():
        with live_line(describe):
            yield
        return

    def tick() -> None:
        with Progress() as progress:
            while not done.wait(_TERMINAL_SECONDS):
                progress.show(describe())

    ticker = threading.Thread(target=tick)
    ticker.start()
    try:
        yield
    finally:
        done.set()
        ticker.join()
