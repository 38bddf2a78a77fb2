"""Text for a terminal, and one line on stderr that is rewritten while something is awaited."""

import os
import sys
import threading
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

ERASE_LINE = "\r\x1b[K"
QUIET_SECONDS = 1.0
"""Work that ends sooner shows nothing."""
_REDRAW_SECONDS = 0.2
_USUAL_WIDTH = 80


def printable(value: object) -> str:
    """Escapes what a terminal would obey."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(value))


def is_terminal() -> bool:
    with suppress(AttributeError, ValueError):  # A program may have removed or closed it.
        return sys.stderr.isatty()
    return False


class _Screen:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.waits: list[object] = []
        """The newest has the line."""
        self.is_drawn = False


_screen = _Screen()
os.register_at_fork(after_in_child=lambda: _Screen.__init__(_screen))


@contextmanager
def live_line(describe: Callable[[], str]) -> Iterator[None]:
    """Shows what `describe` says, from another thread. It must not raise, nor wait for long."""
    done = threading.Event()

    def redraw() -> None:
        pause = QUIET_SECONDS
        while not done.wait(pause):
            pause, text = _REDRAW_SECONDS, describe()
            with _screen.lock:
                if _screen.waits[-1:] == [done]:
                    _draw(text)

    drawer = threading.Thread(target=redraw, name="nnburst", daemon=True)
    try:
        _screen.waits.append(done)
        with suppress(RuntimeError):  # No thread can start.
            drawer.start()
        yield
    finally:
        done.set()
        with _screen.lock:
            _screen.waits = [wait for wait in _screen.waits if wait is not done]
            if _screen.is_drawn:
                _draw("")
        if drawer.is_alive():
            drawer.join(_REDRAW_SECONDS)


def _draw(text: str) -> None:
    _screen.is_drawn = bool(text)
    width = _USUAL_WIDTH
    with suppress(AttributeError, OSError, ValueError):
        width = os.get_terminal_size(sys.stderr.fileno()).columns or width
    with suppress(AttributeError, OSError, ValueError):  # The terminal has gone.
        sys.stderr.write(ERASE_LINE + _cut(printable(text), width - 1))
        sys.stderr.flush()


def _cut(text: str, columns: int) -> str:
    for at, character in enumerate(text):
        columns -= 2 if unicodedata.east_asian_width(character) in "WF" else 1
        if columns < 0:
            return text[:at]
    return text
