"""Runs a session: in place where it can, and with the engine's own outputs where it cannot."""

from collections.abc import Callable, Mapping, Sequence

import onnxruntime as ort

from nnburst_shared.contract.types import Array, ExecutionConfig, Interface

from ...tensors import TensorHandle
from .. import Binding, Program
from . import values
from .session import run_error


class BaseOnnxProgram(Program):
    """What a program has, whether it runs through the Python module or the C API."""

    def __init__(
        self, interface: Interface, placement: Mapping[str, int], compile: Callable[[], bytes]
    ) -> None:
        self._compile = compile
        self.placement = placement
        self.interface = interface
        self.output_dtypes = {spec.name: spec.dtype for spec in interface.outputs}
        self.declares_true_shapes = True

    def compile(self) -> bytes:
        return self._compile()


class OnnxProgram(BaseOnnxProgram):
    def __init__(
        self,
        session: ort.InferenceSession,
        interface: Interface,
        placement: Mapping[str, int],
        compile: Callable[[], bytes] = bytes,
    ) -> None:
        super().__init__(interface, placement, compile)
        self.session = session

    def bind(
        self,
        inputs: Mapping[str, TensorHandle],
        outputs: Mapping[str, TensorHandle | None],
        config: ExecutionConfig,
    ) -> Binding:
        feeds = {name: handle.array for name, handle in inputs.items()}
        targets = {name: handle.array for name, handle in outputs.items() if handle}
        if (
            self.declares_true_shapes
            and len(targets) == len(outputs)
            # The engine never writes an output that is just an input.
            and feeds.keys().isdisjoint(targets)
            and all(values.is_plain_memory(a.dtype) for a in (*feeds.values(), *targets.values()))
        ):
            return _InPlaceBinding(self, feeds, targets)
        return _AllocatingBinding(self, feeds, list(outputs))


class _AllocatingBinding(Binding):
    def __init__(self, program: OnnxProgram, feeds: dict[str, Array], wanted: list[str]) -> None:
        self._program = program
        self._feeds = feeds
        self._wanted = wanted
        self._dtypes = [program.output_dtypes[name] for name in wanted]
        self._foreign_inputs = [name for name in feeds if values.is_foreign(feeds[name].dtype)]
        self._has_foreign_output = any(map(values.is_foreign, self._dtypes))
        self._options = ort.RunOptions()
        self._options.log_severity_level = 4  # The caller gets the error; the log need not.
        # The Python wrapper checks what validation already has. For a run with RunOptions it also
        # raises and catches an exception, which costs more than ten small runs.
        self._engine = program.session._sess

    def run(self) -> Sequence[Array] | None:
        try:
            if self._has_foreign_output:
                return self._run_with_values()
            feeds = self._feeds
            if self._foreign_inputs:
                feeds = feeds | {n: values.to_value(feeds[n]) for n in self._foreign_inputs}
            results: list[Array] = self._engine.run(self._wanted, feeds, self._options)
        except Exception as error:
            raise run_error(error, self._feeds) from None
        return results

    def cancel(self) -> None:
        self._options.terminate = True

    def _run_with_values(self) -> list[Array]:
        feeds = {name: values.to_value(array) for name, array in self._feeds.items()}
        results = self._program.session.run_with_ort_values(self._wanted, feeds, self._options)
        return list(map(values.from_value, results, self._dtypes))


class _InPlaceBinding(_AllocatingBinding):
    def __init__(
        self, program: OnnxProgram, feeds: dict[str, Array], targets: dict[str, Array]
    ) -> None:
        super().__init__(program, feeds, list(targets))
        self._targets = targets  # The engine holds only their addresses.
        self._io = program.session.io_binding()
        for bind, arrays in (self._io.bind_input, feeds), (self._io.bind_output, targets):
            for name, array in arrays.items():
                bind(name, "cpu", 0, values.onnx_type(array.dtype), array.shape, array.ctypes.data)
        self._engine_io = self._io._iobinding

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
