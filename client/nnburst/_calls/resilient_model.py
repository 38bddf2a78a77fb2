"""A prepared model that is prepared again when its worker or its daemon dies."""

import threading
from contextlib import suppress
from dataclasses import replace
from typing import Protocol

from nnburst_shared.calls.stakes import OWN, Stake
from nnburst_shared.contract.errors import (
    ClosedError,
    DeadObjectError,
    InvalidArgumentError,
    MissedDeadlineError,
    NameChangedError,
    StateLostError,
)
from nnburst_shared.contract.types import Interface
from nnburst_shared.system import forking, waiting
from nnburst_shared.system.weak_bag import WeakBag

from .. import hal
from . import ray_transfer
from .load_spec import LoadSpec

_MOST_KEPT_MODELS = 8
_kept_for_ray: dict[str, "ResilientPreparedModel"] = {}


class Dependant(Protocol):
    def close(self, reason: str) -> None: ...


class ResilientPreparedModel:
    _closed_reason = "the model is closed"
    _loss = ""
    """What a caller is told of the latest loss."""

    def __init__(self, spec: LoadSpec, is_kept_for_ray: bool = False) -> None:
        self.spec = spec
        self.files = ray_transfer.ModelFiles()
        self._is_kept_for_ray = is_kept_for_ray
        self.closed = False
        self.dependants: WeakBag[Dependant] = WeakBag()
        """They are closed with it."""
        self.has_run = False
        """Whether a call has been answered since the model's state was new, or was reset."""
        self._stake = Stake()
        self._lost_states: list[None] = []
        self._preparing: dict[None, threading.Event] = {}
        self._connection: hal.Connection | None = None
        self._device: hal.Device | None = None
        self._prepared: hal.PreparedModel | None = None
        forking.watch(self)

    def prepared(
        self, deadline: int | None, dead: hal.PreparedModel | None = None
    ) -> hal.PreparedModel:
        """Returns the prepared model. It prepares one if there is none, or only the `dead` one."""
        # One thread prepares and the others wait. A lock would do, but Ctrl-C could leave it held.
        mine = threading.Event()
        while (prepared := self._prepared) is None or prepared is dead:
            try:
                if (leader := self._preparing.setdefault(None, mine)) is mine:
                    if self._prepared is prepared:
                        self._prepare(deadline)
                elif not waiting.wait_for_event(leader, deadline):
                    raise MissedDeadlineError("the model was not ready by the deadline")
            finally:
                if self._preparing.get(None) is mine:
                    del self._preparing[None]
                    mine.set()
        return prepared

    def latest(self, deadline: int | None) -> hal.PreparedModel:
        """`prepared`, having asked the driver whether its name has been published anew."""
        prepared = self.prepared(deadline)
        try:
            prepared.configure_execution_burst(deadline=deadline).close()
        except DeadObjectError:
            return self.prepared(deadline, prepared)
        return prepared

    @property
    def current(self) -> hal.PreparedModel | None:
        return self._prepared

    @property
    def device(self) -> hal.Device:
        """That of the `current` prepared model."""
        if not (device := self._device):
            raise DeadObjectError("the driver has gone")
        return device

    @property
    def is_connected(self) -> bool:
        return bool((connection := self._connection) and connection.is_alive)

    def check_state(self) -> None:
        """Raises StateLostError, for one caller only, if what earlier calls have left is gone."""
        with suppress(IndexError):
            self._lost_states.pop()
            raise StateLostError(self._loss)

    def report_loss(self, message: str = "") -> None:
        """Has the next call raise StateLostError. By default it repeats the latest message."""
        self._loss = message or self._loss
        self._lost_states = [None]

    def note_version(self) -> None:
        """Call it before a burst is dropped, since only the bursts hear of an update."""
        versions = (getattr(dependant, "model_version", 0) for dependant in self.dependants)
        self._stake = self._stake._replace(version=max(0, self._stake.version, *versions))

    @property
    def stake(self) -> Stake:
        """What a copy of this model must find in the driver, or else report as lost."""
        self.note_version()
        return Stake(OWN) if self._lost_states else self._stake if self.has_run else Stake()

    def inherit(self, stake: Stake) -> None:
        """Makes it a copy of a model that has this `stake`. Call it before it is prepared."""
        self.spec, self._stake, self.has_run = self.spec.for_copy(), stake, bool(stake.state)

    def reset(self, deadline: int | None) -> None:
        self.check_open()
        if (prepared := self._prepared) and prepared.is_stateful:
            try:
                prepared.reset(deadline=deadline)
            except DeadObjectError:  # Its replacement starts afresh too.
                if self._prepared is prepared:
                    self._prepared = None
        self.has_run = False
        self._lost_states.clear()

    def close(self) -> None:
        self.closed = True
        self._prepared = self._device = None
        self.files = ray_transfer.ModelFiles()
        if connection := self._connection:
            connection.close()
        for dependant in self.dependants:
            dependant.close(self._closed_reason)

    def check_open(self) -> None:
        if self.closed:
            raise ClosedError("the model is closed")

    def _after_fork(self) -> None:
        self.note_version()
        self.spec, self._preparing = self.spec.for_copy(), {}
        self._connection = self._device = self._prepared = None

    def _check_ingredients(self) -> None:
        """Raises if the source would now give another model. For a file, the driver checks that."""

    def _has_lost_state(self, new: hal.PreparedModel) -> bool:
        """Takes on the new model's state."""
        self.note_version()
        earlier, self._stake = self._stake, Stake.of(new.is_stateful, new.engine_facts, new.version)
        is_lost = self.has_run and earlier.is_lost_in(self._stake)
        self.has_run &= earlier.state == self._stake.state and not is_lost
        if is_lost:
            cause = "went with its worker"
            cause += ", or its name was published anew" if self.spec.followed else ""
            if not self._prepared:
                cause = "did not come along through fork() or a pickle"
            self._loss = earlier.describe_loss(cause)
        return is_lost

    def _prepare(self, deadline: int | None) -> None:
        self.check_open()
        spec, device = self.spec, self._device
        try:
            if not device or not self.is_connected:
                self._device = None
                self._connection = connection = hal.connect(
                    spec.address,
                    spec.feature_level,
                    transport=spec.transport,
                    deadline=deadline,
                )
                self._device = device = connection.device(spec.device or "cpu", deadline=deadline)
            # The dead one is kept until now, so that the driver goes on reloading the model.
            prepared = spec.prepare(device, deadline, self._check_ingredients)
            if self._has_lost_state(prepared):
                self.report_loss()
            self._prepared = prepared
        except InvalidArgumentError as error:
            if spec.followed and spec.digest:
                raise NameChangedError(f"{spec.followed.name!r} has changed: {error}") from None
            raise
        finally:
            if self.closed:
                self.close()
        self.check_open()
        if not spec.digest or prepared.version:
            self.spec = replace(spec, digest=prepared.digest)
            self.files = ray_transfer.ModelFiles(prepared.paths)
        may_be_kept = spec.origin and not (spec.origin.must_stay or self._is_kept_for_ray)
        if may_be_kept and not spec.is_private and ray_transfer.is_in_worker():
            _keep_loaded(spec, deadline)


def interface_of(prepared: hal.PreparedModel) -> Interface:
    return Interface(prepared.inputs, prepared.outputs, prepared.is_stateful)


def _keep_loaded(spec: LoadSpec, deadline: int | None) -> None:
    """Ray unpickles a Model or a proxy for each task. Its worker holds the model in between."""
    content = spec.digest or spec.followed or getattr(spec.source, "identity", None)
    key = repr((content, spec.address, spec.device, spec.engine))
    kept = _kept_for_ray.pop(key, None)
    if not kept or not kept.is_connected:
        kept = ResilientPreparedModel(spec, is_kept_for_ray=True)
        kept.prepared(deadline)
    _kept_for_ray[key] = kept
    for surplus in list(_kept_for_ray)[:-_MOST_KEPT_MODELS]:
        _kept_for_ray.pop(surplus, None)
