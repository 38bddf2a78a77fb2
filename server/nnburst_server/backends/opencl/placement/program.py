"""A model whose nodes are divided between an accelerator and the CPU."""

import os
import re
import threading
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np
import onnx
import onnxruntime as ort
from onnx.external_data_helper import (
    ExternalDataInfo,
    load_external_data_for_model,
    uses_external_data,
)

from nnburst_shared.contract import shapes
from nnburst_shared.contract.elements import is_foreign
from nnburst_shared.contract.errors import MissedDeadlineError
from nnburst_shared.contract.types import Array, ExecutionConfig, Interface, PrepareOptions

from .... import onnx_outline
from ....tensors import TensorHandle, TensorInfo
from ... import Binding, Environment, ModelFile, Program, engine_options
from ...onnx_runtime import OnnxRuntimeBackend, follow_rows
from ...onnx_runtime.compiler import optimise
from ...onnx_runtime.interface import read_interface
from ...rows import RowAxes, RowFindings
from .graph import OnnxGraph, OnnxNode
from .partition import NodeGroup, partition
from .steps import Frame, Step, cpu_step

_LARGEST_WARM_UP = 1 << 24
# They mean something only to one session that has the whole model.
_OPTIONS_OF_A_WHOLE_SESSION = re.compile(
    "initializer|^register_|^set_|profil|^disabled_|^read_|denormal"
)


class Accelerator(Protocol):
    name: str

    def supports(self, node: OnnxNode, graph: OnnxGraph) -> bool: ...

    def step(self, run: NodeGroup, graph: OnnxGraph, for_host: set[str]) -> Step:
        """`for_host` names the values that the CPU reads."""

    def create_buffer(self, info: TensorInfo) -> TensorHandle | None: ...


def place(
    file: ModelFile, options: PrepareOptions, environment: Environment, accelerator: Accelerator
) -> Program:
    if any(map(_OPTIONS_OF_A_WHOLE_SESSION.search, engine_options(options))):
        return OnnxRuntimeBackend().prepare(file, "cpu", options, environment)
    outline = onnx_outline.read(file.path)
    graph, interface = _fold_constants(file, outline, options)
    if any(spec.value_type for spec in (*interface.inputs, *interface.outputs)):
        return OnnxRuntimeBackend().prepare(file, "cpu", options, environment)
    runs = [
        run for run in partition(graph, lambda n: accelerator.supports(n, graph)) if run.outputs
    ]
    if not any(run.on_accelerator for run in runs) or not _can_cross(runs, graph):
        whole = OnnxRuntimeBackend().prepare(file, "cpu", options, environment)
        whole.placement = {"cpu": len(graph.nodes)}
        return whole
    placement: Counter[str] = Counter()
    for run in runs:
        placement[accelerator.name if run.on_accelerator else "cpu"] += len(run.nodes)
    for_host = {name for run in runs if not run.on_accelerator for name in run.inputs}
    steps = [
        accelerator.step(run, graph, for_host)
        if run.on_accelerator
        else cpu_step(run, graph, environment.cpu, options)
        for run in runs
    ]
    program = _PlacedProgram(file, interface, steps, graph, accelerator)
    program.placement, program.is_irreplaceable = dict(placement), outline.is_seeded
    if len(runs) == 1:
        _warm_up(program, environment)
    return program


def _fold_constants(
    file: ModelFile, outline: onnx_outline.Outline, options: PrepareOptions
) -> tuple[OnnxGraph, Interface]:
    """The engine's basic level folds constants and uses only standard operators."""
    session, folded = optimise(file, options, graph_optimization_level="ORT_ENABLE_BASIC")
    interface = read_interface(session, outline, file)
    model = onnx.load_model_from_string(folded)
    # onnx's own reader refuses a file with two names, and the versions of a name share theirs.
    for tensor in filter(uses_external_data, model.graph.initializer):
        place = ExternalDataInfo(tensor)
        with open(os.path.join(file.folder, place.location), "rb") as weights:
            weights.seek(place.offset or 0)
            tensor.raw_data = weights.read(place.length or -1)
        tensor.ClearField("data_location")
        tensor.ClearField("external_data")
    load_external_data_for_model(model, file.folder)
    return OnnxGraph(
        onnx.shape_inference.infer_shapes(model), {spec.name for spec in interface.inputs}
    ), interface


def _can_cross(runs: Sequence[NodeGroup], graph: OnnxGraph) -> bool:
    """Whether every value between runs is one that the engine can hand to Python and take back."""
    for name in {name for run in runs for name in (*run.inputs, *run.outputs)}:
        if (dtype := graph.dtype(name)) is None:
            if name not in graph.types or not graph.types[name].HasField("sequence_type"):
                return False
        elif is_foreign(dtype):
            return False
    return True


