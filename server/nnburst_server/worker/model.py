"""A prepared model, as a worker holds it."""

from collections.abc import Callable
from dataclasses import dataclass, field

from ..backends import Program
from ..control import Counters
from ..tensors import FactoryRegistry


@dataclass(slots=True, eq=False)
class Model:
    program: Program
    registry: FactoryRegistry
    on_first_answer: Callable[[], None]
    counters: Counters = field(default_factory=Counters)
