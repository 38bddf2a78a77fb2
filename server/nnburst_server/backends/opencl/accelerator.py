"""Runs of nodes on OpenCL, and the edges that lead to and from them."""

from collections.abc import Hashable

import numpy as np
import pyopencl as cl

from nnburst_shared.contract.errors import (
    GeneralFailureError,
    InvalidArgumentError,
    ResourceExhaustedError,
)
from nnburst_shared.contract.types import Array, Shape

from ...tensors import HOST, MemoryManager, TensorHandle, TensorInfo
from .. import Environment
from .context import OpenClContext, OpenClQueue
from .fusion import ACTIVATION, fuse
from .operators import OPERATORS, elementwise
from .placement.activations import takes_activation
from .placement.graph import OnnxGraph, OnnxNode
from .placement.partition import NodeGroup
from .placement.steps import Frame, Step
from .plan import FLOAT32, ExecutionPlan
from .trace import DeviceValue, Trace

_MOST_PLANS = 32


class OpenClAccelerator:
    """One model's share of a device."""

    def __init__(self, name: str, context: OpenClContext, environment: Environment) -> None:
        queue = context.create_queue()
        assert isinstance(queue, OpenClQueue)
        self.name = name
        self.context = context
        self.queue = queue
        self.environment = environment
        self.manager = MemoryManager(context.factory)
        self.constants: dict[str, TensorHandle] = {}
        context.register_factories(environment.registry)
        environment.registry.register_manager(self.manager)

    def supports(self, node: OnnxNode, graph: OnnxGraph) -> bool:
        if takes_activation(self.context, node, graph):
            return True
        operator = OPERATORS.get(node.operator)
        return bool(
            operator
            and len(node.outputs) == 1
            and all(graph.dtype(name) is FLOAT32 for name in operator.tensor_inputs(node))
            and operator.supports(node, graph)
        )

    def step(self, run: NodeGroup, graph: OnnxGraph, for_host: set[str]) -> Step:
        return _OpenClStep(self, run, graph, for_host)

    def create_buffer(self, info: TensorInfo) -> TensorHandle | None:
        return self.context.create_tensor(info) if info.dtype == FLOAT32 else None


