"""A client's hold on a loaded model."""

from concurrent.futures import Future
from typing import Any, NamedTuple

from nnburst_shared.contract.errors import DeadObjectError, InvalidArgumentError
from nnburst_shared.contract.types import ExecutionPreference, Priority

from ... import control
from ..catalogue.loaded_model import Hold, Replica
from ..catalogue.models import Catalogue


class SchedulingHints(NamedTuple):
    """What may differ between prepared models that share one loaded model."""

    preference: ExecutionPreference = ExecutionPreference.FAST_SINGLE_ANSWER
    priority: Priority = Priority.MEDIUM


class PreparedModelHandle:
    """Owns one hold on a loaded model. The hold and the state last until its bursts close too."""

    def __init__(
        self, models: Catalogue, hold: Hold, replica: Replica, scheduling: SchedulingHints
    ) -> None:
        self.number = hold.number
        self.worker = replica.worker
        self.version = hold.version
        """Of the name that it follows, as it was prepared."""
        self._hold = hold
        # Open streams go on with a replaced object, and may need more bursts.
        self._lasting = replica if replica.model.object_source else None
        self._scheduling = scheduling
        self._models = models
        self._users = 1

    @property
    def replica(self) -> Replica:
        """If it follows a name, an update changes the replica, but not its worker."""
        if not (replica := self._hold.replica or self._lasting):
            raise DeadObjectError(f"{self._hold.name!r} has changed; prepare it again")
        return replica

    def open_burst(self, ticket: bytes, takes_hints: bool) -> Future[Any]:
        hold = self._hold
        assert hold.client
        # Under the lock, so that the worker hears of the burst before it hears of a new version.
        with self._models.changed:
            identity = ticket, self.replica.number, self.number, hold.client.number
            command = control.OpenBurst(
                *identity, takes_hints, *self._scheduling, hold.client.pid, hold.version
            )
            return self.worker.submit(command)

    def retain(self) -> None:
        with self._models.changed:
            if not self._users:
                raise InvalidArgumentError("the prepared model has been released")
            self._users += 1

    def reset(self, deadline: int | None) -> None:
        self.worker.call(control.ResetState(self.number), deadline)

    def close(self) -> None:
        with self._models.changed:
            self._users -= 1
            if not self._users:
                self.worker.post(control.ForgetState(self.number))
                self._models.leave(self._hold)
