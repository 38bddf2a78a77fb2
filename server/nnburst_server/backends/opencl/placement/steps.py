"""A step carries out one run of nodes. These are the CPU's."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import onnx
import onnxruntime as ort
from onnx import helper

from nnburst_shared.contract.types import Array, PrepareOptions

from ....contexts.cpu import CpuContext
from ....tensors import TensorHandle, TensorInfo
from ...onnx_runtime.session import create_partial_session, run_error
from .activations import activation_of, takes_activation
from .graph import OnnxGraph
from .partition import NodeGroup


@dataclass
class Frame:
    """The values of one execution."""

    on_host: dict[str, Any]
    targets: Mapping[str, Array]
    """Where the caller wants outputs."""
    options: ort.RunOptions
    buffer_targets: Mapping[str, TensorHandle] = field(default_factory=dict)
    """The same, for driver buffers on the device."""
    on_device: dict[str, TensorHandle] = field(default_factory=dict)
    scratch: dict[str, TensorHandle] = field(default_factory=dict)

    def host_output(self, name: str, info: TensorInfo, cpu: CpuContext) -> Array:
        """Room on the host for a value: the caller's own, if it has the right shape."""
        target = self.targets.get(name)
        if target is None or target.shape != info.shape:
            self.scratch[name] = cpu.create_tensor(info)
            target = self.scratch[name].array
        self.on_host[name] = target
        return target

    def forget(self, name: str) -> None:
        self.on_host.pop(name, None)
        self.on_device.pop(name, None)
        if tensor := self.scratch.pop(name, None):
            tensor.mark_unused()
            tensor.release_if_unused()


class Step(ABC):
    def __init__(self, run: NodeGroup) -> None:
        self.inputs = self.host_inputs = run.inputs
        self.outputs = run.outputs

    @abstractmethod
    def execute(self, frame: Frame) -> None: ...


def cpu_step(run: NodeGroup, graph: OnnxGraph, cpu: CpuContext, options: PrepareOptions) -> Step:
    [node, *others] = run.nodes
    if not others and run.inputs == [node.input(0)] and takes_activation(cpu, node, graph):
        return _ActivationStep(run, graph, cpu)
    return _EngineStep(run, graph, options)


class _ActivationStep(Step):
    """A lone activation needs no session."""

    def __init__(self, run: NodeGroup, graph: OnnxGraph, cpu: CpuContext) -> None:
        super().__init__(run)
        activation = activation_of(run.nodes[0], graph)
        assert activation
        self._activation, self._cpu, self._queue = activation, cpu, cpu.create_queue()

    def execute(self, frame: Frame) -> None:
        x = frame.on_host[self.inputs[0]]
        info = TensorInfo(x.dtype, x.shape)
        tensor = frame.scratch[self.outputs[0]] = self._cpu.create_tensor(info)
        operator = self._cpu.create_activation(info, info, self._activation)
        assert operator
        tensor.write(x)
        operator(self._queue, tensor, tensor)
        frame.on_host[self.outputs[0]] = tensor.array


class _EngineStep(Step):
    def __init__(self, run: NodeGroup, graph: OnnxGraph, options: PrepareOptions) -> None:
        super().__init__(run)
        read = dict.fromkeys(name for node in run.nodes for name in node.reads)
        body = helper.make_graph(
            [node.proto for node in run.nodes],
            "run",
            [_without_shape(name, graph) for name in run.inputs],
            [_without_shape(name, graph) for name in run.outputs],
            [graph.initialisers[name] for name in read if graph.is_constant(name)],
        )
        whole = graph.model
        part = helper.make_model(
            body,
            ir_version=max(4, whole.ir_version),  # Before 4, initialisers had to be inputs.
            opset_imports=whole.opset_import,
            functions=whole.functions,
        )
        self._session = create_partial_session(part.SerializeToString(), options)

    def execute(self, frame: Frame) -> None:
        feeds = {name: frame.on_host[name] for name in self.inputs}
        try:
            results = self._session.run(self.outputs, feeds, frame.options)
        except Exception as error:
            raise run_error(error, feeds) from None
        frame.on_host.update(zip(self.outputs, results, strict=True))


def _without_shape(name: str, graph: OnnxGraph) -> onnx.ValueInfoProto:
    """Declared shapes of inner values are often wrong, and the engine enforces an input's."""
    value = helper.make_value_info(name, graph.types[name])
    if value.type.HasField("tensor_type"):
        value.type.tensor_type.ClearField("shape")
    return value
