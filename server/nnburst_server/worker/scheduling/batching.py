"""Which requests can run as one batch, and how."""

import weakref
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from nnburst_shared.channel.mailbox import RUN, RUN_ALONE
from nnburst_shared.contract import shapes
from nnburst_shared.contract.errors import InvalidArgumentError
from nnburst_shared.contract.types import UNKNOWN, Array, Interface

from ...backends import Binding
from ...tensors import HOST, TensorHandle, TensorInfo
from ..channel import Call
from ..model import WorkerModel
from ..request import BoundRequest

_MOST_STAGINGS = 64
_MOST_STAGED_BYTES = 256 << 20


def check_batchable(interface: Interface, label: str) -> None:
    def refusal(reason: str) -> InvalidArgumentError:
        return InvalidArgumentError(f"{label} cannot be batched: {reason}; leave max_batch at 1")

    required = [spec for spec in interface.inputs if not spec.optional]
    if interface.is_stateful or not required:
        raise refusal("it has state" if required else "it has no inputs")
    for spec in *required, *interface.outputs:
        if spec.shape is not None and spec.shape[:1] != (UNKNOWN,):
            raise refusal(f"the first extent of {spec.name!r} {shapes.describe(spec)} is not open")


class BatchKey(NamedTuple):
    """Requests of one kind can share a batch."""

    kind: Hashable
    rows: int


def batch_key(request: BoundRequest, interface: Interface) -> BatchKey | None:
    inputs = {name: handle.info.shape for name, handle in request.inputs.items()}
    first_extents = {shape[:1] for shape in inputs.values()}
    overrides = any(spec.optional and spec.name in inputs for spec in interface.inputs)
    runs_alone = request.measure or request.uses_buffers or overrides
    if runs_alone or len(first_extents) != 1 or () in first_extents:
        return None
    rest = tuple(shape[1:] for shape in inputs.values())
    return BatchKey(
        (rest, tuple(request.output_names), request.invocation.config), *first_extents.pop()
    )


class Batches:
    """Prepares and answers the calls of models that batch."""

    def __init__(self) -> None:
        self._keys: weakref.WeakKeyDictionary[BoundRequest, BatchKey | None] = (
            weakref.WeakKeyDictionary()
        )
        self._idle_runners: dict[int, list[BatchRunner]] = {}

    def prepare(self, call: Call) -> bool:
        """Finds which batches a call fits. Returns False if the call has been answered instead."""
        channel = call.channel
        if call.mode != RUN:
            return True
        if not channel.bind(call) or not (request := call.request):
            return False
        channel.mark_started(False)
        program = channel.burst.model.program
        if program.joins_own_calls:
            call.batch_kind, call.rows = request.binding.batch_key() or (None, 0)
            return True
        if request not in self._keys:
            self._keys[request] = batch_key(request, program.interface)
        call.batch_kind, call.rows = self._keys[request] or (None, 0)
        return True

    def answer(self, batch: Sequence[Call], began: float) -> None:
        model = batch[0].channel.burst.model
        for call in batch:
            call.channel.mark_started(True)
        ready = {
            call: request
            for call in batch
            if (request := call.request) and call.channel.burst.is_ready(request, call.deadline)
        }
        results: Mapping[Call, list[Array] | None] = {}
        if len(ready) > 1 and model.program.joins_own_calls:
            with suppress(Exception):
                if model.program.run_together([request.binding for request in ready.values()]):
                    results = dict.fromkeys(ready)
        elif len(ready) > 1:
            idle = self._idle_runners.setdefault(model.number, [])
            try:
                runner = idle.pop()
            except IndexError:
                runner = BatchRunner(model)
            # If the batch fails, each call runs by itself, so that only a bad one gets an error.
            with suppress(Exception):
                keys = [BatchKey(call.batch_kind, call.rows) for call in ready]
                results = dict(zip(ready, runner.run(list(ready.values()), keys), strict=True))
            idle.append(runner)
        sizes = model.counters.batch_sizes
        for size in (
            [len(results)] if results else [1 for call in batch if call.mode in (RUN, RUN_ALONE)]
        ):
            sizes[size] = sizes.get(size, 0) + 1
        for call in batch:
            call.channel.answer(call, began, results.get(call))

    def forget(self, model: int) -> None:
        self._idle_runners.pop(model, None)


class BatchRunner:
    """Runs requests as one, for one batch at a time."""

    def __init__(self, model: WorkerModel) -> None:
        self._model = model
        self._stagings: dict[BatchKey, tuple[dict[str, TensorHandle], Binding]] = {}
        self._staged_bytes = 0

    def run(self, requests: Sequence[BoundRequest], keys: Sequence[BatchKey]) -> list[list[Array]]:
        """Each request's outputs."""
        whole = BatchKey(keys[0].kind, sum(key.rows for key in keys))
        outputs = self._model.program.run_batch([request.binding for request in requests])
        outputs = outputs or self._run_staged(requests, whole)
        if any(array.shape[:1] != (whole.rows,) for array in outputs):
            raise InvalidArgumentError("the model's outputs do not have its inputs' rows")
        results, start = [], 0
        for key in keys:
            results.append([array[start : start + key.rows] for array in outputs])
            start += key.rows
        return results

    def _run_staged(self, requests: Sequence[BoundRequest], whole: BatchKey) -> Sequence[Array]:
        inputs, binding = self._stagings.get(whole) or self._stage(requests[0], whole)
        for name, handle in inputs.items():
            np.concatenate([request.inputs[name].array for request in requests], out=handle.array)
            self._model.counters.bytes_copied += handle.info.nbytes
        # Copied, since an output may be a view of the staging, and a burst may keep its rows.
        return [array if array.flags.owndata else array.copy() for array in binding.run() or ()]

    def _stage(
        self, like: BoundRequest, whole: BatchKey
    ) -> tuple[dict[str, TensorHandle], Binding]:
        if len(self._stagings) >= _MOST_STAGINGS or self._staged_bytes > _MOST_STAGED_BYTES:
            self._stagings, self._staged_bytes = {}, 0
        _, factory = self._model.registry.edge(HOST, HOST)
        inputs = {}
        for name, (dtype, shape) in ((n, handle.info) for n, handle in like.inputs.items()):
            inputs[name] = TensorHandle(factory, TensorInfo(dtype, (whole.rows, *shape[1:])))
            inputs[name].allocate()
            self._staged_bytes += inputs[name].info.nbytes
        outputs = dict.fromkeys(like.output_names)
        self._stagings[whole] = (
            inputs,
            self._model.program.bind(inputs, outputs, like.invocation.config),
        )
        return self._stagings[whole]
