"""A prepared model, as a worker holds it."""

from collections.abc import Callable
from dataclasses import dataclass

from .. import control
from ..backends import Program
from ..counters import Counters
from ..tensors import FactoryRegistry
from .native_batcher import NativeBatcher
from .streams.stream import Stream


@dataclass(slots=True, eq=False)
class WorkerModel:
    number: int
    program: Program
    engine: Program
    """The backend's own program. With `state`, `program` wraps it."""
    registry: FactoryRegistry
    counters: Counters
    notify: Callable[[control.FirstAnswer | control.RunningAlone], None]
    """Tells the daemon."""
    batch_rows: int = 1
    batches_at_once: int = 0
    """0 for a model that does not batch."""
    native_batcher: NativeBatcher | None = None
    """For a model whose batches the C loop may run."""
    stream: Stream | None = None
    """With `state`, that of the one client whose model this is."""
