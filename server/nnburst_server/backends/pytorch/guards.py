"""What an exported program assumes about its inputs. Its graph is wrong for any others."""

import functools
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from nnburst_shared.contract.errors import InvalidArgumentError
from nnburst_shared.contract.types import Shape, TensorSpec

_MOST_REMEMBERED = 1024


class Guards:
    """`arguments` are the program's own, flattened: each is a spec, or a value that was fixed."""

    def __init__(self, program: torch.export.ExportedProgram, arguments: Sequence[Any]) -> None:
        self._arguments = arguments
        self._specs = [argument for argument in arguments if isinstance(argument, TensorSpec)]
        self._ranges = {
            # Export calls the least extent 2 where 0 and 1 work as well.
            str(symbol): (int(r.lower) if r.lower > 2 else 0, int(min(r.upper, sys.maxsize)))
            for symbol, r in program.range_constraints.items()
            if r.is_int
        }
        if not program.example_inputs:  # PyTorch needs them to name its guards' arguments.
            structure = program.call_spec.in_spec
            program._example_inputs = pytree.tree_unflatten([0] * len(arguments), structure)
        self._engine_guards = getattr(program.module(), "_guards_fn", None)
        self.check = functools.lru_cache(_MOST_REMEMBERED)(self._check)

    def _check(self, given: tuple[Shape | float, ...]) -> None:
        """Takes the shape of each input that is a tensor, and the value of each number."""
        self._check_ranges(given)
        values, arguments = iter(given), []
        for argument in self._arguments:
            value = next(values) if isinstance(argument, TensorSpec) else argument
            arguments.append(torch.empty(value, device="meta") if type(value) is tuple else value)
        try:
            if self._engine_guards:
                self._engine_guards(*arguments)
        except AssertionError as error:
            named = ", ".join(f"{s.name!r} {v}" for s, v in zip(self._specs, given, strict=True))
            raise InvalidArgumentError(
                f"the model was not exported for {named}: {error}; export it for these inputs"
            ) from None

    def _check_ranges(self, given: tuple[Shape | float, ...]) -> None:
        extents: dict[str, int] = {}
        for spec, shape in zip(self._specs, given, strict=True):
            named = zip(spec.dimension_names, shape, strict=True) if type(shape) is tuple else ()
            for symbol, extent in named:
                lowest, highest = self._ranges.get(symbol, (0, sys.maxsize))
                is_equal = not symbol or extents.setdefault(symbol, extent) == extent
                if not is_equal or not lowest <= extent <= highest:
                    raise InvalidArgumentError(
                        f"input {spec.name!r} has shape {shape}, but {symbol} must be equal in "
                        f"all inputs, and from {lowest} to {highest}"
                    )
