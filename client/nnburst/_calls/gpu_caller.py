"""Runs a model on large tensors on its GPU, through driver buffers in the caller's memory."""

import sys
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from nnburst_shared.contract import shapes
from nnburst_shared.contract.elements import byte_size
from nnburst_shared.contract.errors import (
    DeadObjectError,
    DeviceUnavailableError,
    InvalidArgumentError,
)
from nnburst_shared.contract.types import Shape, TensorSpec
from nnburst_shared.objects.tensors import tensor_of
from nnburst_shared.system import forking
from nnburst_shared.system.gpu_sharing import (
    LEAST_BYTES,
    GpuMemory,
    Retrying,
    aligned,
    create_memory,
)

from .. import hal
from .resilient_model import ResilientPreparedModel

_MOST_LAYOUTS, _MOST_KNOWN_SHAPES, _MOST_IDLE = 8, 256, 4


class _Layout(NamedTuple):
    execution: hal.Execution
    inputs: list[Any]
    outputs: list[Any]


class _Lane:
    """For one call at a time."""

    def __init__(self, prepared: hal.PreparedModel, deadline: int | None) -> None:
        self.prepared = prepared
        self.burst = prepared.configure_execution_burst(deadline=deadline)
        self.memory: GpuMemory | None = None
        self.layouts: dict[Hashable, _Layout] = {}


class GpuCaller:
    """Whatever it cannot do goes through the host, which also recovers and words the errors."""

    def __init__(self, model: ResilientPreparedModel) -> None:
        self._model = model
        self._sharing = Retrying()
        self._output_shapes: dict[Hashable, list[Shape] | None] = {}
        """As the host's way has shown them. None if they have proved to vary."""
        self._idle: list[_Lane] = []
        model.dependants.add(self)
        forking.watch(self)

    def learn(self, feeds: Mapping[str, Any], results: Mapping[str, Any]) -> None:
        if len(self._output_shapes) >= _MOST_KNOWN_SHAPES:
            self._output_shapes.clear()
        found = [getattr(result, "shape", ()) for result in results.values()]
        self._output_shapes.setdefault(_key(feeds, tuple(results)), found)

    def plan(self, feeds: Mapping[str, Any], wanted: tuple[str, ...]) -> list[Shape] | None:
        """The outputs' shapes, if the call is one for `run`."""
        prepared = self._model.current
        if not (self._sharing.may_try and prepared) or prepared.is_stateful:
            return None
        specs = {spec.name: spec for spec in prepared.outputs}
        inputs = [spec for spec in prepared.inputs if spec.name in feeds]
        if len(inputs) < len(feeds) or specs.keys() < {*wanted, *specs}:
            return None
        given = [(spec, tuple(getattr(feeds[spec.name], "shape", ()))) for spec in inputs]
        extents = shapes.named_extents(given)
        predicted = [shapes.predict(specs[name], extents) for name in wanted]
        found = self._output_shapes.get(_key(feeds, wanted), predicted)
        if found is None or len(known := [shape for shape in found if shape is not None]) < len(
            found
        ):
            return None
        tensors = [*given, *zip(map(specs.__getitem__, wanted), known, strict=True)]
        sizes = [0 if s.dtype.hasobject else byte_size(s.dtype, shape) for s, shape in tensors]
        return known if all(sizes) and sum(sizes) >= LEAST_BYTES else None

    def run(
        self,
        feeds: Mapping[str, Any],
        wanted: Mapping[str, Shape],
        gpu: int,
        deadline: int | None,
    ) -> tuple[dict[str, Any], int] | None:
        """Returns the results, and the version that gave them."""
        key = _key(feeds, tuple(wanted))
        try:
            lane = self._take_lane(deadline)
            if not (lane.memory and lane.memory.gpu == gpu and (layout := lane.layouts.get(key))):
                layout = self._lay_out(lane, key, feeds, wanted, gpu, deadline)
            assert lane.memory
            for target, value in zip(layout.inputs, feeds.values(), strict=True):
                target.copy_(value.detach() if hasattr(value, "detach") else tensor_of(value))
            lane.memory.await_copies()
            found = layout.execution.compute(deadline).output_shapes
        except DeadObjectError:
            return None
        except DeviceUnavailableError:
            self._sharing.note_failure()
            return None
        except InvalidArgumentError:
            self._output_shapes[key] = None
            return None
        assert all(shape.is_sufficient for shape in found)
        results = {
            name: output.clone() for name, output in zip(wanted, layout.outputs, strict=True)
        }
        lane.memory.await_copies()
        version = lane.burst.model_version
        if len(self._idle) < _MOST_IDLE and not self._model.closed:
            self._idle.append(lane)
        return results, version

    def close(self, reason: str = "") -> None:
        self._idle.clear()

    _after_fork = close

    def _take_lane(self, deadline: int | None) -> _Lane:
        prepared = self._model.prepared(deadline)
        while True:
            try:
                if (lane := self._idle.pop()).prepared is prepared:
                    return lane
            except IndexError:
                return _Lane(prepared, deadline)

    def _lay_out(
        self,
        lane: _Lane,
        key: Hashable,
        feeds: Mapping[str, Any],
        wanted: Mapping[str, Shape],
        gpu: int,
        deadline: int | None,
    ) -> _Layout:
        prepared, device = lane.prepared, self._model.device
        given = {name: tuple(value.shape) for name, value in feeds.items()}
        sides = [_placed(prepared.inputs, given), _placed(prepared.outputs, wanted)]
        sizes = [aligned(byte_size(s.dtype, shape)) for side in sides for _, s, shape in side]
        if not (memory := lane.memory) or memory.gpu != gpu or memory.size < sum(sizes):
            lane.layouts.clear()
            lane.memory = memory = create_memory(gpu, sum(sizes) + sum(sizes) // 8)
        elif len(lane.layouts) >= _MOST_LAYOUTS:
            del lane.layouts[next(iter(lane.layouts))]
        inputs: list[hal.Buffer | None] = [None] * len(prepared.inputs)
        outputs: list[hal.Buffer | None] = [None] * len(prepared.outputs)
        views: list[Any] = []
        for side, buffers in zip(sides, (inputs, outputs), strict=True):
            for position, spec, shape in side:
                offset, role = sum(sizes[: len(views)]), [hal.Role(prepared, position)]
                read, written = (role, []) if buffers is inputs else ([], role)
                place = memory.handle, memory.uuid, offset
                buffers[position] = device.allocate(
                    read, written, shape, gpu_memory=place, deadline=deadline
                )
                views.append(
                    memory.view(offset, getattr(sys.modules["torch"], spec.dtype.name), shape)
                )
        execution = lane.burst.create_reusable_execution(hal.Request(inputs, outputs))
        lane.layouts[key] = layout = _Layout(execution, views[: len(feeds)], views[len(feeds) :])
        return layout


def _key(feeds: Mapping[str, Any], wanted: tuple[str, ...]) -> Hashable:
    return wanted, *((name, *getattr(value, "shape", ())) for name, value in feeds.items())


def _placed(
    specs: Sequence[TensorSpec], given: Mapping[str, Shape]
) -> list[tuple[int, TensorSpec, Shape]]:
    """Each with its position, in the order in which they are given."""
    positions = {spec.name: position for position, spec in enumerate(specs)}
    if missing := given.keys() - positions.keys():
        raise DeadObjectError(f"a new version has no tensor {min(missing)!r}")
    return [(positions[name], specs[positions[name]], shape) for name, shape in given.items()]
