"""Takes a name's followers off its old version, which stays until their running calls end."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from functools import partial
from typing import Any, NamedTuple

from ... import control
from ..supervision.worker_process import WorkerProcess
from .loaded_model import Hold, Replica
from .models import Catalogue

_REPORT_SECONDS = 0.5


class _Route(NamedTuple):
    worker: WorkerProcess
    model: int
    successor: int
    """In the same worker. 0 if the bursts are closed instead."""
    version: int


class Departure:
    """All but `await_switch` is called under the catalogue's lock, as the name changes."""

    def __init__(self, models: Catalogue) -> None:
        self._models = models
        self._owners: defaultdict[_Route, set[int]] = defaultdict(set)
        self._keepers: list[Hold] = []
        self._switches: list[Future[Any]] = []

    def move(self, hold: Hold, successor: Replica | None, version: int) -> None:
        """Call it before the hold lets go. Its bursts go on if the successor is in their worker."""
        replica, model = hold.replica, hold.model
        if not replica:
            return
        is_current = model and model.replica is replica
        if not is_current or (successor and successor.worker is not replica.worker):
            successor = None
        number = successor.number if successor else 0
        route = _Route(replica.worker, replica.number, number, version)
        if model and route not in self._owners:
            self._keepers.append(
                keeper := Hold(name=hold.name, version=hold.version, is_passing=True)
            )
            self._models.attach(keeper, model.key, model.source)
        self._owners[route].add(hold.number)
        hold.replica = successor

    def dismiss(self, hold: Hold) -> None:
        self.move(hold, None, 0)

    def start(self, holds: Iterable[Hold], on_end: Callable[[], None]) -> None:
        """Tells the workers. When the calls have ended, it calls `on_end` and releases `holds`."""
        self._keepers += holds
        ends = []
        for (worker, model, successor, version), numbers in self._owners.items():
            owners = frozenset(numbers)
            dismissal = control.Dismiss(owners)
            transfer = control.Transfer(owners, successor, version)
            self._switches.append(switch := worker.submit(transfer if successor else dismissal))
            switch.add_done_callback(partial(_dismiss_on_failure, worker, dismissal))
            ends.append(worker.submit(control.AwaitDeparture(owners, model)))
        try:
            if self._keepers:
                threading.Thread(target=self._end, args=(ends, on_end), daemon=True).start()
        except RuntimeError:  # No thread is left, but the name has switched and must not fail.
            self._end([], on_end)

    def await_switch(self) -> None:
        """Returns once no new call can start on the old version. A stuck worker is killed."""
        wait(self._switches)

    def _end(self, ends: list[Future[Any]], on_end: Callable[[], None]) -> None:
        wait(ends)
        workers = {hold.model.worker for hold in self._keepers if hold.model}
        wait([worker.submit(control.Ping()) for worker in workers if worker], _REPORT_SECONDS)
        with self._models.changed:
            on_end()
            for hold in self._keepers:
                self._models.release(hold)


def _dismiss_on_failure(
    worker: WorkerProcess, dismissal: control.Dismiss, switch: Future[Any]
) -> None:
    if switch.exception():
        worker.post(dismissal)
