"""Replays a batched method as CUDA graphs, one for each set of shapes and other arguments."""

import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch

from nnburst_shared.objects.modes import current_modes
from nnburst_shared.objects.nesting import replace_dense, walk

from ...backends.pytorch.graph_cache import GraphCache
from ...backends.pytorch.recorder import CAN_CAPTURE, CapturedGraph, Recorder
from ...statistics.counters import Counters
from .sameness import is_same

_MOST_GRAPHS = 256
_SETTINGS = type(None), bool, int, float, complex, str, bytes, torch.dtype


class _NotPlainError(Exception):
    pass


class MethodGraphs:
    def __init__(self, name: str, recorder: Recorder, counters: Counters) -> None:
        self._name, self._recorder, self._counters = name, recorder, counters
        self._cache = GraphCache(recorder, _MOST_GRAPHS)
        self._results: weakref.WeakKeyDictionary[CapturedGraph, Any] = weakref.WeakKeyDictionary()
        """What the method returned as it was captured, with empty tensors."""
        self._inputs: dict[int, torch.Tensor] = {}
        """By position. Graphs run one after another, so they share the memory of their inputs."""
        self._fault = ""
        self.clear()

    def clear(self) -> None:
        """For an object that may have changed."""
        self._cache.clear()
        self._fault = "" if CAN_CAPTURE else "this PyTorch cannot capture it safely"

    def call(self, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        try:
            tensors, key = _taken_apart((args, kwargs), "takes")
        except _NotPlainError as error:
            self._tell(str(error))
            return method(*args, **kwargs)
        if graph := self._cache.find(key := (key, current_modes())):
            with torch.inference_mode():
                for static, tensor in zip(graph.inputs, tensors, strict=True):
                    static.copy_(tensor)
            graph.replayable.replay()
            return _with_tensors(self._results[graph], [out.clone() for out in graph.outputs])
        if self._fault or not self._cache.is_due(key):
            self._tell(self._fault)
            return method(*args, **kwargs)
        originals = [tensor.clone() for tensor in tensors]  # The method may write to its own.
        result = method(*args, **kwargs)
        try:
            self._capture(key, method, (args, kwargs), originals, result)
        except _NotPlainError as error:
            self._fault = str(error)
        self._tell(self._fault or (self._cache.failure and f"failed: {self._cache.failure}"))
        return result

    def _tell(self, reason: str) -> None:
        if reason:
            self._counters.eager_reason = f"{self._name} {reason}"

    def _capture(
        self, key: Hashable, method: Any, arguments: Any, tensors: list[torch.Tensor], result: Any
    ) -> None:
        expected, captured = _taken_apart(result, "returns")[0], []

        def run(inputs: list[torch.Tensor]) -> list[torch.Tensor]:
            # A copy, so that a method which writes to its arguments changes none of the inputs.
            args, kwargs = _with_tensors(arguments, [tensor.clone() for tensor in inputs])
            found = method(*args, **kwargs)
            captured.append(replace_dense(found, lambda _: torch.empty(0)))
            return [output.detach() for output in _taken_apart(found, "returns")[0]]

        inputs = [self._static(position, tensor) for position, tensor in enumerate(tensors)]
        torch.cuda.current_stream().synchronize()
        torch.clear_autocast_cache()  # A graph must make its own casts, and keep none for others.
        with self._recorder.stream:
            graph = self._cache.capture(key, run, inputs)
            self._recorder.stream.synchronize()
        torch.clear_autocast_cache()
        if not graph:
            return
        self._results[graph], self._counters.eager_reason = captured[0], ""
        if graph.is_random:  # It would not follow the object's seed.
            self._fault = "draws random numbers"
        elif not is_same([tensor.detach() for tensor in expected], graph.outputs, current_modes()):
            self._fault = "gave another answer as a graph"
        if self._fault:
            self._cache.clear()

    def _static(self, position: int, like: torch.Tensor) -> torch.Tensor:
        with torch.inference_mode(False), torch.no_grad():
            memory = self._inputs.get(position)
            if memory is None or len(memory) < like.nbytes:
                size = max(like.nbytes, 0 if memory is None else 2 * len(memory))
                self._inputs[position] = memory = like.new_empty(size, dtype=torch.uint8)
            return memory[: like.nbytes].view(like.dtype).view(like.shape).copy_(like)


def _taken_apart(value: Any, verb: str) -> tuple[list[torch.Tensor], Hashable]:
    """Its tensors, and all else about it."""
    tensors: dict[int, tuple[int, torch.Tensor]] = {}
    facts: list[object] = []

    def take(tensor: Any) -> Any:
        if type(tensor) is not torch.Tensor or not tensor.is_cuda or tensor.layout != torch.strided:
            raise _NotPlainError(f"{verb} a {type(tensor).__name__} that is no plain GPU tensor")
        if tensor.requires_grad and tensor.is_leaf:
            raise _NotPlainError(f"{verb} a tensor that requires a gradient")
        number, _ = tensors.setdefault(id(tensor), (len(tensors), tensor))
        facts.append((number, tensor.dtype, tensor.shape))
        return tensor

    def note(other: Any, is_container: bool) -> None:
        if is_container:
            facts.append((type(other), tuple(other) if type(other) is dict else _length(other)))
        elif isinstance(other, _SETTINGS):
            facts.append((type(other), repr(other)))
        elif isinstance(other, type):
            facts.append(other)
        else:
            raise _NotPlainError(f"{verb} a {type(other).__name__}, which a graph cannot hold")

    walk(value, take, note)
    if not tensors:
        raise _NotPlainError(f"{verb} no tensor")
    return [tensor for _, tensor in tensors.values()], tuple(facts)


def _length(container: object) -> int:
    return len(container) if isinstance(container, list | tuple) else 0


def _with_tensors(value: Any, tensors: list[torch.Tensor]) -> Any:
    remaining = iter(tensors)
    return replace_dense(value, lambda _: next(remaining))
