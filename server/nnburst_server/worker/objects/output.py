"""Has an object's `logging` records and progress bars reach its log."""

import logging
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import takewhile
from typing import Any

from nnburst_shared.system.paths import is_installed

from ...control import LOG_FORMAT

_GO_BETWEENS = {*sys.stdlib_module_names, "cloudpickle", "nnburst_shared"}


class _Logger(logging.Logger):
    """It lets INFO through for the object's own code, until that code sets up logging itself.

    A level would not do. It would outlast `basicConfig`, and some libraries act on it.
    """

    is_own = True

    def __init__(self, name: str, level: int | str = logging.NOTSET) -> None:
        super().__init__(name, level)
        self.is_own = _is_own(name.partition(".")[0])

    def isEnabledFor(self, level: int) -> bool:
        if super().isEnabledFor(level):
            return True
        if not self.is_own or level < logging.INFO or level <= self.manager.disable:
            return False
        logger: logging.Logger = self
        while logger.parent and not (logger.level or logger.handlers):
            logger = logger.parent
        return logger is logging.root and logger.level == logging.WARNING and not logger.handlers


class _RootLogger(_Logger, logging.RootLogger):
    pass


def hand_logging_over() -> None:
    """Leaves the root logger without a handler, so that the object's `basicConfig` works."""
    ours = logging.getLogger("nnburst_server")
    ours.handlers, ours.propagate, logging.root.handlers = logging.root.handlers, False, []
    logging.lastResort = handler = logging.StreamHandler()
    handler.setFormatter(
        logging.Formatter(LOG_FORMAT.replace("%(message)", "%(name)s: %(message)"))
    )
    logging.setLoggerClass(_Logger)
    logging.root.__class__ = _RootLogger
    configure = logging.basicConfig

    def configure_if_asked(**keywords: Any) -> None:
        # `logging.info` and the like call it too, which would turn INFO off.
        if sys._getframe(1).f_globals is not vars(logging):
            configure(**keywords)

    logging.basicConfig = configure_if_asked


@contextmanager
def showing_bars() -> Iterator[None]:
    """tqdm can be told to draw only on a terminal, as huggingface_hub tells it.

    Nothing else is told that stderr is one, since it would go on to log in colours.
    """
    stderr: Any = sys.stderr
    stderr.isatty = lambda: _package(sys._getframe(1).f_globals) == "tqdm"
    try:
        yield
    finally:
        del stderr.isatty


def _is_own(package: str) -> bool:
    """An installed package is the object's own only if the worker has called into it directly."""
    if not is_installed(getattr(sys.modules.get(package), "__file__", None) or ""):
        return True
    stack = (_package(frame.f_globals) for frame, _ in traceback.walk_stack(sys._getframe(2)))
    callers = takewhile(lambda name: name != "nnburst_server", stack)
    return [name for name in callers if name not in _GO_BETWEENS][-1:] == [package]


def _package(module: dict[str, Any]) -> str:
    return str(module.get("__package__") or module.get("__name__")).partition(".")[0]
