"""An exported program as a function from a list of tensors to a list of tensors."""

import copy
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from typing import Any

import torch
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind
from torch.utils import _pytree as pytree

from nnburst_shared.contract.errors import (
    Error,
    GeneralFailureError,
    InvalidArgumentError,
    ResourceExhaustedError,
)
from nnburst_shared.contract.types import (
    UNKNOWN,
    Array,
    Interface,
    PrepareOptions,
    Shape,
    TensorSpec,
)

from .. import ModelFile, engine_options, gpu_memory
from ..rows import RowAxes, RowFindings, misnamed_output
from .aliasing import Aliasing
from .archive import open_program
from .arrays import numpy_dtype, torch_dtype
from .devices import move
from .guards import Guards
from .layouts import Layout, convolution_weights, input_layout, loosen_views
from .precision import chosen_dtype, drop_dtype_assertions, lowered_arguments
from .rows import follow_rows
from .weights import Weights, can_overwrite, copy_tensors, sharing_memory

_DTYPE_OF_NUMBER = {
    **dict.fromkeys((torch.SymBool, bool), torch.bool),
    **dict.fromkeys((torch.SymFloat, float), torch.float64),
    **dict.fromkeys((torch.SymInt, int), torch.int64),
}


def load(file: ModelFile, device: Any, options: PrepareOptions) -> "Exported":
    given = engine_options(options)
    imports, dtype = given.pop("imports", ()), chosen_dtype(given.pop("dtype", None))
    if options.signature or given or isinstance(imports, str):
        raise InvalidArgumentError(
            f"{file.label} is a .pt2 file; it takes no signature, and as options only 'dtype' "
            "and a list of 'imports'"
        )
    with engine_errors(f"cannot load {file.label} as a torch.export file", InvalidArgumentError):
        with open(file.path, "rb") as content:
            program = open_program(content, imports)
        return Exported(program, torch.device(device), dtype)


@contextmanager
def engine_errors(action: str, kind: type[Error] = GeneralFailureError) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except Exception as error:
        exhausted = isinstance(error, torch.OutOfMemoryError) or "t allocate memory" in str(error)
        reason = gpu_memory.refusal_behind(error) or error
        raise (ResourceExhaustedError if exhausted else kind)(f"{action}: {reason}") from None


