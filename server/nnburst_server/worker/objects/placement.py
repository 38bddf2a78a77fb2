"""An object that was shared with `device`."""

import logging
import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from nnburst_shared.objects import hosting
from nnburst_shared.objects.devices import moved_to, open_device

if TYPE_CHECKING:
    from .graphs import MethodGraphs

_log = logging.getLogger(__name__)


class Placement:
    def __init__(self, name: str, uses_graphs: bool) -> None:
        self.device = open_device(name)
        self.is_gpu = self.device.type == "cuda"
        self._uses_graphs = uses_graphs
        self._graphs: dict[str, MethodGraphs] = {}
        self.enter_thread()

    def enter_thread(self) -> None:
        """So that "cuda" means this GPU to the object's own code."""
        if self.device.index:
            sys.modules["torch"].cuda.set_device(self.device)

    def call(self, method: Callable[..., Any], batched_name: str, args: Any, kwargs: Any) -> Any:
        self.enter_thread()
        args, kwargs = moved_to(self.device, (args, kwargs))
        if batched_name and self._uses_graphs:
            return self._graphs_of(batched_name).call(method, args, kwargs)
        return method(*args, **kwargs)

    def forget_graphs(self) -> None:
        for graphs in self._graphs.values():
            graphs.clear()

    def exit_if_broken(self) -> None:
        """After a fault on the GPU every caller's calls would fail. Only a new process helps."""
        try:
            if self.is_gpu:
                sys.modules["torch"].cuda.current_stream(self.device).synchronize()
        except RuntimeError as error:
            if "out of memory" not in str(error):
                _log.error("the CUDA context is broken: %r", str(error))
                os._exit(os.EX_SOFTWARE)

    def _graphs_of(self, name: str) -> "MethodGraphs":
        if name not in self._graphs:
            from ...backends.pytorch.recorder import Recorder  # These import PyTorch.
            from .graphs import MethodGraphs

            self._graphs[name] = MethodGraphs(
                name, Recorder.lend(self.device, self), hosting.counters
            )
        return self._graphs[name]
