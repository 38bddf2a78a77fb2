"""What native/cuda.c needs to launch the graphs that Python has captured."""

import ctypes
from collections.abc import Iterable, Sequence
from ctypes import POINTER, Structure, c_int64, c_void_p

from nnburst_shared.contract.limits import RANK

from ... import native
from .. import cuda_driver
from .recorder import CapturedGraph

_FUNCTIONS = "cuCtxSetCurrent", "cuMemcpyAsync", "cuGraphLaunch", "cuStreamSynchronize"


class _Graph(Structure):
    """`CudaGraph` in cuda.c."""

    _fields_ = (("executable", c_void_p), ("rows", c_int64), ("tensors", POINTER(native.Tensor)))


class NativeQueue(Structure):
    """`CudaQueue` in cuda.c. Change it only while it is not lent."""

    _fields_ = (
        ("loan", native.Loan),
        ("context", c_void_p),
        ("handle", c_void_p),
        ("graphs", POINTER(_Graph)),
        ("count", c_int64),
        ("is_useless", c_int64),
        ("has_missed", c_int64),
    )

    def __init__(self, handle: int) -> None:
        super().__init__(handle=handle, context=cuda_driver.stream_context(handle))

    def set_graphs(self, graphs: Iterable[CapturedGraph]) -> None:
        """The caller keeps them alive."""
        described = list(map(_describe, graphs))
        self.graphs, self.count = (_Graph * len(described))(*described), len(described)


class NativeModel(Structure):
    """`CudaModel` in cuda.c. It holds `retained` for as long as the loop may run it."""

    _fields_ = (
        ("functions", c_void_p * len(_FUNCTIONS)),
        ("queues", POINTER(POINTER(NativeQueue))),
        ("count", c_int64),
        ("inputs", c_int64),
        ("tenant", c_void_p),
        ("version", POINTER(c_int64)),
    )

    def __init__(
        self,
        queues: Sequence[NativeQueue],
        inputs: int,
        tenant: int | None,
        version: c_int64,
        retained: object,
    ) -> None:
        pointers = (POINTER(NativeQueue) * len(queues))(*map(ctypes.pointer, queues))
        functions = tuple(cuda_driver.function_addresses(*_FUNCTIONS))
        super().__init__(functions, pointers, len(queues), inputs, tenant, ctypes.pointer(version))
        self._retained = retained


def can_launch(graph: CapturedGraph) -> bool:
    """Whether the loop can launch it, and copy rows to and from each of its tensors."""
    tensors = *graph.inputs, *graph.outputs
    is_plain = all(t.is_cuda and t.is_contiguous() for t in tensors)
    has_rows = bool(graph.inputs) and all(0 < tensor.ndim <= RANK for tensor in tensors)
    # Only PyTorch's own replay gives a graph new random numbers.
    return is_plain and has_rows and not graph.is_random


def _describe(graph: CapturedGraph) -> _Graph:
    tensors = [
        native.Tensor(t.data_ptr(), item_size=t.itemsize, rank=t.ndim, extents=tuple(t.shape))
        for t in (*graph.inputs, *graph.outputs)
    ]
    executable, rows = graph.replayable.raw_cuda_graph_exec(), graph.inputs[0].shape[0]
    return _Graph(executable, rows, (native.Tensor * len(tensors))(*tensors))
