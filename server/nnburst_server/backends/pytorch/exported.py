"""An exported program as a function from a list of tensors to a list of tensors."""

import copy
import json
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch.export.graph_signature import InputKind, OutputKind, TensorArgument
from torch.export.passes import move_to_device_pass
from torch.utils import _pytree as pytree

from nnburst_shared.contract.errors import (
    Error,
    GeneralFailureError,
    InvalidArgumentError,
    ResourceExhaustedError,
)
from nnburst_shared.contract.types import UNKNOWN, Interface, PrepareOptions, Shape, TensorSpec

from .. import ModelFile
from .analysis import convolution_weights, mutated_arguments
from .arrays import numpy_dtype


def load(file: ModelFile, device: Any, options: PrepareOptions) -> "Exported":
    if options.signature or json.loads(options.options_json or "{}"):
        raise InvalidArgumentError(
            f"{file.label} is a .pt2 file, and takes no signature or options"
        )
    with engine_errors(f"cannot load {file.label} as a torch.export file", InvalidArgumentError):
        with open(file.path, "rb") as content:
            program = torch.export.load(content)
        return Exported(move_to_device_pass(program, device), torch.device(device))


@contextmanager
def engine_errors(action: str, kind: type[Error] = GeneralFailureError) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except Exception as error:
        exhausted = isinstance(error, torch.OutOfMemoryError) or "t allocate memory" in str(error)
        raise (ResourceExhaustedError if exhausted else kind)(f"{action}: {error}") from None


class Exported:
    """Calls the graph with its weights as arguments, so a copy with its own state is cheap."""

    def __init__(self, program: torch.export.ExportedProgram, device: torch.device) -> None:
        self.module = program.graph_module
        self.device = device
        nodes = list(program.graph.nodes)
        self.operators = sum(node.op == "call_function" for node in nodes)
        examples = {node.name: node.meta.get("val") for node in nodes}
        stored = {**program.state_dict, **program.constants}
        self._ranges = {
            # Export calls the least extent 2 where 0 and 1 work as well.
            str(symbol): (int(r.lower) if r.lower > 2 else 0, int(min(r.upper, sys.maxsize)))
            for symbol, r in program.range_constraints.items()
        }
        self._initial: list[Any] = []
        self._input_positions: list[int] = []
        inputs, position_of = [], {}
        for position, spec in enumerate(program.graph_signature.input_specs):
            is_input = spec.kind == InputKind.USER_INPUT
            position_of[spec.target] = position
            if is_input and isinstance(spec.arg, TensorArgument):
                self._input_positions.append(position)
                inputs.append(_spec(spec.arg.name, examples[spec.arg.name]))
            elif is_input and not hasattr(spec.arg, "value"):
                raise ValueError(f"its input {spec.arg.name!r} is neither a tensor nor fixed")
            fixed = getattr(spec.arg, "value", None)
            self._initial.append(fixed if is_input else stored.get(spec.target))

        self._output_positions: list[int] = []
        self._updates: list[tuple[int, int]] = []
        outputs, names = [], iter(_output_names(program.call_spec.out_spec))
        for position, spec in enumerate(program.graph_signature.output_specs):
            if spec.kind == OutputKind.BUFFER_MUTATION:
                self._updates.append((position, position_of[spec.target]))
            elif spec.kind == OutputKind.USER_OUTPUT:
                name = next(names)
                if isinstance(spec.arg, TensorArgument):
                    self._output_positions.append(position)
                    outputs.append(_spec(name, examples[spec.arg.name]))

        written = mutated_arguments(self.module) | {target for _, target in self._updates}
        self._written_inputs = written.intersection(self._input_positions)
        self._state_positions = written - self._written_inputs
        if device.type == "cuda":
            # Tensor cores take this layout, so cuDNN would otherwise convert around every layer.
            for position in convolution_weights(self.module) - written:
                if (weight := self._initial[position]) is not None:
                    self._initial[position] = weight.detach().to(memory_format=torch.channels_last)
        self.interface = Interface(tuple(inputs), tuple(outputs), bool(self._state_positions))
        self.in_order: AbstractContextManager[object] = nullcontext()
        self._arguments = self._initial

    def with_own_state(self) -> "Exported":
        own = copy.copy(self)
        own.in_order = threading.Lock()
        own.reset()
        return own

    def reset(self) -> None:
        with self.in_order:
            self._arguments = [
                value.clone() if position in self._state_positions else value
                for position, value in enumerate(self._initial)
            ]

    def check_shapes(self, given: Mapping[str, Shape]) -> None:
        """The graph may be right only for the extents that it was exported for."""
        extents: dict[str, int] = {}
        for spec in self.interface.inputs:
            for symbol, extent in zip(spec.dimension_names, given[spec.name], strict=True):
                if symbol not in self._ranges:
                    continue
                lowest, highest = self._ranges[symbol]
                if extents.setdefault(symbol, extent) != extent or not lowest <= extent <= highest:
                    raise InvalidArgumentError(
                        f"input {spec.name!r} has shape {given[spec.name]}, but {symbol} must be "
                        f"equal in all inputs, and from {lowest} to {highest}"
                    )

    def __call__(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        arguments = list(self._arguments)
        for position, tensor in zip(self._input_positions, inputs, strict=True):
            arguments[position] = tensor.clone() if position in self._written_inputs else tensor
        with torch.no_grad():
            results = self.module(*arguments)
            for result, target in self._updates:
                arguments[target].copy_(results[result])
        outputs = [results[position].detach() for position in self._output_positions]
        # An output may be the state itself, which the next call changes.
        return [output.clone() for output in outputs] if self._state_positions else outputs


def _spec(name: str, example: torch.Tensor) -> TensorSpec:
    if example.is_complex():
        raise ValueError(f"{name!r} is complex; export it through torch.view_as_real")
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