class Exported:
    """Calls the graph with its weights as arguments, so a copy with its own state is cheap."""

    def __init__(
        self, program: torch.export.ExportedProgram, device: torch.device, dtype: torch.dtype | None
    ) -> None:
        """With `dtype`, it computes in that precision where autocast would."""
        self._dtype = dtype
        self._weights = Weights(program)
        aliasing = Aliasing(program.graph_module, dtypes_may_change=bool(dtype))
        layouts = _input_layouts(program, aliasing)
        move(program, device)
        self.module = program.graph_module
        self.device = device
        nodes = list(program.graph.nodes)
        self.operators = sum(node.op == "call_function" for node in nodes)
        examples = {node.name: node.meta.get("val") for node in nodes}
        stored = {**program.state_dict, **program.constants}
        self._initial: list[Any] = []
        self._input_positions: list[int] = []
        self._number_positions: set[int] = set()
        """Of the inputs that the graph takes as Python's numbers."""
        self._examples = []
        inputs, arguments, position_of = [], [], {}
        for position, spec in enumerate(program.graph_signature.input_specs):
            position_of[spec.target] = position
            if spec.kind != InputKind.USER_INPUT:
                is_token = spec.kind == InputKind.TOKEN
                self._initial.append(torch.empty(0) if is_token else stored[spec.target])
            elif isinstance(spec.arg, ConstantArgument):
                self._initial.append(spec.arg.value)
                arguments.append(spec.arg.value)
            else:
                self._initial.append(None)
                self._input_positions.append(position)
                self._examples.append(example := examples[spec.arg.name])
                inputs.append(_spec(spec.arg.name, example))
                arguments.append(inputs[-1])
                if not isinstance(example, torch.Tensor):
                    self._number_positions.add(position)
        self._guards = Guards(program, arguments)

        self._output_positions: list[int] = []
        self._updates: list[tuple[int, int]] = []
        self.has_numbers = bool(self._number_positions)
        outputs, names = [], iter(_output_names(program.call_spec.out_spec))
        for position, spec in enumerate(program.graph_signature.output_specs):
            if spec.kind in (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION):
                self._updates.append((position, position_of[spec.target]))
            elif spec.kind == OutputKind.USER_OUTPUT:
                name = next(names)
                if not isinstance(spec.arg, ConstantArgument):
                    self.has_numbers |= not isinstance(examples[spec.arg.name], torch.Tensor)
                    self._output_positions.append(position)
                    outputs.append(_spec(name, examples[spec.arg.name]))

        written = aliasing.written_arguments | {target for _, target in self._updates}
        self._copied_inputs = {
            position: layout
            for position, layout in layouts.items()
            if position in written or not layout.is_contiguous
        }
        state = sharing_memory(self._initial, written.difference(self._input_positions))
        self._state_positions = set(state)
        # The next call changes the state, and the caller may change its inputs at any time.
        changing = self._state_positions | (layouts.keys() - self._copied_inputs.keys())
        self._copied_results = [
            position
            for position in (*self._output_positions, *(result for result, _ in self._updates))
            if aliasing.arguments_behind(position) & changing
        ]
        unconverted = self._state_positions | self._weights.entangled
        if dtype:
            drop_dtype_assertions(self.module)
            for position in lowered_arguments(self.module) - unconverted:
                if getattr(weight := self._initial[position], "dtype", None) == torch.float32:
                    self._initial[position] = weight.detach().to(dtype)
        self.input_dtypes = list(map(torch_dtype, (spec.dtype for spec in inputs)))
        self._output_dtypes = list(map(torch_dtype, (spec.dtype for spec in outputs)))
        if device.type == "cuda":
            # Tensor cores take this layout, so cuDNN would otherwise convert around every layer.
            for position in convolution_weights(self.module, aliasing) - unconverted:
                if (weight := self._initial[position]) is not None:
                    self._initial[position] = weight.detach().to(memory_format=torch.channels_last)
        loosen_views(self.module, aliasing)
        self.interface = Interface(tuple(inputs), tuple(outputs), bool(self._state_positions))
        self.in_order: AbstractContextManager[object] = nullcontext()
        self._arguments = self._initial
        self._versions = weakref.WeakSet([self])
        """They share the weights that no update has named."""

    @cached_property
    def work(self) -> int:
        """Roughly that of a pass: its weights. Tensor cores take narrow ones far faster."""
        weights = filter(torch.is_tensor, self._initial)
        return sum(w.numel() // (1 if w.element_size() >= 4 else 10) for w in weights)

    def with_weights(self, weights: Mapping[str, Array]) -> "Exported":
        """Shares all else with this one."""
        other = copy.copy(self)
        other._initial = other._arguments = self._weights.replace(self._initial, weights)
        self._versions.add(other)
        return other

    def targets_of(self, weights: Mapping[str, Array]) -> list[tuple[torch.Tensor, Array]] | None:
        """Each with the tensor that it would overwrite. None if something else would change too."""
        placed = self._weights.place(weights)
        others = [self._initial[position] for position in self._state_positions]
        others += (value for v in list(self._versions) if v is not self for value in v._initial)
        targets = [(self._initial[position].detach(), array) for position, array in placed]
        return targets if can_overwrite([target for target, _ in targets], others) else None

    def take_over_state(self, earlier: "Exported") -> None:
        self.in_order = earlier.in_order
        for position in self._state_positions:
            self._arguments[position] = earlier._arguments[position]

    def with_own_state(self) -> "Exported":
        own = copy.copy(self)
        own.in_order = threading.Lock()
        own.reset()
        return own

    def reset(self) -> None:
        with self.in_order:
            state = copy_tensors({at: self._initial[at] for at in self._state_positions})
            self._arguments = [state.get(at, value) for at, value in enumerate(self._initial)]

    def check_shapes(self, given: Mapping[str, Shape]) -> None:
        """A model that takes numbers is checked as it runs, when they are known."""
        if not self._number_positions:
            self._guards.check(tuple(given[spec.name] for spec in self.interface.inputs))

    def follow_rows(self, axes: RowAxes) -> RowFindings:
        named = zip((spec.name for spec in self.interface.inputs), self._examples, strict=True)
        extents = [value.shape[axes.inputs[name]] for name, value in named if name in axes.inputs]
        found = follow_rows(self.module, extents)
        return found._replace(
            unbatched_reason=found.unbatched_reason or misnamed_output(self.interface, axes),
            epsilon=max(found.epsilon, torch.finfo(self._dtype or torch.float64).eps),
        )

    def output_positions(self, names: Iterable[str]) -> list[int]:
        known = [spec.name for spec in self.interface.outputs]
        return list(map(known.index, names))

    def __call__(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        arguments = list(self._arguments)
        for position, tensor in zip(self._input_positions, inputs, strict=True):
            layout = self._copied_inputs.get(position)
            arguments[position] = layout.copy(tensor) if layout else tensor
        if self._number_positions:
            for position in self._number_positions:
                arguments[position] = arguments[position].item()
            given = (arguments[position] for position in self._input_positions)
            self._guards.check(tuple(tuple(a.shape) if torch.is_tensor(a) else a for a in given))
        with torch.no_grad(), self._precision():
            results = list(self.module(*arguments))
            for position in self._copied_results:
                results[position] = _as_tensor(results[position]).clone()
            for result, target in self._updates:
                arguments[target].copy_(results[result])
        outputs = [_as_tensor(results[position]) for position in self._output_positions]
        # A lazy sign or conjugate would be lost in a copy from a GPU that does not block.
        outputs = [output.resolve_conj().resolve_neg() for output in outputs]
        if self._dtype:
            outputs = list(map(torch.Tensor.to, outputs, self._output_dtypes))
        return outputs

    def _precision(self) -> AbstractContextManager[object]:
        if not self._dtype:
            return nullcontext()
        lowered: AbstractContextManager[object]
        lowered = torch.autocast(self.device.type, self._dtype, cache_enabled=False)
        return lowered


def _input_layouts(program: torch.export.ExportedProgram, aliasing: Aliasing) -> dict[int, Layout]:
    """By the positions of the inputs that are tensors."""
    nodes, layouts = program.graph.find_nodes(op="placeholder"), {}
    # Only the examples themselves still have their offsets.
    examples = iter(pytree.tree_leaves(program.example_inputs))
    for position, spec in enumerate(program.graph_signature.input_specs):
        if spec.kind == InputKind.USER_INPUT:
            example, value = next(examples, None), nodes[position].meta.get("val")
            if isinstance(value, torch.Tensor) and value.layout == torch.strided:
                offset = example.storage_offset() if isinstance(example, torch.Tensor) else 0
                layouts[position] = input_layout(nodes[position], offset, aliasing)
    return layouts


def _as_tensor(result: Any) -> torch.Tensor:
    dtype = _DTYPE_OF_NUMBER.get(type(result))
    return torch.tensor(result, dtype=dtype) if dtype else result.detach()


def _spec(name: str, example: Any) -> TensorSpec:
    if dtype := _DTYPE_OF_NUMBER.get(type(example)):
        return TensorSpec(name, numpy_dtype(dtype), ())
    if not isinstance(example, torch.Tensor) or example.layout != torch.strided:
        raise ValueError(f"{name!r} is neither a dense tensor nor a number")
    return TensorSpec(
        name,
        numpy_dtype(example.dtype),
        tuple(extent if type(extent) is int else UNKNOWN for extent in example.shape),
        tuple("" if type(extent) is int else str(extent) for extent in example.shape),
    )


def _output_names(structure: Any) -> list[str]:
    """Keys and field names, joined with dots; else output, or output_0 and so on."""
    names = []
    shell = pytree.tree_unflatten(range(structure.num_leaves), structure)
    for path, _ in pytree.tree_flatten_with_path(shell)[0]:
        name = ".".join(str(step).strip("[].'") for step in path)
        names.append("output" if not name else f"output_{name}" if name[0].isdigit() else name)
    return names
