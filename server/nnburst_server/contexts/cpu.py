"""The CPU's context."""

import math
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import numpy as np

from nnburst_shared.contract.types import Array

from ..tensors import Allocator, FactoryRegistry, HostFactory, SharedMemoryFactory, TensorHandle
from . import Capabilities, Context, Operator, Queue, host_facts
from .activations import Activation, Function

if TYPE_CHECKING:
    from .operators import NumpyOperator

_erf = np.vectorize(math.erf, otypes=[np.float64])
_FORMULAS: dict[Function, Callable[[Array, float, float], Array]] = {
    Function.IDENTITY: lambda x, a, b: x,
    Function.LOGISTIC: lambda x, a, b: 1 / (1 + np.exp(-x)),
    Function.TANH: lambda x, a, b: a * np.tanh(b * x),
    Function.RELU: lambda x, a, b: np.maximum(x, 0),
    Function.BOUNDED_RELU: lambda x, a, b: np.clip(x, 0, a),
    Function.LU_BOUNDED_RELU: lambda x, a, b: np.clip(x, b, a),
    Function.LEAKY_RELU: lambda x, a, b: np.where(x < 0, a * x, x),
    Function.SOFT_RELU: lambda x, a, b: np.logaddexp(x, 0),
    Function.ELU: lambda x, a, b: np.where(x < 0, a * np.expm1(x), x),
    Function.ABS: lambda x, a, b: np.abs(x),
    Function.SQUARE: lambda x, a, b: x * x,
    Function.SQRT: lambda x, a, b: np.sqrt(x),
    Function.LINEAR: lambda x, a, b: a * x + b,
    Function.HARD_SWISH: lambda x, a, b: x * np.clip(x + 3, 0, 6) / 6,
    Function.SWISH: lambda x, a, b: x / (1 + np.exp(-a * x)),
    Function.GELU: lambda x, a, b: x * (1 + _erf(x / math.sqrt(2))) / 2,
    Function.HARD_SIGMOID: lambda x, a, b: np.clip(a * x + b, 0, 1),
}


class CpuContext(Context):
    """Detects the machine's threads and instruction sets, unless they are given."""

    activation_dtypes = (np.float64, np.float32, np.float16)

    def __init__(
        self,
        threads: int = 0,
        allocator: Allocator | None = None,
        instruction_sets: Iterable[str] = (),
    ) -> None:
        super().__init__()
        self.threads = threads or host_facts.usable_cores()
        self.instruction_sets = frozenset(instruction_sets) or host_facts.instruction_sets()
        self.factory = HostFactory(allocator or Allocator())

    @property
    def capabilities(self) -> Capabilities:
        return {"threads": self.threads, "instruction_sets": sorted(self.instruction_sets)}

    def register_factories(self, registry: FactoryRegistry) -> None:
        registry.register(self.factory)
        registry.register(SharedMemoryFactory())
        registry.pair(self.factory.id, SharedMemoryFactory.id)

    def create_operator(self, operation: str) -> "NumpyOperator":
        """For one of the HAL's operations that ONNX cannot express."""
        from .operators import OPERATORS  # Not as a worker starts, which a crash may wait for.

        return OPERATORS[operation]

    def _new_queue(self) -> Queue:
        return Queue()

    def _new_activation(self, activation: Activation) -> Operator:
        function, a, b = activation

        def run(queue: Queue, source: TensorHandle, destination: TensorHandle) -> None:
            if function != Function.NONE:
                x = source.array.astype(np.result_type(source.info.dtype, np.float32), copy=False)
                with np.errstate(all="ignore"):
                    destination.array[...] = _FORMULAS[function](x, a, b)

        return run
