"""A HAL graph as a Program, on any device that runs ONNX."""

import json
import math
import weakref
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from nnburst_shared.contract.errors import InvalidArgumentError
from nnburst_shared.contract.types import (
    Array,
    ExecutionConfig,
    Interface,
    PrepareOptions,
    Quantisation,
    TensorSpec,
)
from nnburst_shared.graph import wire
from nnburst_shared.graph.types import DTYPES, QUANTISED_TYPES, declared_shape
from nnburst_shared.graph.validation import MAIN, NEVER, check_model
from nnburst_shared.system.weak_bag import WeakBag

from ...native import NativeCall
from ...statistics.counters import Counters
from ...system.memory_file import MemoryFile
from ...tensors import TensorHandle, TensorInfo
from .. import Binding, Environment, Load, ModelFile, Program, RowAxes, RowFindings
from .graph import LoweringGraph
from .rows import follow_rows
from .segment import GraphSegment, Lowered, cut, lower_declared, value_name
from .steps import LoweredStep, Routine, RunState, Step, single_step

PrepareOnnx = Callable[[ModelFile, PrepareOptions], Program]

# The engine would replace quantised steps with kernels that round and saturate otherwise.
_ENGINE_OPTIONS = {"session.disable_quant_qdq": True, "session.disable_double_qdq_remover": True}
_LEAST_WORK_FOR_THREADS = 1 << 16


def needed_levels(file: ModelFile) -> list[int]:
    """The feature level of each main operation. Raises if the graph, or a shape in it, is wrong."""
    model = wire.unpack(Path(file.path).read_bytes())
    checked = check_model(model)
    if NEVER not in checked[MAIN].levels:
        for subgraph in checked.values():
            graph = LoweringGraph(model, subgraph)
            lower_declared(graph, cut(graph))
    return checked[MAIN].levels


class GraphProgram(Program):
    def __init__(
        self,
        file: ModelFile,
        options: PrepareOptions,
        environment: Environment,
        prepare_onnx: PrepareOnnx,
    ) -> None:
        model = wire.unpack(Path(file.path).read_bytes())
        checked = check_model(model)
        self._engine = engine = _Engine(file.label, options, environment.counters, prepare_onnx)
        routines: dict[int, Routine] = {}
        self._only_step: LoweredStep | None = None
        """Set if the graph lowers whole, once its inputs' shapes are known."""
        self._whole: Program | None = None
        """Set if they are known now."""
        for index, subgraph in checked.items():
            graph = LoweringGraph(model, subgraph)
            segments = cut(graph)
            ready = lower_declared(graph, segments)
            is_one = index == MAIN and len(segments) == 1 and not segments[0].parameters
            steps: list[Step] = []
            for position, segment in enumerate(segments):
                if not segment.is_lowered:
                    steps.append(single_step(graph, segment, routines, environment.cpu))
                    engine.count(segment, {"cpu": 1})
                    continue
                steps.append(step := LoweredStep(graph, segment, engine.prepare))
                lowered = ready.get(position)
                variant = lowered and step.add(lowered, file.compiled if is_one else b"")
                if is_one:
                    self._only_step, self._whole = step, variant.program if variant else None
            routines[index] = Routine(graph, steps)
        self._main = routines[MAIN]
        self.placement = environment.counters.placement
        self.interface = _interface(self._main.graph, max(checked[MAIN].levels))
        inputs, outputs, *_ = self.interface
        self._input_of = {s.name: i for s, i in zip(inputs, self._main.graph.inputs, strict=True)}
        self._output_of = {
            s.name: i for s, i in zip(outputs, self._main.graph.outputs, strict=True)
        }

    def bind(
        self,
        inputs: Mapping[str, TensorHandle],
        outputs: Mapping[str, TensorHandle | None],
        config: ExecutionConfig,
    ) -> Binding:
        given = {self._input_of[name]: handle for name, handle in inputs.items()}
        wanted = {self._output_of[name]: handle for name, handle in outputs.items()}
        if not (step := self._only_step):
            feeds = {index: handle.array for index, handle in given.items()}
            return _StepwiseBinding(self._main, feeds, list(wanted), config)
        variant = step.variant(
            {i: given[i].info.shape for i in step.segment.reads if i in given}, {}
        )
        binding = variant.program.bind(
            {
                value_name(index): handle
                for index, handle in given.items()
                if index in variant.inputs
            },
            {
                value_name(i): handle if handle and handle.info.shape == variant.shapes[i] else None
                for i, handle in wanted.items()
            },
            config,
        )
        if given.keys() != set(variant.inputs):
            return _WholeBinding(binding, None)
        return _WholeBinding(binding, partial(self._in_own_names, inputs))

    def follow_load(self, load: Load) -> None:
        self._engine.follow_load(load)

    def release_memory(self) -> None:
        self._engine.release_memory()

    def _in_own_names(self, given: Mapping[str, TensorHandle], lowered: Interface) -> Interface:
        """The graph's interface, with the shapes of one of its lowered variants."""
        shapes = {spec.name: spec.shape for spec in lowered.outputs}
        inputs, outputs, *_ = self.interface
        return Interface(
            tuple(
                replace(s, shape=given[s.name].info.shape) if s.name in given else s for s in inputs
            ),
            tuple(
                replace(s, shape=shapes.get(value_name(self._output_of[s.name]))) for s in outputs
            ),
        )

    def create_buffer(self, info: TensorInfo) -> TensorHandle | None:
        return self._whole.create_buffer(info) if self._whole else None

    def follow_rows(self, axes: RowAxes) -> RowFindings:
        graph = self._main.graph
        inputs = zip(graph.inputs, self.interface.inputs, strict=True)
        with_rows = {at: axes.inputs[s.name] for at, s in inputs if s.name in axes.inputs}
        return follow_rows(graph, with_rows, {at: name for name, at in self._output_of.items()})

    def compile(self) -> bytes:
        return self._whole.compile() if self._whole else b""


