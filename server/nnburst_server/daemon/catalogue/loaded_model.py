"""What the catalogue knows of one model, and of those who hold it."""

import itertools
import math
import threading
from dataclasses import dataclass, field, replace
from time import monotonic
from typing import NamedTuple

from nnburst_shared.contract.errors import Error
from nnburst_shared.contract.types import Interface

from ...backends import ModelFile
from ...statistics.counters import Counters
from ..supervision.worker_process import WorkerProcess
from .crash_history import CrashHistory
from .model_states import (
    FAILED,
    RETIRED,
    UNLOADED,
    WAKE,
    ModelLife,
    ModelState,
)
from .object_sources import ObjectSource
from .sources import Source, Upload
from .versions import ModelKey, Overlay

_REMEMBERED_SOURCES = 8


class Replica(NamedTuple):
    """A model in one worker. It dies with that worker."""

    model: "LoadedModel"
    worker: WorkerProcess
    number: int
    interface: Interface
    source: Source
    file: ModelFile


class Predecessor(NamedTuple):
    """The replica whose place a new version is to take."""

    replica: Replica
    is_update: bool
    """An update loads in the same worker, so that bursts and state can move to it."""


@dataclass
class Client:
    number: int
    """0 is the daemon itself."""
    pid: int = 0


@dataclass(eq=False)
class Hold:
    """It keeps a model in the catalogue. The catalogue's lock guards every attribute."""

    client: Client | None = None
    idle_limit: float | None = math.inf
    """The idle seconds after which it lets the model be unloaded. None: the driver's."""
    name: str = ""
    version: int = 0
    """Of that name."""
    overlay: Overlay | None = None
    """Set if it follows the name: it then moves to each new version."""
    is_passing: bool = False
    """Whether it lasts only while a name changes."""
    keep: float = 0.0
    """The seconds for which it wants the model to outlive its last client."""
    number: int = field(default_factory=itertools.count(1).__next__)
    """Workers know it as the owner of bursts and of state."""
    model: "LoadedModel | None" = None
    """None before it is attached, and once it has been released."""
    replica: Replica | None = None
    """Where its calls run. None until it is ready, and once its name has moved on without it."""


class Eviction(NamedTuple):
    reason: str
    is_for_a_new_worker: bool = False
    """If so the model is loaded again at once."""


class LoadedModel:
    """A model in the catalogue. `changed` guards every attribute."""

    def __init__(self, key: ModelKey, source: Source, changed: threading.Condition) -> None:
        self.key = key
        self.name = source.name
        self.object_source = source if isinstance(source, ObjectSource) else None
        self.device = (self.object_source and self.object_source.device) or key.device.name
        """For `status`. The daemon gives every object a worker of the CPU's."""
        self.holds: set[Hold] = set()
        self.log_names: set[str] = set()
        """All names under which it has been held."""
        self.life = ModelLife()
        self.crashes = CrashHistory()
        self.replica: Replica | None = None
        self.worker: WorkerProcess | None = None
        self.error: Error | None = None
        """The last failure."""
        self.interface: Interface | None = None
        """None until it has loaded once."""
        self.is_unloading = False
        self.failed_loads = 0
        self.restarts = 0
        self.retry_at = 0.0
        """When a FAILED model is next loaded."""
        self.keep = 0.0
        """The longest that a client has asked for."""
        self.kept_until = 0.0
        """It stays until then though nobody holds it."""
        self.past_counters = Counters()
        self.size = 0
        """The memory that it took when it was last measured."""
        self.max_memory = self.object_source.max_memory if self.object_source else 0
        self.remark = ""
        """For `status`."""
        self.eviction: Eviction | None = None
        self.evicted_at = -math.inf
        self.loading_since = monotonic()
        self.ready_at = 0.0
        self.wanted_at = 0.0
        """When it was last loaded, or asked for."""
        self.cannot_be_kept = False
        """Whether its content could not be copied."""
        self.sources = [source]
        """The places that have its content, from the latest to the oldest."""
        self._changed = changed

    @property
    def retired(self) -> bool:
        return self.life.state is RETIRED

    @property
    def shown_state(self) -> ModelState:
        """A dying worker's model counts as FAILED, even before this object's thread notices."""
        replica = self.replica
        return FAILED if replica and replica.worker.exit_reason else self.life.state

    @property
    def counters(self) -> Counters:
        """The totals over all the workers that it has had, as of the latest report."""
        if not (replica := self.replica):
            return replace(
                self.past_counters, states=0, state_bytes=0, gpu_bytes=0, is_asleep=False
            )
        return self.past_counters + replica.worker.report.counters.get(replica.number, Counters())

    @property
    def bursts(self) -> int:
        replica = self.replica
        return replica.worker.report.bursts.get(replica.number, 0) if replica else 0

    @property
    def shared_memory_bytes(self) -> int:
        replica = self.replica
        return replica.worker.report.shared_memory_bytes.get(replica.number, 0) if replica else 0

    @property
    def source(self) -> Source:
        return self.sources[0]

    @property
    def used_at(self) -> float:
        is_running = (replica := self.replica) and replica.worker.report.longest_run_seconds
        return monotonic() if is_running else max(self.wanted_at, self.counters.called_at)

    @property
    def settled_at(self) -> float:
        """By then those who have waited for it should have had an answer."""
        has_answered = (replica := self.replica) and replica.number in replica.worker.answered
        return self.ready_at + (0.1 if has_answered else 1.0)

    @property
    def may_be_unloaded(self) -> bool:
        """As far as its holders are concerned."""
        return all(hold.idle_limit != math.inf for hold in self.holds.copy())

    @property
    def must_stay(self) -> bool:
        """Whether unloading it would lose something, or is forbidden, as of the latest report."""
        if (replica := self.replica) and replica.number in replica.worker.report.irreplaceable:
            return True
        is_held = any(h.idle_limit == math.inf and not h.is_passing for h in self.holds.copy())
        return is_held or not self.can_come_back()

    def evict(self, eviction: Eviction) -> None:
        """Has it unloaded soon, even if it is busy, unless it has something to lose."""
        with self._changed:
            if self.replica and not self.eviction and self.may_be_unloaded:
                self.eviction, self.evicted_at = eviction, monotonic()
                self._changed.notify_all()

    def add_source(self, source: Source) -> None:
        """Remembers another place with the same content, from which the model can be reloaded."""
        if source.is_kept and not self.source.is_kept:
            self.sources = [source]
        elif not (self.source.is_kept or isinstance(self.source, Upload)):
            others = [known for known in self.sources if known.path != source.path]
            self.sources = [source, *others][:_REMEMBERED_SOURCES]

    def take_content(self, digest: bytes, source: Source) -> None:
        """It is loaded from there from now on."""
        self.key, self.sources = self.key._replace(digest=digest), [source]

    def note_use(self) -> None:
        """Keeps it from being unloaded for a while, or has it loaded again."""
        self.wanted_at = monotonic()
        if self.life.state is UNLOADED:
            self.life.move(WAKE)
            self._changed.notify_all()

    def can_come_back(self) -> bool:
        source = self.object_source
        return not (source.reads.changed_file() if source else self.cannot_be_kept)
