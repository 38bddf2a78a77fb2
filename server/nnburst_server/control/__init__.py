"""What the daemon and a worker tell each other, pickled over a private socket pair.

The daemon sends `(number, command)`, and the worker answers `(number, result or Error)` unless
the number is 0. The worker sends `(0, event)` of its own accord.
"""

import logging
from dataclasses import dataclass, replace
from typing import NamedTuple

from nnburst_shared.contract.types import ExecutionPreference, Pool, PrepareOptions, Priority, Shape
from nnburst_shared.objects.reads import Record
from nnburst_shared.system.gpu_sharing import GpuPlace

from ..backends import DeviceInfo, ModelFile
from ..statistics.counters import Counters
from ..tensors import TensorInfo
from ..tensors.weights import WeightFile

DEMAND_TABLE_BYTES = 16 << 10
"""Of the memory in which the workers of a driver tell one another their load."""
CALLERS_PYTHONPATH = "_NNBURST_PYTHONPATH"
"""An object's worker starts with a PYTHONPATH of the daemon's making, and then takes this one."""
LOG_FORMAT = "%(asctime)s %(levelname)s [%(process)d] %(message)s"
WARMING_SECONDS = 10.0
"""The longest that a new version's first run is waited for."""


@dataclass(frozen=True)
class LoadModel:
    """Answered with the model's Interface."""

    model: int
    file: ModelFile
    device: str
    options: PrepareOptions
    models_on_cpu: int
    """How many models, this one included, share the thread budget."""
    weights: WeightFile | None = None
    """They take the place of the file's own."""
    earlier_version: int = 0
    """For an update, the model in this worker whose place it is to take."""


@dataclass(frozen=True)
class ModelCommand:
    """One that the model's handler carries out."""

    model: int


class Warm(ModelCommand):
    """Runs a new model once."""


class Inspect(ModelCommand):
    """Answered with the pairs of its state, and why it could not batch."""


class Compile(ModelCommand):
    """Answered with the bytes for a compilation cache."""


@dataclass(frozen=True)
class CallEngine(ModelCommand):
    """Answered with the function's result, in JSON's types."""

    function: str


@dataclass(frozen=True)
class SetCallTimeout(ModelCommand):
    """Tells the followers of a Python object's name what the config now says."""

    seconds: float | None


@dataclass(frozen=True)
class LoadState(ModelCommand):
    """Has a Python object load a state, between calls."""

    path: str
    offer: str = ""
    """If set, the file has that name for now. The worker renames it, unless the daemon has."""


@dataclass(frozen=True)
class StageWeights(ModelCommand):
    """Answered with whether the model can take them in place. It is then ready to."""

    weights: WeightFile
    present_version: int


@dataclass(frozen=True)
class SwapWeights(ModelCommand):
    """Every run that starts after its answer has the staged weights. A version of 0 drops them."""

    version: int


@dataclass(frozen=True)
class DismissIfIdle:
    """Closes the model's bursts if it has had no call since then, and can go without a loss.

    Answered with whether it did, once they have closed. If `since` is infinite, a busy model will
    do too. Its running calls end, and its clients make the others again.
    """

    model: int
    since: float


@dataclass(frozen=True)
class Dismiss:
    """Closes the bursts of these prepared models, once their present calls are answered."""

    owners: frozenset[int]


@dataclass(frozen=True)
class Transfer:
    """Every further call of these prepared models runs on `model`. They keep their state."""

    owners: frozenset[int]
    model: int
    version: int


@dataclass(frozen=True)
class AwaitDeparture:
    """After Dismiss or Transfer. Answered once their calls on `model` have ended."""

    owners: frozenset[int]
    model: int


@dataclass(frozen=True)
class Unload:
    """Answered with its last Counters, if it had any, once its executions have ended."""

    model: int


@dataclass(frozen=True)
class OpenBurst:
    """The burst's channel goes to whoever connects with `ticket`, which also names the burst."""

    ticket: bytes
    model: int
    owner: int
    """The prepared model, whose bursts share its state."""
    client: int
    takes_hints: bool
    preference: ExecutionPreference
    priority: Priority
    pid: int
    version: int


@dataclass(frozen=True)
class CloseBurst:
    ticket: bytes


@dataclass(frozen=True)
class ReleaseMemory:
    ticket: bytes
    token: int


@dataclass(frozen=True)
class Cancel:
    ticket: bytes
    sequence: int


@dataclass(frozen=True)
class ResetState:
    owner: int


@dataclass(frozen=True)
class ForgetState:
    owner: int


class BufferRole(NamedTuple):
    owner: int
    kind: str
    """Either "input" or "output"."""
    position: int


@dataclass(frozen=True)
class AddBuffer:
    """Answered with whether the worker has the buffer now."""

    token: int
    client: int
    info: TensorInfo
    roles: frozenset[BufferRole]
    models: tuple[int, ...]
    pool: Pool | None
    """None asks for the device's own memory."""
    gpu_place: GpuPlace | None = None
    """Where in a client's memory on that device."""

    def in_pool(self, pool: Pool) -> "AddBuffer":
        return replace(self, pool=pool)


@dataclass(frozen=True)
class CopyBuffer:
    token: int
    pool: Pool
    inward: bool
    dimensions: Shape | None


@dataclass(frozen=True)
class RemoveBuffer:
    token: int


@dataclass(frozen=True)
class NeededLevels:
    """Answered with the feature level at which the device runs each operation of a graph."""

    file: ModelFile
    device: str


@dataclass(frozen=True)
class Ping:
    """Answered with a Report."""


@dataclass(frozen=True)
class Probe:
    """Answered with the capabilities of each device that works."""


@dataclass(frozen=True)
class Drain:
    """Finish the calls that have been posted, then exit."""


Command = (
    LoadModel
    | ModelCommand
    | DismissIfIdle
    | Dismiss
    | Transfer
    | AwaitDeparture
    | Unload
    | OpenBurst
    | CloseBurst
    | ReleaseMemory
    | Cancel
    | ResetState
    | ForgetState
    | AddBuffer
    | CopyBuffer
    | RemoveBuffer
    | NeededLevels
    | Ping
    | Probe
    | Drain
)


@dataclass(frozen=True)
class Started:
    devices: tuple[DeviceInfo, ...]
    polling: bool
    cpu_seconds: float
    """What the start has cost."""


@dataclass(frozen=True)
class FirstAnswer:
    """The model has run successfully in this worker."""

    model: int


@dataclass(frozen=True)
class RunningAlone:
    """Sent before and after a call that runs alone. A crash in between is that client's doing."""

    model: int
    client: int
    is_running: bool


Event = FirstAnswer | RunningAlone | Record


@dataclass(frozen=True)
class Report:
    counters: dict[int, Counters]
    bursts: dict[int, int]
    shared_memory_bytes: dict[int, int]
    longest_run_seconds: float
    irreplaceable: frozenset[int] = frozenset()
    """The models that have something to lose."""


def start_logging(level: str | int) -> None:
    """The daemon and its workers share a log, so they share a format."""
    logging.basicConfig(format=LOG_FORMAT)
    logging.getLogger("nnburst_server").setLevel(level.upper() if isinstance(level, str) else level)