def _warm_up(program: "_PlacedProgram", environment: Environment) -> None:
    """Builds the kernels now if the shapes are known, and not under a caller's timeout."""
    specs = [spec for spec in program.interface.inputs if not spec.optional]
    if all(
        spec.dtype == np.float32
        and shapes.is_known(spec.shape)
        and np.prod(spec.shape or ()) <= _LARGEST_WARM_UP
        for spec in specs
    ):
        zeros = {spec.name: np.zeros(spec.shape or (), spec.dtype) for spec in specs}
        environment.registry.acquire_memory()
        try:
            _PlacedBinding(program, zeros, {}, [s.name for s in program.interface.outputs]).run()
        finally:
            environment.registry.release_memory()
        environment.counters.bytes_imported = environment.counters.bytes_copied = 0


class _PlacedProgram(Program):
    def __init__(
        self,
        file: ModelFile,
        interface: Interface,
        steps: list[Step],
        graph: OnnxGraph,
        accelerator: Accelerator,
    ) -> None:
        self._file = file
        self._accelerator = accelerator
        self.interface = interface
        self.steps = steps
        self.one_at_a_time = threading.Lock()  # Its steps own their tensors.
        names = [spec.name for spec in (*interface.inputs, *interface.outputs)]
        self.defaults = {name: graph.array(name) for name in names if name in graph.initialisers}

    def bind(
        self,
        inputs: Mapping[str, TensorHandle],
        outputs: Mapping[str, TensorHandle | None],
        config: ExecutionConfig,
    ) -> Binding:
        feeds, buffers = _by_side(inputs)
        targets, buffer_targets = _by_side(outputs)
        return _PlacedBinding(self, feeds, targets, list(outputs), buffers, buffer_targets)

    def create_buffer(self, info: TensorInfo) -> TensorHandle | None:
        return self._accelerator.create_buffer(info)

    def follow_rows(self, axes: RowAxes) -> RowFindings:
        return follow_rows(self._file, self.interface, axes)


def _by_side(
    handles: Mapping[str, TensorHandle | None],
) -> tuple[dict[str, Array], dict[str, TensorHandle]]:
    """Arrays on the host, and driver buffers on the device."""
    return (
        {name: h.array for name, h in handles.items() if h and h.target == "cpu"},
        {name: h for name, h in handles.items() if h and h.target != "cpu"},
    )


class _PlacedBinding(Binding):
    def __init__(
        self,
        program: _PlacedProgram,
        feeds: dict[str, Array],
        targets: dict[str, Array],
        wanted: list[str],
        buffers: Mapping[str, TensorHandle] = {},
        buffer_targets: Mapping[str, TensorHandle] = {},
    ) -> None:
        self._buffers = buffers
        self._buffer_targets = buffer_targets
        self._lock = program.one_at_a_time
        self._feeds = {n: a for n, a in program.defaults.items() if n not in buffers} | feeds
        self._targets = targets
        self._wanted = wanted
        self._options = ort.RunOptions()
        self._options.log_severity_level = 4
        # Only the steps that the wanted outputs need, each with the values that it is last to read.
        self._steps: list[tuple[Step, set[str]]] = []
        needed = set(wanted)
        for step in reversed(program.steps):
            if not needed.isdisjoint(step.outputs):
                self._steps.insert(0, (step, set(step.inputs) - needed))
                needed.update(step.inputs)
        on_host = {name for step, _ in self._steps for name in step.host_inputs}.union(wanted)
        self._to_fetch = on_host.intersection(buffers)

    def run(self) -> Sequence[Array] | None:
        feeds = self._feeds | {name: self._buffers[name].fetch() for name in self._to_fetch}
        frame = Frame(
            feeds, self._targets, self._options, self._buffer_targets, dict(self._buffers)
        )
        with self._lock:
            for step, spent in self._steps:
                if self._options.terminate:
                    raise MissedDeadlineError("the execution was cancelled")
                step.execute(frame)
                for name in spent:
                    frame.forget(name)
        # A result that is not on the host went straight to its driver buffer.
        if all(frame.on_host.get(name) is self._targets.get(name) for name in self._wanted):
            return None
        return [
            frame.on_host[name] if name in frame.on_host else self._buffer_targets[name].fetch()
            for name in self._wanted
        ]

    def cancel(self) -> None:
        self._options.terminate = True
