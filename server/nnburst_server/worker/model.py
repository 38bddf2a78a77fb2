"""A prepared model, as a worker holds it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from .. import control
from ..backends import ModelFile, Program
from ..counters import Counters
from ..tensors import FactoryRegistry
from .native_batcher import NativeBatcher
from .streams.pairs import StatePair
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
    file: ModelFile
    pairs: Sequence[StatePair]
    batch_rows: int = 1
    batches_at_once: int = 0
    """0 for a model that does not batch."""
    native_batcher: NativeBatcher | None = None
    """For a model whose batches the C loop may run."""
    stream: Stream | None = None
    """With `state`, that of the one client whose model this is."""
    has_run: bool = False
    """In one client's copy: whether its state may differ from the first."""
    is_dismissed: bool = False

    @property
    def is_irreplaceable(self) -> bool:
        """Whether a client would notice if it were loaded anew."""
        has_state = self.has_run and self.program.interface.is_stateful
        return has_state or self.program.is_irreplaceable or self.engine.is_irreplaceable
