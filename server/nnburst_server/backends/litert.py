""".tflite models, with LiteRT. Every worker imports this file, so it imports no engine."""

import json
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nnburst_shared.contract.elements import STRING
from nnburst_shared.contract.errors import InvalidArgumentError
from nnburst_shared.contract.types import (
    UNKNOWN,
    Array,
    DeviceType,
    ExecutionConfig,
    Interface,
    PrepareOptions,
    Quantisation,
    TensorSpec,
)

from ..tensors import TensorHandle
from . import Backend, Binding, DeviceInfo, Environment, ModelFile, Program, import_extra

_DEFAULT_SIGNATURE = "serving_default"


class LiteRtBackend(Backend):
    def devices(self) -> Sequence[DeviceInfo]:
        return [DeviceInfo("cpu", DeviceType.CPU)]

    def supports(self, head: bytes) -> bool:
        return head[4:8] == b"TFL3"

    def prepare(
        self, file: ModelFile, device: str, options: PrepareOptions, environment: Environment
    ) -> Program:
        engine = import_extra("ai_edge_litert.interpreter", "tflite", file.label)
        content = Path(file.path).read_bytes()
        settings = {"num_threads": options.threads, **json.loads(options.options_json or "{}")}

        def new_runner() -> _Interpreter:
            return _Interpreter(
                engine.Interpreter(model_content=content, **settings), options.signature
            )

        try:
            first = new_runner()
        except (RuntimeError, TypeError, ValueError) as error:
            raise InvalidArgumentError(f"cannot load {file.label}: {error}") from None
        inputs, outputs = (
            tuple(_spec(name, details) for name, details in side.items())
            for side in (first.inputs, first.outputs)
        )
        has_state, operators = _inspect(content)
        program = _LiteRtProgram(Interface(inputs, outputs, has_state), new_runner)
        program.placement = {"cpu": operators}
        if not has_state:
            program.idle.append(first)
        return program


class _Interpreter:
    """An interpreter, for one call at a time. It copies, since LiteRT cannot run under a view."""

    def __init__(self, interpreter: Any, signature: str) -> None:
        self._interpreter = interpreter
        self._signed = None
        offered = sorted(interpreter.get_signature_list())
        if not signature and offered:
            signature = offered[0] if len(offered) == 1 else _DEFAULT_SIGNATURE
        if signature and signature not in offered:
            raise ValueError(f"it has no signature {signature!r}; choose one of {offered}")
        interpreter.allocate_tensors()
        if signature:
            self._signed = signed = interpreter.get_signature_runner(signature)
            self.inputs, self.outputs = signed.get_input_details(), signed.get_output_details()
        else:
            self.inputs = _by_name(interpreter.get_input_details())
            self.outputs = _by_name(interpreter.get_output_details())
        self._shapes = [tuple(details["shape"]) for details in self.inputs.values()]

    def run(self, feeds: Mapping[str, Array], wanted: Sequence[str]) -> list[Array]:
        if self._signed:
            results = self._signed(**feeds)
            return [results[name] for name in wanted]
        interpreter = self._interpreter
        if (shapes := [array.shape for array in feeds.values()]) != self._shapes:
            self._shapes = []  # In case it fails halfway.
            for name, array in feeds.items():
                interpreter.resize_tensor_input(self.inputs[name]["index"], array.shape)
            interpreter.allocate_tensors()
            self._shapes = shapes
        for name, array in feeds.items():
            interpreter.set_tensor(self.inputs[name]["index"], array)
        interpreter.invoke()
        return [interpreter.get_tensor(self.outputs[name]["index"]) for name in wanted]


class _LiteRtProgram(Program):
    """Has an interpreter for each concurrent call, or just one if the model has state."""

    def __init__(self, interface: Interface, new_runner: Callable[[], _Interpreter]) -> None:
        self.interface = interface
        self.idle: deque[_Interpreter] = deque()
        self._new_runner = new_runner
        self._in_order = threading.Lock() if interface.is_stateful else None

    def with_own_state(self) -> Program:
        return _LiteRtProgram(self.interface, self._new_runner)

    def reset(self) -> None:
        if self._in_order:
            with self._in_order:
                self.idle.clear()  # Only a new interpreter resets every kind of state.

    def bind(
        self,
        inputs: Mapping[str, TensorHandle],
        outputs: Mapping[str, TensorHandle | None],
        config: ExecutionConfig,
    ) -> Binding:
        return _LiteRtBinding(
            self, {name: handle.array for name, handle in inputs.items()}, list(outputs)
        )

    def run(self, feeds: Mapping[str, Array], wanted: Sequence[str]) -> list[Array]:
        if not self._in_order:
            return self._run(feeds, wanted)
        with self._in_order:
            return self._run(feeds, wanted)

    def _run(self, feeds: Mapping[str, Array], wanted: Sequence[str]) -> list[Array]:
        try:
            runner = self.idle.pop()
        except IndexError:
            runner = self._new_runner()
        try:
            return runner.run(feeds, wanted)
        except (RuntimeError, ValueError) as error:
            shapes = ", ".join(f"{name!r} {array.shape}" for name, array in feeds.items())
            raise InvalidArgumentError(f"the model failed on {shapes}: {error}") from None
        finally:
            self.idle.append(runner)


class _LiteRtBinding(Binding):
    def __init__(self, program: _LiteRtProgram, feeds: dict[str, Array], wanted: list[str]) -> None:
        self._program, self._feeds, self._wanted = program, feeds, wanted
        specs = *program.interface.inputs, *program.interface.outputs
        self._has_strings = any(spec.dtype.hasobject for spec in specs)

    def run(self) -> Sequence[Array] | None:
        results = self._program.run(self._feeds, self._wanted)
        if self._has_strings:
            decode = np.vectorize(bytes.decode, otypes=[STRING])
            return [decode(array) if array.dtype.hasobject else array for array in results]
        return results


def _by_name(tensors: Sequence[dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """Converters leave some names empty or equal; those get their position."""
    names = [details["name"] for details in tensors]
    return {
        name if name and names.count(name) == 1 else f"{name}:{position}": details
        for position, (name, details) in enumerate(zip(names, tensors, strict=True))
    }


def _spec(name: str, details: dict[str, Any]) -> TensorSpec:
    dtype, shape = np.dtype(details["dtype"]), tuple(details["shape_signature"].tolist())
    scale, zero_point = details["quantization"]
    return TensorSpec(
        name,
        STRING if dtype.kind == "S" else dtype,
        shape,
        # The format names no extents. By custom an open first one is the batch.
        tuple("batch" if (axis, n) == (0, UNKNOWN) else "" for axis, n in enumerate(shape)),
        quantisation=Quantisation(scale, zero_point) if scale else None,
    )


def _inspect(content: bytes) -> tuple[bool, int]:
    """Whether the model has state, and its number of operators."""
    from ai_edge_litert import schema_py_generated as schema

    model = schema.Model.GetRootAs(content)
    graphs = [model.Subgraphs(i) for i in range(model.SubgraphsLength())]
    codes = [model.OperatorCodes(i) for i in range(model.OperatorCodesLength())]
    has_state = any(
        code.BuiltinCode() == schema.BuiltinOperator.VAR_HANDLE for code in codes
    ) or any(g.Tensors(i).IsVariable() for g in graphs for i in range(g.TensorsLength()))
    return has_state, sum(graph.OperatorsLength() for graph in graphs)
