"""Decides which shapes are worth a CUDA graph, and keeps the graphs."""

import logging
from collections.abc import Callable, Hashable
from time import monotonic

import torch

from .recorder import CapturedGraph, Recorder, release_memory

_MOST_SEEN = 1024
# A capture may fail for what another thread has done, so one failure shows nothing.
_MOST_FAILURES = 3
# After a capture, calls only run for this many times as long.
_PAUSE_AFTER_CAPTURE = 2
_log = logging.getLogger(__name__)


class GraphCache:
    """For one thread at a time."""

    def __init__(self, recorder: Recorder, most: int, captures: bool = True) -> None:
        self.graphs: dict[Hashable, CapturedGraph] = {}
        self.failure = ""
        """Why the latest capture has failed, if it has."""
        self._recorder, self._most = recorder, most
        self._tries_left = _MOST_FAILURES if captures else 0
        self._seen: set[Hashable] = set()
        self._no_capture_until = 0.0

    @property
    def has_given_up(self) -> bool:
        return not self._tries_left

    def find(self, key: Hashable) -> CapturedGraph | None:
        if graph := self.graphs.pop(key, None):
            self.graphs[key] = graph
        return graph

    def is_due(self, key: Hashable) -> bool:
        """After an eager run. What is seen twice becomes a graph."""
        if len(self._seen) >= _MOST_SEEN:
            self._seen.clear()
        is_repeated = key in self._seen
        self._seen.add(key)
        return is_repeated and not self.has_given_up and monotonic() >= self._no_capture_until

    def capture(
        self,
        key: Hashable,
        function: Callable[[list[torch.Tensor]], list[torch.Tensor]],
        inputs: list[torch.Tensor],
    ) -> CapturedGraph | None:
        """The recorder's stream must be the current one. It may drop any other graph."""
        began, graph = monotonic(), None
        try:
            graph = self._recorder.capture(function, inputs)
        except torch.OutOfMemoryError:
            self.graphs.clear()
            self.failure = "the GPU had no room for its graphs"
        except Exception as error:
            self._tries_left -= 1
            self.failure = str(error).partition("\n")[0][:200]
            _log.info("the model runs eagerly, since it was not captured: %r", str(error))
        if graph:
            self.graphs[key], self._tries_left, self.failure = graph, _MOST_FAILURES, ""
        elif self.failure and not self.graphs:
            release_memory()
        if len(self.graphs) > self._most:  # The shapes do not repeat soon enough to pay.
            del self.graphs[next(iter(self.graphs))]
            self._seen.clear()
        self._no_capture_until = (now := monotonic()) + _PAUSE_AFTER_CAPTURE * (now - began)
        return graph

    def clear(self) -> None:
        self.graphs.clear()
        self._seen.clear()
        self._tries_left = _MOST_FAILURES
