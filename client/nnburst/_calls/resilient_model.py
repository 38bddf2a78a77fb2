"""A Model's tie to its driver, which can be made again."""

import threading
from contextlib import suppress
from dataclasses import replace

from nnburst_shared.contract.errors import (
    DeadObjectError,
    GeneralFailureError,
    MissedDeadlineError,
    StateLostError,
)
from nnburst_shared.system import forking
from nnburst_shared.system.clock import seconds_left

from .. import hal
from .._integrations import ray as _ray
from .load_spec import Recipe

_MOST_KEPT_MODELS = 8
_keepers: dict[str, "Link"] = {}


class Link:
    def __init__(self, recipe: Recipe, is_keeper: bool = False) -> None:
        self.recipe = recipe
        self.files = _ray.Files()
        self._is_keeper = is_keeper
        self.closed = False
        self.has_run = False
        """Since the model was prepared or reset."""
        self._lost_states: list[None] = []
        self._leader: dict[None, threading.Event] = {}
        self._connection: hal.Connection | None = None
        self._device: hal.Device | None = None
        self._prepared: hal.PreparedModel | None = None
        forking.watch(self)

    def prepared(
        self, deadline: int | None, dead: hal.PreparedModel | None = None
    ) -> hal.PreparedModel:
        """The prepared model; a new one if there is none yet, or it is the `dead` one."""
        # Not a lock: a caller must leave at its deadline, and Ctrl-C must not leave it held.
        mine = threading.Event()
        while (prepared := self._prepared) is None or prepared is dead:
            try:
                if (leader := self._leader.setdefault(None, mine)) is mine:
                    if self._prepared is prepared:
                        self._prepare(deadline)
                elif not leader.wait(seconds_left(deadline)):
                    raise MissedDeadlineError("the model was not ready by the deadline")
            finally:
                if self._leader.get(None) is mine:
                    del self._leader[None]
                    mine.set()
        return prepared

    def check_state(self) -> None:
        """Raises, in one caller only, if a worker that was replaced had state of ours."""
        with suppress(IndexError):
            self._lost_states.pop()
            raise StateLostError(
                "the model's worker died with its state; the next call starts afresh"
            )

    def reset(self, deadline: int | None) -> None:
        self.check_open()
        if (prepared := self._prepared) and prepared.is_stateful:
            with suppress(DeadObjectError):  # Its replacement starts afresh too.
                prepared.reset(deadline=deadline)
            self.has_run = False
            self._lost_states.clear()

    def close(self) -> None:
        self.closed = True
        self._prepared = self._device = None
        self.files = _ray.Files()
        if connection := self._connection:
            connection.close()

    def check_open(self) -> None:
        if self.closed:
            raise GeneralFailureError("the model is closed")

    def _after_fork(self) -> None:
        self._leader, self._lost_states, self.has_run = {}, [], False
        self._connection = self._device = self._prepared = None

    def _prepare(self, deadline: int | None) -> None:
        self.check_open()
        recipe, device = self.recipe, self._device
        try:
            if not device or not self._connection or not self._connection.is_alive:
                self._device = None
                self._connection = connection = hal.connect(
                    recipe.address,
                    recipe.feature_level,
                    transport=recipe.transport,
                    deadline=deadline,
                )
                self._device = device = connection.device(recipe.device, deadline=deadline)
            # The dead one is kept until now, so that the driver goes on reloading the model.
            prepared = recipe.prepare(device, deadline)
            if prepared.is_stateful and self.has_run:
                self._lost_states, self.has_run = [None], False
            self._prepared = prepared
        finally:
            if self.closed:
                self.close()
        self.check_open()
        if not recipe.digest:
            self.recipe = replace(recipe, digest=prepared.digest)
            self.files = _ray.Files(prepared._paths)
        if recipe.origin and not self._is_keeper and _ray.is_in_worker():
            _keep_loaded(recipe, deadline)


def _keep_loaded(recipe: Recipe, deadline: int | None) -> None:
    """Ray unpickles a Model for each task. Its worker process holds the model in between."""
    key = repr((recipe.digest, recipe.address, recipe.device, recipe.engine))
    keeper = _keepers.pop(key, None)
    if not keeper or not keeper._connection or not keeper._connection.is_alive:
        keeper = Link(recipe, is_keeper=True)
        keeper.prepared(deadline)
    _keepers[key] = keeper
    for surplus in list(_keepers)[:-_MOST_KEPT_MODELS]:
        _keepers.pop(surplus, None)
