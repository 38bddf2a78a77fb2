"""Has every replica of a Python object load a new state."""

import os
from collections.abc import Sequence
from concurrent.futures import wait
from contextlib import suppress

from nnburst_shared.contract.errors import DeadObjectError, MissedDeadlineError

from ... import control
from .loaded_model import Hold, Replica
from .models import Catalogue
from .object_states import ObjectStates, StateFile
from .patience import Patience
from .versions import ModelSpec

_CHECK_SECONDS = 0.05


def load_first(
    models: Catalogue, spec: ModelSpec, name: str, state: StateFile, patience: Patience
) -> Replica:
    """The first replica judges the state. If this raises, nothing has changed."""
    hold = Hold(is_passing=True)
    try:
        with suppress(DeadObjectError):  # The state may not be why it died.
            return _offer(models, hold, spec, name, state, patience, is_first_try=True)
        with suppress(FileNotFoundError):
            os.rename(state.path, state.offer)
        return _offer(models, hold, spec, name, state, patience, is_first_try=False)
    finally:
        models.release(hold)


def load_others(
    models: Catalogue,
    specs: Sequence[ModelSpec],
    states: ObjectStates,
    state: StateFile,
    first: Replica,
) -> None:
    """A replica that is not ready now loads the state before it is."""
    with models.changed:
        states.add(state)
        loaded = filter(None, (models.loaded.get(spec.key) for spec in specs))
        others = [model.replica for model in loaded if model.replica and model.replica is not first]
    answers = [r.worker.submit(control.LoadState(r.number, state.path)) for r in others]
    for replica, answer in zip(others, answers, strict=True):
        if error := answer.exception():
            replica.worker.kill(f"the worker could not take an update: {error}")


def _offer(
    models: Catalogue,
    hold: Hold,
    spec: ModelSpec,
    name: str,
    state: StateFile,
    patience: Patience,
    is_first_try: bool,
) -> Replica:
    replica = (model := models.loaded.get(spec.key)) and model.replica
    if not (replica and is_first_try):  # Holding it wakes every model's thread.
        models.attach(hold, *spec)
        replica = models.await_ready(hold, patience.deadline, patience.is_wanted)
    answer = replica.worker.submit(control.LoadState(replica.number, state.path, state.offer))
    while wait([answer], _CHECK_SECONDS).not_done:
        try:
            patience.check(name, ", since its object was busy")
        except MissedDeadlineError:
            if state.withdraw():
                raise
    answer.result()
    return replica
