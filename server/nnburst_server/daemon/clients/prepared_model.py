"""A client's hold on a loaded model."""

import itertools
from typing import NamedTuple

from nnburst_shared.contract.errors import InvalidArgumentError
from nnburst_shared.contract.types import ExecutionPreference, Priority

from ... import control
from ..catalogue.loaded_model import Replica
from ..catalogue.models import Catalogue

_numbers = itertools.count(1)


class SchedulingHints(NamedTuple):
    """What may differ between prepared models that share one loaded model."""

    preference: ExecutionPreference = ExecutionPreference.FAST_SINGLE_ANSWER
    priority: Priority = Priority.MEDIUM


class PreparedModelHandle:
    """Owns one hold on a loaded model. The hold and the state last until its bursts close too."""

    def __init__(self, models: Catalogue, replica: Replica, scheduling: SchedulingHints) -> None:
        self.replica = replica
        self.scheduling = scheduling
        self.number = next(_numbers)
        self._models = models
        self._users = 1

    def retain(self) -> None:
        with self._models.changed:
            if not self._users:
                raise InvalidArgumentError("the prepared model has been released")
            self._users += 1

    def reset(self, deadline: int | None) -> None:
        self.replica.worker.call(control.ResetState(self.number), deadline)

    def close(self) -> None:
        with self._models.changed:
            self._users -= 1
            if not self._users:
                self.replica.worker.post(control.ForgetState(self.number))
                self._models.release(self.replica.model)
