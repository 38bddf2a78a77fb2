"""Gives a name's loaded models new weights where they are, if they can take them so."""

from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, wait
from typing import Any

from nnburst_shared.contract.errors import DeadObjectError
from nnburst_shared.system.clock import seconds_left

from ... import control
from ...tensors.weights import WeightFile
from .entries import Entry
from .loaded_model import Hold, LoadedModel, Replica
from .models import Catalogue
from .patience import Patience
from .versions import Version

_CHECK_SECONDS = 0.1


Swaps = list[tuple[Replica, Future[Any]]]


def begin_swaps(
    models: Catalogue,
    find_holds: Callable[[], list[Hold]],
    entry: Entry,
    version: Version,
    changed: Collection[str],
    patience: Patience,
) -> Swaps:
    """Gives the entry this version, and `await_swaps` must follow.

    Empty, with nothing changed, if the version needs models of its own.
    """
    name, (key, source) = version.name, version.replicas[0]
    with models.changed:
        replicas = _own_replicas(find_holds())
    if not (replicas and (stored := source.identify().weights)):
        return []
    weights = stored._replace(weights={weight: stored.weights[weight] for weight in changed})
    numbers = {replica.number for replica in replicas}
    try:
        if not _stage(replicas, weights, name, entry.version.number, patience):
            return []
        with models.changed:
            holds = find_holds()
            if {replica.number for replica in _own_replicas(holds)} != numbers:
                return []
            patience.check(name)
            patience.settle(name, version.number)
            for replica in replicas:
                models.change_content(replica.model, key.digest, source)
            for hold in holds:
                hold.version = version.number
            entry.version = version
    finally:
        for replica in () if entry.version is version else replicas:
            replica.worker.post(control.SwapWeights(replica.number, 0))
    return [(r, r.worker.submit(control.SwapWeights(r.number, version.number))) for r in replicas]


def await_swaps(swaps: Swaps) -> None:
    """A worker that fails at it is replaced by one that loads the new version."""
    for replica, answer in swaps:
        if (error := answer.exception()) and not isinstance(error, DeadObjectError):
            replica.worker.kill(f"the worker could not take an update: {error}")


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


def _is_only_for(model: LoadedModel, holds: Sequence[Hold]) -> bool:
    is_steady = not (model.is_unloading or model.eviction)
    return is_steady and model.holds.issubset(holds)
