"""What a worker tells `nnburst status` about a model."""

from collections import Counter
from dataclasses import dataclass, field, replace
from operator import add

from .latencies import BUCKETS


@dataclass(slots=True)
class Counters:
    executions: int = 0
    errors: int = 0
    queue_seconds: float = 0.0
    """From a call's posting to its start."""
    compute_seconds: float = 0.0
    queue_latencies: list[int] = field(default_factory=lambda: [0] * BUCKETS)
    compute_latencies: list[int] = field(default_factory=lambda: [0] * BUCKETS)
    called_at: float = 0.0
    """About when its latest call was, by time.monotonic."""
    bytes_imported: int = 0
    bytes_copied: int = 0
    placement: dict[str, int] = field(default_factory=dict)
    """Nodes on each device."""
    intermediate_bytes: int = 0
    """Of the largest plan on an accelerator."""
    planned_bytes: int = 0
    """What those intermediates take, by sharing storage."""

    batch_sizes: dict[int, int] = field(default_factory=dict)
    unbatched_reason: str = ""
    ran_alone: dict[str, int] = field(default_factory=dict)
    """How many calls of an object have run alone, for each reason."""
    eager_reason: str = ""
    """Why an object's calls are not replayed as CUDA graphs."""
    states: int = 0
    """The clients for which the worker carries `state`."""
    state_bytes: int = 0
    can_sleep: bool = False
    is_asleep: bool = False
    gpu_bytes: int = 0
    """Of the memory that can sleep."""
    sleeps: int = 0
    wakes: int = 0

    def count_batches(self, size: int, batches: int = 1) -> None:
        self.batch_sizes[size] = self.batch_sizes.get(size, 0) + batches

    def __add__(self, later: "Counters") -> "Counters":
        return replace(
            later,
            batch_sizes=Counter(self.batch_sizes) + Counter(later.batch_sizes),
            ran_alone=Counter(self.ran_alone) + Counter(later.ran_alone),
            executions=self.executions + later.executions,
            errors=self.errors + later.errors,
            queue_seconds=self.queue_seconds + later.queue_seconds,
            compute_seconds=self.compute_seconds + later.compute_seconds,
            queue_latencies=list(map(add, self.queue_latencies, later.queue_latencies)),
            compute_latencies=list(map(add, self.compute_latencies, later.compute_latencies)),
            sleeps=self.sleeps + later.sleeps,
            wakes=self.wakes + later.wakes,
            called_at=max(self.called_at, later.called_at),
            bytes_imported=self.bytes_imported + later.bytes_imported,
            bytes_copied=self.bytes_copied + later.bytes_copied,
        )
