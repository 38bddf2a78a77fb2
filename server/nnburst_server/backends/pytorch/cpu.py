"""An exported program on the CPU."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from nnburst_shared.contract.types import Array, ExecutionConfig

from ...tensors import TensorHandle
from .. import Binding, Environment, Load, Program
from ..rows import RowAxes, RowFindings
from ..runner import FunctionRunner, Runner, RunnerOutputs
from .arrays import as_array, as_tensor
from .exported import Exported, engine_errors


class CpuProgram(Program):
    """A program with its own state has the `origin` that it came from, and takes its threads."""

    def __init__(
        self, function: Exported, threads: int, origin: "CpuProgram | None" = None
    ) -> None:
        self.interface = function.interface
        self.placement = {"cpu": function.operators}
        self.function = function
        self.threads = threads
        self.origin = origin

    def with_weights(self, weights: Mapping[str, Array], environment: Environment) -> "CpuProgram":
        with engine_errors("cannot take the new weights"):
            return CpuProgram(self.function.with_weights(weights), self.threads)

    def take_over_state(self, earlier: Program) -> None:
        assert isinstance(earlier, CpuProgram)
        self.function.take_over_state(earlier.function)

    def with_own_state(self) -> "CpuProgram":
        return CpuProgram(self.function.with_own_state(), self.threads, self)

    def follow_load(self, load: Load) -> None:
        self.threads = load.threads

    def follow_rows(self, axes: RowAxes) -> RowFindings:
        return self.function.follow_rows(axes)

    def runner(
        self, inputs: Sequence[str], outputs: RunnerOutputs, config: ExecutionConfig
    ) -> Runner:
        def run(feeds: Mapping[str, Array], wanted: Sequence[str]) -> list[Array]:
            self.function.check_shapes({name: array.shape for name, array in feeds.items()})
            tensors = [as_tensor(np.asarray(array, order="C")) for array in feeds.values()]
            return self.run(tensors, self.function.output_positions(wanted))

        return FunctionRunner(run, outputs)

    def run(self, inputs: Sequence[torch.Tensor], wanted: Sequence[int]) -> list[Array]:
        if torch.get_num_threads() != (threads := (self.origin or self).threads):
            torch.set_num_threads(threads)  # Each thread has its own setting.
        with self.function.in_order, engine_errors("the model failed"):
            results = self.function(inputs)
        return [as_array(results[position]) for position in wanted]

    def reset(self) -> None:
        self.function.reset()

    def bind(
        self,
        inputs: Mapping[str, TensorHandle],
        outputs: Mapping[str, TensorHandle | None],
        config: ExecutionConfig,
    ) -> Binding:
        self.function.check_shapes({name: handle.info.shape for name, handle in inputs.items()})
        return _CpuBinding(self, inputs, list(outputs))


class _CpuBinding(Binding):
    def __init__(
        self, program: CpuProgram, inputs: Mapping[str, TensorHandle], wanted: list[str]
    ) -> None:
        self._program = program
        self._inputs = [as_tensor(handle.array) for handle in inputs.values()]
        self._wanted = program.function.output_positions(wanted)

    def run(self) -> Sequence[Array] | None:
        return self._program.run(self._inputs, self._wanted)
