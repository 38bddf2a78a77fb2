"""Gives a name's loaded models new weights where they are, if they can take them so."""

from collections.abc import Callable, Collection, Sequence
from concurrent.futures import wait

from nnburst_shared.contract.errors import DeadObjectError
from nnburst_shared.system.clock import seconds_left

from ... import control
from ...tensors.weights import WeightFile
from .loaded_model import Hold, LoadedModel, Replica
from .models import Catalogue
from .patience import Patience
from .versions import Version

_CHECK_SECONDS = 0.1


def change_in_place(
    models: Catalogue,
    find_holds: Callable[[], list[Hold]],
    version: Version,
    changed: Collection[str],
    patience: Patience,
    switch: Callable[[], None],
) -> bool:
    """Returns False, having changed nothing, if the version needs models of its own.

    Both functions are called under the catalogue's lock. `switch` gives the name this version.
    """
    name, (key, source) = version.name, version.replicas[0]
    with models.changed:
        replicas = _own_replicas(find_holds())
    if not (replicas and (stored := source.identify().weights)):
        return False
    weights = stored._replace(weights={weight: stored.weights[weight] for weight in changed})
    numbers, has_switched = {replica.number for replica in replicas}, False
    try:
        if not _stage(replicas, weights, name, version.number - 1, patience):
            return False
        with models.changed:
            holds = find_holds()
            if {replica.number for replica in _own_replicas(holds)} != numbers:
                return False
            patience.check(name)
            patience.settle(name, version.number)
            for replica in replicas:
                models.change_content(replica.model, key.digest, source)
            for hold in holds:
                hold.version = version.number
            switch()
            has_switched = True
    finally:
        for replica in () if has_switched else replicas:
            replica.worker.post(control.SwapWeights(replica.number, 0))
    _swap(replicas, version.number)
    return True


def _own_replicas(holds: Sequence[Hold]) -> list[Replica]:
    """Those behind the holds. Empty if one is not ready, or if anyone else would see a change."""
    models = dict.fromkeys(hold.model for hold in holds if hold.model)
    replicas = [m.replica for m in models if m.replica and _is_only_for(m, holds)]
    return replicas if len(replicas) == len(models) else []


def _stage(
    replicas: Sequence[Replica], weights: WeightFile, name: str, present: int, patience: Patience
) -> bool:
    """Has each check the weights and get them ready. Nothing changes yet, whatever happens."""
    answers = [r.worker.submit(control.StageWeights(r.number, weights, present)) for r in replicas]
    while wait(answers, seconds_left(patience.deadline, _CHECK_SECONDS)).not_done:
        patience.check(name, ", since the worker of its present version does not answer")
    try:
        return all(answer.result() for answer in answers)
    except DeadObjectError:
        return False


def _swap(replicas: Sequence[Replica], version: int) -> None:
    """A worker that fails at it is replaced by one that loads the new version."""
    answers = [r.worker.submit(control.SwapWeights(r.number, version)) for r in replicas]
    for replica, answer in zip(replicas, answers, strict=True):
        if (error := answer.exception()) and not isinstance(error, DeadObjectError):
            replica.worker.kill(f"the worker could not take an update: {error}")


def _is_only_for(model: LoadedModel, holds: Sequence[Hold]) -> bool:
    is_steady = not (model.is_unloading or model.eviction)
    return is_steady and model.holds.issubset(holds)
