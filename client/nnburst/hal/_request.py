"""Requests, and their shared form."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from nnburst_shared import wire
from nnburst_shared.errors import InvalidArgumentError
from nnburst_shared.types import (
    CONFIG_LEVEL,
    NO_TOKEN,
    Argument,
    Array,
    ExecutionConfig,
    ExtensionPrefix,
    Hint,
    Interface,
    Invocation,
    OutputShape,
    Pool,
    TensorSpec,
)

from ._memory import Memory, MemoryCache
from ._relocation import RequestArgument, relocate

PoolProvider = Callable[[str, int], Memory]
"""Given "input" or "output" and a size, returns a pool to relocate into."""


@dataclass(frozen=True)
class Request:
    """An argument is a region of one of `pools`, an array or bytes in private memory, or None.

    With `growable_outputs`, each output's length is only a capacity, and results that do not fit
    wait in the burst for `Execution.collect`.
    """

    inputs: Sequence[RequestArgument]
    outputs: Sequence[RequestArgument]
    pools: Sequence[Memory] = ()
    growable_outputs: bool = False


def execution_config(
    feature_level: int,
    measure: bool,
    loop_timeout: int | None,
    hints: Iterable[tuple[int, bytes]],
    prefixes: Iterable[tuple[str, int]],
) -> ExecutionConfig:
    if feature_level < CONFIG_LEVEL:
        return ExecutionConfig(measure, loop_timeout)
    try:
        return ExecutionConfig(
            measure,
            loop_timeout,
            tuple(map(Hint._make, hints)),
            tuple(map(ExtensionPrefix._make, prefixes)),
        )
    except TypeError:
        raise InvalidArgumentError(
            "hints are (token, bytes) pairs, and extension_name_to_prefix (name, prefix) pairs"
        ) from None


class SharedRequest:
    """A request with every argument in a pool, encoded. It keeps its pools and their tokens."""

    __slots__ = ("_inputs", "_outputs", "_retained", "encoded", "relocates")

    def __init__(
        self,
        request: Request,
        interface: Interface,
        config: ExecutionConfig,
        provide_pool: PoolProvider,
        cache: MemoryCache | None,
    ) -> None:
        pools = list(request.pools)
        if not all(isinstance(pool, Memory) for pool in pools):
            raise InvalidArgumentError("a request's pools must be hal.Memory objects")

        def move(
            role: str, specs: Sequence[TensorSpec], given: Sequence[RequestArgument]
        ) -> tuple[tuple[Argument | None, ...], list[tuple[int, Array, Array]]]:
            arguments, moves, size = relocate(role, specs, given, len(request.pools), len(pools))
            if size:
                pools.append(provide_pool(role, size))
            return arguments, [
                (position, array, pools[-1].array(array.shape, array.dtype, offset))
                for position, array, offset in moves
            ]

        inputs, self._inputs = move("input", interface.inputs, request.inputs)
        outputs, self._outputs = move("output", interface.outputs, request.outputs)
        self.relocates = bool(self._inputs or self._outputs)
        segments = [pool._segment for pool in pools]
        entries = [cache.find(segment) if cache else None for segment in segments]
        self._retained = segments, entries
        self.encoded = wire.encode_invocation(
            Invocation(
                inputs,
                outputs,
                tuple(Pool(pool.name, pool.size) for pool in pools),
                tuple(entry.token if entry else NO_TOKEN for entry in entries),
                config,
                request.growable_outputs,
            )
        )

    def copy_in(self) -> None:
        for _, private, shared in self._inputs:
            shared[...] = private

    def copy_out(self, shapes: Sequence[OutputShape]) -> None:
        for position, private, shared in self._outputs:
            if (count := shapes[position].length // private.itemsize) == private.size:
                private[...] = shared
            else:
                private.flat[:count] = shared.flat[:count]
