"""What the worker lends a model, and tells it."""

from typing import NamedTuple

from ..contexts.cpu import CpuContext
from ..statistics.counters import Counters
from ..tensors import FactoryRegistry


class Environment:
    """What the worker lends one model."""

    def __init__(self, cpu: CpuContext, most_threads: int = 0) -> None:
        self.cpu = cpu
        self.most_threads = most_threads
        """If the user has left the threads open, the most that `follow_load` will give. Else 0."""
        self.counters = Counters()
        self.registry = FactoryRegistry()
        """Its memory managers are acquired while the model has a burst."""
        cpu.register_factories(self.registry)


class Load(NamedTuple):
    """How a model is being used at the moment."""

    threads: int
    """How many each run should take from now on."""
    gains_from_threads: bool
    """False if its runs are known to be as quick with one thread."""
    callers: int
    oldest_run_began: float
    """By time.monotonic. Every run that began before this has ended."""
