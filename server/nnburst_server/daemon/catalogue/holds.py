"""Who holds a loaded model, and on what terms."""

import itertools
import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .loaded_model import LoadedModel, Replica
    from .versions import Overlay

_numbers = itertools.count(1)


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
    overlay: "Overlay | None" = None
    """Set if it follows the name: it then moves to each new version."""
    number: int = field(default_factory=_numbers.__next__)
    """Workers know it as the owner of bursts and of state."""
    model: "LoadedModel | None" = None
    """None before it is attached, and once it has been released."""
    replica: "Replica | None" = None
    """Where its calls run. None until it is ready, and once its name has moved on without it."""
