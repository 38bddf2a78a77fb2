"""Runs a session: in place where it can, and with the engine's own outputs where it cannot."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext

import numpy as np
import onnxruntime as ort

from nnburst_shared.contract.elements import is_foreign
from nnburst_shared.contract.structures import decode_structure, encode_structure
from nnburst_shared.contract.types import Array, ExecutionConfig, Interface
from nnburst_shared.system.raw_tensors import is_plain_memory, onnx_type

from ...tensors import TensorHandle
from .. import Binding, Program
from ..capture_gate import gate
from ..rows import RowAxes, RowFindings
from ..runner import Runner, RunnerOutputs
from . import arena, values
from .denormals import flushing_denormals
from .device_runner import DeviceRunner
from .session import CPU_PROVIDER, run_error, without_wrapper
from .settings import run_settings


class BaseOnnxProgram(Program):
    """What a program has, whether it runs through the Python module or the C API."""

    def __init__(self, interface: Interface) -> None:
        self.interface = interface
        self.output_dtypes = {spec.name: spec.dtype for spec in interface.outputs}
        self.declares_true_shapes = True
        self.compiler: Callable[[], bytes] = bytes
        self.row_follower: Callable[[RowAxes], RowFindings] = lambda axes: RowFindings()

    def compile(self) -> bytes:
        return self.compiler()

    def follow_rows(self, axes: RowAxes) -> RowFindings:
        return self.row_follower(axes)


class OnnxProgram(BaseOnnxProgram):
    def __init__(
        self, session: ort.InferenceSession, interface: Interface, flushes_denormals: bool
    ) -> None:
        super().__init__(interface)
        self.session, self.engine = session, without_wrapper(session)
        self.flushes_denormals = flushes_denormals
        self.structures = {s.name for s in (*interface.inputs, *interface.outputs) if s.value_type}
        # Another provider may copy an input to its device as it is bound, and never again.
        self._reads_inputs_in_place = session.get_providers() == [CPU_PROVIDER]
        self.gate = nullcontext() if self._reads_inputs_in_place else gate
        self.state_device: tuple[str, int] | None = None

    def runner(
        self, inputs: Sequence[str], outputs: RunnerOutputs, config: ExecutionConfig
    ) -> Runner | None:
        specs = *self.interface.inputs, *self.interface.outputs
        is_plain = not any(spec.dtype.hasobject or is_foreign(spec.dtype) for spec in specs)
        if self.state_device and is_plain and not self.flushes_denormals:
            return DeviceRunner(self.session, self.state_device, outputs, config)
        return _Runner(self, outputs, config)

    def release_memory(self) -> None:
        with self.gate:
            arena.shrink_session(self.session, self.engine, self.interface.outputs[0].name)

    def call_engine(self, function: str) -> object:
        if function in ("end_profiling", "get_tuning_results"):
            return getattr(self.session, function)()
        if function == "get_provider_graph_assignment_info":
            return [
                (
                    part.ep_name,
                    [(node.name, node.domain, node.op_type) for node in part.get_nodes()],
                )
                for part in self.session.get_provider_graph_assignment_info()
            ]
        return super().call_engine(function)

    def bind(
        self,
        inputs: Mapping[str, TensorHandle],
        outputs: Mapping[str, TensorHandle | None],
        config: ExecutionConfig,
    ) -> Binding:
        feeds = {name: handle.array for name, handle in inputs.items()}
        if self.flushes_denormals:
            return _FlushingBinding(self, feeds, list(outputs), config)
        targets = {name: handle.array for name, handle in outputs.items() if handle}
        if (
            self._reads_inputs_in_place
            and self.declares_true_shapes
            and len(targets) == len(outputs)
            # The engine never writes an output that is just an input.
            and feeds.keys().isdisjoint(targets)
            and all(is_plain_memory(a.dtype) for a in (*feeds.values(), *targets.values()))
        ):
            return _InPlaceBinding(self, feeds, targets, config)
        return _AllocatingBinding(self, feeds, list(outputs), config)


class _AllocatingBinding(Binding):
    def __init__(
        self,
        program: OnnxProgram,
        feeds: dict[str, Array],
        wanted: list[str],
        config: ExecutionConfig,
    ) -> None:
        self._program = program
        self.feed(feeds)
        self._wanted = wanted
        self._dtypes = [program.output_dtypes[name] for name in wanted]
        self._has_foreign_output = any(map(is_foreign, self._dtypes))
        self._options, _ = run_settings(config)
        self._engine = program.engine

    def feed(self, feeds: dict[str, Array]) -> None:
        self._feeds = feeds
        self._foreign_inputs = [name for name in feeds if is_foreign(feeds[name].dtype)]

    def run(self) -> Sequence[Array] | None:
        feeds, structures = self._feeds, self._program.structures
        if structures:
            feeds = {n: decode_structure(n, a) if n in structures else a for n, a in feeds.items()}
        try:
            if self._has_foreign_output:
                return self._run_with_values()
            if self._foreign_inputs:
                feeds = feeds | {n: values.to_value(feeds[n]) for n in self._foreign_inputs}
            with self._program.gate:
                results: list[Array] = self._engine.run(self._wanted, feeds, self._options)
        except Exception as error:
            raise run_error(error, feeds) from None
        if structures:
            named = zip(self._wanted, results, strict=True)
            return [encode_structure(n, value) if n in structures else value for n, value in named]
        return results

    def cancel(self) -> None:
        self._options.terminate = True

    def _run_with_values(self) -> list[Array]:
        feeds = {name: values.to_value(array) for name, array in self._feeds.items()}
        with self._program.gate:
            results = self._program.session.run_with_ort_values(self._wanted, feeds, self._options)
        return list(map(values.from_value, results, self._dtypes))


class _Runner(Runner):
    def __init__(
        self, program: OnnxProgram, outputs: RunnerOutputs, config: ExecutionConfig
    ) -> None:
        self._asked = outputs.read + outputs.kept
        self._wanted = list(dict.fromkeys(self._asked))
        kind = _FlushingBinding if program.flushes_denormals else _AllocatingBinding
        self._binding = kind(program, {}, self._wanted, config)

    def run(self, feeds: Mapping[str, Array]) -> Sequence[Array]:
        self._binding.feed({name: np.asarray(array, order="C") for name, array in feeds.items()})
        try:
            results = dict(zip(self._wanted, self._binding.run() or (), strict=True))
        finally:
            self._binding.feed({})
        return [results[name] for name in self._asked]

    def cancel(self) -> None:
        self._binding.cancel()


class _FlushingBinding(_AllocatingBinding):
    def run(self) -> Sequence[Array] | None:
        with flushing_denormals():
            return super().run()


class _InPlaceBinding(_AllocatingBinding):
    def __init__(
        self,
        program: OnnxProgram,
        feeds: dict[str, Array],
        targets: dict[str, Array],
        config: ExecutionConfig,
    ) -> None:
        super().__init__(program, feeds, list(targets), config)
        self._targets = targets  # The engine holds only their addresses.
        self._io = program.session.io_binding()
        for bind, arrays in (self._io.bind_input, feeds), (self._io.bind_output, targets):
            for name, array in arrays.items():
                bind(name, "cpu", 0, onnx_type(array.dtype), array.shape, array.ctypes.data)
        is_wrapped = self._engine is program.session
        self._engine_io = self._io if is_wrapped else getattr(self._io, "_iobinding", None)

    def run(self) -> Sequence[Array] | None:
        if self._program.declares_true_shapes:
            try:
                self._engine.run_with_iobinding(self._engine_io, self._options)
                return None
            except Exception:
                pass  # A real failure, or an output that is not as declared. The next run tells.
        results = super().run()
        self._program.declares_true_shapes = False
        return results
