"""Requests, and their shared form."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from nnburst_shared.contract import wire
from nnburst_shared.contract.errors import InvalidArgumentError
from nnburst_shared.contract.types import (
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

from ._buffer import Buffer
from ._memory import Memory, MemoryCache
from ._relocation import RequestArgument, relocate

PoolProvider = Callable[[str, int], Memory]
"""Given "input" or "output" and a size, returns a pool to relocate into."""


@dataclass(frozen=True)
class Request:
    """An argument is a region of one of `pools`, an array or bytes, a driver buffer, or None.

    With `growable_outputs`, each output's length is only a capacity, and results that do not fit
    wait in the burst for `Execution.collect`. With `reshapable_inputs`, an input's padding is room
    for the larger shapes that `Execution.compute_reshaped` may give it.
    """

    inputs: Sequence[RequestArgument | Buffer]
    outputs: Sequence[RequestArgument | Buffer]
    pools: Sequence[Memory | Buffer] = ()
    growable_outputs: bool = False
    reshapable_inputs: bool = False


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

    __slots__ = ("_inputs", "_outputs", "_retained", "encoded", "is_reshapable", "relocates")

    def __init__(
        self,
        request: Request,
        interface: Interface,
        config: ExecutionConfig,
        provide_pool: PoolProvider,
        cache: MemoryCache | None,
    ) -> None:
        pools = list(request.pools)
        if not all(isinstance(pool, Memory | Buffer) for pool in pools):
            raise InvalidArgumentError("a request's pools must be hal.Memory or hal.Buffer objects")
        pools += [a for a in (*request.inputs, *request.outputs) if isinstance(a, Buffer)]
        own_pools = len(pools)

        def move(
            role: str, specs: Sequence[TensorSpec], given: Sequence[RequestArgument | Buffer]
        ) -> tuple[tuple[Argument | None, ...], list[tuple[int, Array, Array]]]:
            plain = [Argument(pools.index(a)) if isinstance(a, Buffer) else a for a in given]
            arguments, moves, size = relocate(role, specs, plain, own_pools, len(pools))
            if not size:
                return arguments, []
            pools.append(pool := provide_pool(role, size))
            return arguments, [
                (position, array, pool.array(array.shape, array.dtype, offset))
                for position, array, offset in moves
            ]

        inputs, self._inputs = move("input", interface.inputs, request.inputs)
        outputs, self._outputs = move("output", interface.outputs, request.outputs)
        self.relocates = bool(self._inputs or self._outputs)
        kept = [pool if isinstance(pool, Buffer) else pool._segment for pool in pools]
        entries = [cache.find(k) if cache and not isinstance(k, Buffer) else None for k in kept]
        self._retained = kept, entries
        # The driver keeps a request only if all of its pools have tokens.
        is_kept = all(entries) and not self.relocates
        self.is_reshapable = request.reshapable_inputs and is_kept and not config.measure
        self.encoded = wire.encode_invocation(
            Invocation(
                inputs,
                outputs,
                tuple(
                    Pool("", 0, k.token) if isinstance(k, Buffer) else Pool(k.name, k.size)
                    for k in kept
                ),
                tuple(entry.token if entry else NO_TOKEN for entry in entries),
                config,
                request.growable_outputs,
                request.reshapable_inputs,
            )
        )

    @property
    def has_private_outputs(self) -> bool:
        return bool(self._outputs)

    def copy_in(self) -> None:
        for _, private, shared in self._inputs:
            shared[...] = private

    def copy_out(self, shapes: Sequence[OutputShape] | None) -> None:
        """Without `shapes`, every output has filled its room."""
        for position, private, shared in self._outputs:
            count = shapes[position].length // private.itemsize if shapes else private.size
            if count == private.size:
                private[...] = shared
            else:
                private.flat[:count] = shared.flat[:count]