class _OpenClStep(Step):
    """Traces its nodes once for each set of shapes, and replays that."""

    def __init__(
        self, owner: OpenClAccelerator, run: NodeGroup, graph: OnnxGraph, for_host: set[str]
    ) -> None:
        super().__init__(run)
        self._owner = owner
        self._opset = graph.opset
        self._nodes = fuse(run, graph)
        self._plans: dict[Hashable, ExecutionPlan] = {}
        tensors, parameters = set(), set()
        for node in self._nodes:
            operator = OPERATORS.get(node.operator)
            on_device = operator.tensor_inputs(node) if operator else node.reads
            tensors.update(on_device)
            parameters.update(node.reads[len(on_device) :])
        self._tensor_inputs = [name for name in run.inputs if name in tensors]
        self.host_inputs = [name for name in run.inputs if name in parameters]
        self._parameters = {n: graph.array(n) for n in parameters if graph.is_constant(n)}
        self._constants = [name for name in tensors if graph.is_constant(name)]
        self._for_cpu = for_host
        self._for_host = for_host.union(graph.outputs)
        for name in set(self._constants) - owner.constants.keys():
            array = graph.array(name)
            owner.constants[name] = owner.context.create_tensor(TensorInfo(FLOAT32, array.shape))
            owner.constants[name].write(array)
        owner.queue.finish()

    def execute(self, frame: Frame) -> None:
        try:
            self._execute(self._plan_for(frame), frame)
        except cl.Error as error:
            is_memory = isinstance(error, cl.MemoryError) or "OUT_OF_" in str(error)
            kind = ResourceExhaustedError if is_memory else GeneralFailureError
            raise kind(f"OpenCL failed: {error}") from None

    def _execute(self, plan: ExecutionPlan, frame: Frame) -> None:
        queue, imported, shared = self._owner.queue, list[TensorHandle](), list[TensorHandle]()
        with plan.group.acquired():
            try:
                for name, tensor in plan.inputs.items():
                    if name in frame.on_device:
                        _share(tensor, frame.on_device[name], shared)
                    elif not self._import(tensor, frame.on_host[name], imported):
                        tensor.write(frame.on_host[name])
                results = self._place_outputs(plan, frame, imported, shared)
                plan.submit(queue)
                for tensor, array in results:
                    if tensor in imported:  # Mapping is what makes the host's memory current.
                        tensor.map(blocking=False)
                        tensor.unmap()
                    else:
                        tensor.read(array)
            finally:
                queue.finish()
                for tensor in imported + shared:  # Or the plan would keep a client's memory.
                    tensor.free()
        frame.on_host.update(plan.known)

    def _place_outputs(
        self,
        plan: ExecutionPlan,
        frame: Frame,
        imported: list[TensorHandle],
        shared: list[TensorHandle],
    ) -> list[tuple[TensorHandle, Array]]:
        results = []
        for name, tensor in plan.outputs.items():
            buffer = frame.buffer_targets.get(name)
            if buffer and buffer.info == tensor.info and name not in self._for_cpu:
                _share(tensor, buffer, shared)
                frame.on_device[name] = buffer
                continue
            if name in self._for_host:
                array = frame.host_output(name, tensor.info, self._owner.environment.cpu)
                self._import(tensor, array, imported)
                results.append((tensor, array))
            elif not tensor.has_storage:
                tensor.allocate()
            if tensor not in imported:
                frame.on_device[name] = tensor
        return results

    def _import(self, tensor: TensorHandle, array: Array, imported: list[TensorHandle]) -> bool:
        """Points `tensor` at the array if it can. Otherwise the tensor gets its own storage."""
        counters = self._owner.environment.counters
        if tensor.factory.import_sources:
            tensor.free()
        if not tensor.has_storage:
            if tensor.import_memory(array):
                imported.append(tensor)
                counters.bytes_imported += array.nbytes
                return True
            tensor.allocate()
        counters.bytes_copied += array.nbytes
        return False

    def _plan_for(self, frame: Frame) -> ExecutionPlan:
        shapes = {
            name: frame.on_device[name].info.shape
            if name in frame.on_device
            else frame.on_host[name].shape
            for name in self._tensor_inputs
        }
        key = (*shapes.values(), *(frame.on_host[n].tobytes() for n in self.host_inputs))
        plan = self._plans.pop(key, None) or self._new_plan(shapes, frame)
        self._plans[key] = plan
        if len(self._plans) > _MOST_PLANS:
            del self._plans[next(iter(self._plans))]
        return plan

    def _new_plan(self, shapes: dict[str, Shape], frame: Frame) -> ExecutionPlan:
        owner = self._owner
        registry, on_device = owner.environment.registry, owner.context.factory.id
        on_host = self._parameters | {name: frame.on_host[name] for name in self.host_inputs}
        trace = Trace(self._opset, owner.context.compute_units, on_host)
        inputs = {}
        for name, shape in shapes.items():
            _, factory = registry.edge(on_device if name in frame.on_device else HOST, on_device)
            inputs[name] = TensorHandle(factory, TensorInfo(FLOAT32, shape))
        for name, handle in (inputs | {n: owner.constants[n] for n in self._constants}).items():
            trace.values[name] = DeviceValue(handle.info.shape, handle=handle)
        for node in self._nodes:
            _trace_node(node, trace)
        outputs = {}
        for name in self.outputs:
            if name not in trace.known:
                value = trace.values[name]
                value = value if value.is_movable else elementwise.copied(trace, value)
                value.root.is_output = True
                _, factory = registry.edge(HOST if name in self._for_host else on_device, on_device)
                outputs[name] = value, factory
        plan = ExecutionPlan(trace, inputs, outputs, owner.context, owner.manager)
        if plan.group.total_bytes > owner.environment.counters.intermediate_bytes:
            owner.environment.counters.intermediate_bytes = plan.group.total_bytes
            owner.environment.counters.planned_bytes = plan.group.peak_bytes
        return plan


def _share(tensor: TensorHandle, other: TensorHandle, shared: list[TensorHandle]) -> None:
    tensor.free()
    tensor.share(other)
    shared.append(tensor)


def _trace_node(node: OnnxNode, trace: Trace) -> None:
    if node.operator == ACTIVATION:
        x = trace.values[node.inputs[0]]
        y = trace.values[node.outputs[0]] = DeviceValue(x.shape)
        trace.call(node.activation, (x.size,), x, y)
        return
    operator = OPERATORS[node.operator]
    tensors = [trace.values[name] for name in operator.tensor_inputs(node)]
    try:
        result = operator.trace(trace, node, *tensors)
    except InvalidArgumentError:
        raise
    except (ValueError, IndexError) as error:
        shapes = ", ".join(str(tensor.shape) for tensor in tensors)
        raise InvalidArgumentError(
            f"the {node.operator} node that makes {node.outputs[0]!r} cannot take {shapes}: {error}"
        ) from None
    if isinstance(result, np.ndarray):
        trace.known[node.outputs[0]] = trace.on_host[node.outputs[0]] = result
    else:
        trace.values[node.outputs[0]] = result
