"""Gives a trace's tensors storage, and replays it."""

from collections.abc import Callable, Mapping

import numpy as np

from ...contexts.activations import Activation
from ...tensors import MemoryGroup, MemoryManager, TensorHandle, TensorHandleFactory, TensorInfo
from .context import OpenClContext, OpenClQueue
from .launch import Launch
from .trace import DeviceValue, KernelCall, Trace

FLOAT32 = np.dtype(np.float32)


class ExecutionPlan:
    """Its inputs and outputs are handles without storage, which the step provides for each run."""

    def __init__(
        self,
        trace: Trace,
        inputs: Mapping[str, TensorHandle],
        outputs: Mapping[str, tuple[DeviceValue, TensorHandleFactory]],
        context: OpenClContext,
        manager: MemoryManager,
    ) -> None:
        self.known = trace.known
        self.inputs = inputs
        self.outputs: dict[str, TensorHandle] = {}
        self.group = MemoryGroup(manager)
        self._context = context
        self._manager = manager
        self._generation = -1
        self._launches: list[Launch] = []
        self._work: list[Callable[[OpenClQueue], None]] = []
        for name, (value, factory) in outputs.items():
            handle = self.outputs[name] = TensorHandle(factory, TensorInfo(FLOAT32, value.shape))
            value.root.handle = handle

        # Each intermediate lives from the first call that touches it to the last.
        touched = [
            dict.fromkeys(a.root for a in call.arguments if isinstance(a, DeviceValue))
            for call in trace.calls
        ]
        last_use = {root: index for index, roots in enumerate(touched) for root in roots}
        managed = {root for root in last_use if not root.handle and root.table is None}
        for index, (call, roots) in enumerate(zip(trace.calls, touched, strict=True)):
            for root in roots:
                root.handle = root.handle or self._new_tensor(root)
            self._add(call)
            for root in roots:
                if root.handle and root in managed and last_use[root] == index:
                    root.handle.allocate()
        edges = {*inputs.values(), *self.outputs.values()}
        self._on_edges = [
            launch
            for launch in self._launches
            if any(tensor.parent_handle in edges for _, tensor in launch.tensors)
        ]

    def submit(self, queue: OpenClQueue) -> None:
        """Submits the kernels. The memory group must be acquired."""
        is_current = self._generation == self._manager.generation
        for launch in self._on_edges if is_current else self._launches:
            launch.point_at_storage()
        self._generation = self._manager.generation
        for work in self._work:
            work(queue)

    def _new_tensor(self, value: DeviceValue) -> TensorHandle:
        if value.table is not None:
            tensor = self._context.create_tensor(TensorInfo(value.table.dtype, value.shape))
            tensor.write(value.table)
        else:
            tensor = self._context.create_tensor(TensorInfo(FLOAT32, value.shape), allocate=False)
            tensor.manage(self.group)
        return tensor

    def _add(self, call: KernelCall) -> None:
        arguments = [_handle(a) if isinstance(a, DeviceValue) else a for a in call.arguments]
        if isinstance(call.kernel, Activation):
            source, result = (a for a in arguments if isinstance(a, TensorHandle))
            operator = self._context.create_activation(source.info, result.info, call.kernel)
            assert operator
            self._work.append(lambda queue: operator(queue, source, result))
        else:
            kernel = self._context.kernel(call.kernel)
            self._launches.append(launch := Launch(kernel, call.threads, arguments))
            self._work.append(lambda queue: launch.submit(queue.commands))


def _handle(value: DeviceValue) -> TensorHandle:
    whole = _handle(value.parent) if value.parent else value.handle
    assert whole
    return whole if whole.info.shape == value.shape else whole.subtensor(value.shape, value.offset)
