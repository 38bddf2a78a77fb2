"""The daemon's periodic work."""

import logging
from collections.abc import Callable

from nnburst_shared.contract.errors import ResourceExhaustedError, from_exception

_log = logging.getLogger(__name__)


class Chores:
    """A chore that fails is tried again in the next round, and holds no other up."""

    def __init__(self, *chores: Callable[[], object]) -> None:
        self._chores = chores
        self._failing: set[Callable[[], object]] = set()

    def do(self) -> None:
        for chore in self._chores:
            try:
                chore()
            except Exception as exception:
                if chore not in self._failing:
                    error = from_exception(exception)
                    is_bug = not isinstance(error, ResourceExhaustedError)
                    _log.warning("housekeeping is put off: %s", error, exc_info=is_bug)
                self._failing.add(chore)
            else:
                self._failing.discard(chore)
