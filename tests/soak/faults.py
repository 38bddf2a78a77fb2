"""Kills and stops processes."""

import time
from collections import Counter
from contextlib import suppress
from typing import NamedTuple

import psutil

from .stage import Stage

_ACTIONS = {"kill": 1, "stop": 0.7, "freeze": 0.15}


class Fault(NamedTuple):
    stage: Stage
    action: str
    """A "stop" is brief. After a "freeze", the driver has to replace the worker."""
    victim: str

    @property
    def spares_daemon(self):
        return (self.action, self.victim) != ("kill", "daemon")

    @property
    def spares_workers(self):
        return self.action == "stop" or self.victim == "client"


class Faults:
    def __init__(self, stages, chance):
        self.done = Counter()
        self._chance = chance
        self._weights = {
            Fault(stage, action, victim): weight * share
            for stage in stages
            for victim, weight in stage.weights.items()
            for action, share in _ACTIONS.items()
            if action != "freeze" or (stage.can_freeze and victim not in ("client", "daemon"))
        }

    def strike(self, is_allowed):
        """Picks a fault that is behind its share, so that even a short run has many kinds."""

        def turn(fault):
            return (self.done[fault] + self._chance.random()) / self._weights[fault]

        fault = min(filter(is_allowed, self._weights), key=turn)
        with suppress(psutil.NoSuchProcess):  # A worker may go with its version, or be unloaded.
            self.done[fault] += self._inflict(*fault)

    def describe(self):
        for stage, victim in dict.fromkeys((f.stage, f.victim) for f in self._weights):
            counts = {action: self.done[stage, action, victim] for action in _ACTIONS}
            if listed := ", ".join(f"{n} {action}" for action, n in counts.items() if n):
                yield f"{stage.name} {victim}: {listed}"

    def _inflict(self, stage, action, victim):
        if victim == "client":
            # The first client is never killed, so that one process's memory shows the whole run.
            number = self._chance.choice(list(stage.clients)[1:])
            process = psutil.Process(stage.clients[number].pid)
        elif victim == "daemon":
            process = psutil.Process(stage.driver.process.pid)
        elif not (process := stage.worker(victim)):
            return False
        if action != "kill":
            process.suspend()
            if action == "stop":
                time.sleep(self._chance.uniform(0.01, 0.3))
                process.resume()
        elif victim == "client":
            stage.replace_client(number)
        elif victim == "daemon":
            stage.driver.kill()
            stage.driver.start()
        else:
            process.kill()
        return True