class _Engine:
    """Prepares lowered segments, and keeps count of where their nodes run."""

    def __init__(
        self, label: str, options: PrepareOptions, counters: Counters, prepare_onnx: PrepareOnnx
    ) -> None:
        if options.data_path:
            raise InvalidArgumentError(f"{label} has no initialisers that options could replace")
        engine_options = _ENGINE_OPTIONS | json.loads(options.options_json or "{}")
        self._options = replace(options, options_json=json.dumps(engine_options))
        self._label = label
        self._counters = counters
        self._prepare_onnx = prepare_onnx
        self._placements: dict[int, Counter[str]] = {}
        # A program compiles from its file.
        self._files: weakref.WeakKeyDictionary[Program, MemoryFile] = weakref.WeakKeyDictionary()
        self._total: Counter[str] = Counter()
        self._with_threads: WeakBag[Program] = WeakBag()

    def prepare(self, segment: GraphSegment, lowered: Lowered, compiled: bytes) -> Program:
        options = self._options
        sizes = map(math.prod, (*lowered.given.values(), *lowered.shapes.values()))
        if is_small := len(lowered.onnx) + sum(sizes) < _LEAST_WORK_FOR_THREADS:
            options = replace(options, threads=1)  # Or each variant starts threads of its own.
        file = MemoryFile(lowered.onnx)
        program = self._prepare_onnx(ModelFile(file.path, self._label, compiled=compiled), options)
        self._files[program] = file
        if not is_small:
            self._with_threads.add(program)
        self.count(segment, program.placement)
        return program

    def follow_load(self, load: Load) -> None:
        for program in self._with_threads:
            program.follow_load(load)

    def release_memory(self) -> None:
        for program in self._with_threads:  # The others are small.
            program.release_memory()

    def count(self, segment: GraphSegment, placement: Mapping[str, int]) -> None:
        """A segment counts as its latest variant does."""
        self._total -= self._placements.get(id(segment), Counter())
        self._total += Counter(placement)
        self._placements[id(segment)] = Counter(placement)
        self._counters.placement = dict(self._total)


class _WholeBinding(Binding):
    """Runs a graph that has been lowered whole. `rename` is None if that left out an input."""

    def __init__(self, lowered: Binding, rename: Callable[[Interface], Interface] | None) -> None:
        self._lowered = lowered
        self._rename = rename

    def run(self) -> Sequence[Array] | None:
        return self._lowered.run()

    def cancel(self) -> None:
        self._lowered.cancel()

    def native_call(self) -> NativeCall | None:
        if not self._rename or not (call := self._lowered.native_call()):
            return None
        # A variant has fixed shapes, so it cannot take a batch.
        return call._replace(interface=self._rename(call.interface), batch_engine=None)


class _StepwiseBinding(Binding):
    def __init__(
        self, routine: Routine, feeds: dict[int, Array], wanted: list[int], config: ExecutionConfig
    ) -> None:
        self._routine = routine
        self._feeds = feeds
        self._wanted = wanted
        self._run = RunState(config)

    def run(self) -> Sequence[Array]:
        self._routine.execute(values := dict(self._feeds), self._run)
        return [values[index] for index in self._wanted]

    def cancel(self) -> None:
        self._run.is_cancelled = True
        if binding := self._run.binding:
            binding.cancel()


def _interface(graph: LoweringGraph, level: int) -> Interface:
    optional = graph.optional_inputs()

    def specs(role: str, indexes: Sequence[int]) -> tuple[TensorSpec, ...]:
        found: dict[str, TensorSpec] = {}
        for position, index in enumerate(indexes):
            operand = graph.operands[index]
            name = operand.name or f"{role}_{position}"
            if name in found or operand.type not in DTYPES:
                raise InvalidArgumentError(
                    f"operand {index}: an {role} needs a name of its own, and a type of the HAL's"
                )
            has_scale = operand.type in QUANTISED_TYPES and not operand.channel_scales
            found[name] = TensorSpec(
                name,
                DTYPES[operand.type],
                declared_shape(operand),
                optional=index in optional,
                quantisation=Quantisation(operand.scale, operand.zero_point) if has_scale else None,
            )
        return tuple(found.values())

    return Interface(specs("input", graph.inputs), specs("output", graph.outputs), False, level)
