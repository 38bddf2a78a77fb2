"""One call at a time through a burst of the daemon's own, like any client's."""

import itertools
from collections.abc import Callable, Collection
from functools import partial

from nnburst_shared.channel.mailbox import COLLECT
from nnburst_shared.contract import limits, shapes, wire
from nnburst_shared.contract.elements import byte_size, round_up
from nnburst_shared.contract.errors import (
    InvalidArgumentError,
    OutputInsufficientSizeError,
    past_limit,
)
from nnburst_shared.contract.types import Argument, Invocation, Pool
from nnburst_shared.system.segments import Segment

from ...clients.objects import BurstHandle, PreparedModelHandle
from . import regions
from .messages import Answer, InferRequest, RegionSlice

_DAEMON = 0
"""As a client's number. Sessions count from 1."""
_FIRST_CAPACITY = 4096


class Lane:
    def __init__(self, prepared: PreparedModelHandle, deadline: int | None) -> None:
        """It takes over `prepared`."""
        self.replica = prepared.replica
        try:
            self._burst = BurstHandle.open(prepared, _DAEMON, False, True, deadline)
        finally:
            prepared.close()
        self._own: dict[str, tuple[Segment, int]] = {}
        self._capacities: dict[str, int] = {}
        self._region_tokens: set[int] = set()
        self._sequences = itertools.count(1)

    @property
    def own_bytes(self) -> int:
        return sum(segment.size for segment, _ in self._own.values())

    def run(
        self,
        call: InferRequest,
        deadline: int | None,
        mode: int,
        when_left: Callable[[Callable[[], None]], object],
    ) -> dict[str, Answer]:
        """`when_left` is given what cancels the run."""
        pools: dict[tuple[Pool, int], int] = {}
        inputs = self._place_inputs(call, pools)
        specs = self.replica.interface.outputs
        while True:
            used, sequence = dict(pools), next(self._sequences)
            outputs = self._place_outputs(call, used)
            invocation = Invocation(
                tuple(inputs.get(spec.name) for spec in self.replica.interface.inputs),
                tuple(outputs.get(spec.name) for spec in specs),
                tuple(pool for pool, _ in used),
                tuple(token for _, token in used),
                growable_outputs=True,
            )
            when_left(partial(self._burst.cancel, sequence))
            try:
                result = self._burst.execute(
                    wire.encode_invocation(invocation), deadline, sequence, mode
                )
                break
            except OutputInsufficientSizeError as error:
                self._grow(call, error)
                mode = COLLECT
        found = {spec.name: shape for spec, shape in zip(specs, result.output_shapes, strict=True)}
        return {
            name: Answer(
                found[name], b"" if window else self._read(outputs[name], found[name].length)
            )
            for name, window in call.outputs.items()
        }

    def keep_only(self, registered: Collection[int]) -> None:
        """Has the worker unmap the regions whose tokens are not among these."""
        for token in self._region_tokens.difference(registered):
            self._burst.release_memory(token, wait=False)
        self._region_tokens.intersection_update(registered)

    def close(self) -> None:
        self._burst.close()
        for segment, _ in self._own.values():
            segment.unlink()

    def _place_inputs(
        self, call: InferRequest, pools: dict[tuple[Pool, int], int]
    ) -> dict[str, Argument]:
        inline = {name: data for name, (_, data) in call.inputs.items() if isinstance(data, bytes)}
        placed = self._lay_out("inputs", {name: len(data) for name, data in inline.items()}, pools)
        for name, data in inline.items():
            self._own["inputs"][0].buf[placed[name].offset :][: len(data)] = data
        return {
            name: (
                placed[name] if isinstance(data, bytes) else self._in_region(data, pools)
            )._replace(dimensions=shape)
            for name, (shape, data) in call.inputs.items()
        }

    def _place_outputs(
        self, call: InferRequest, pools: dict[tuple[Pool, int], int]
    ) -> dict[str, Argument]:
        inputs, outputs, *_ = self.replica.interface
        extents = shapes.named_extents(
            (s, call.inputs[s.name][0]) for s in inputs if s.name in call.inputs
        )
        sizes, placed = {}, {}
        for spec in outputs:
            if window := call.outputs.get(spec.name):
                placed[spec.name] = self._in_region(window, pools)
            elif spec.name in call.outputs:
                shape = shapes.predict(spec, extents)
                likely = 0 if shape is None else byte_size(spec.dtype, shape)
                likely = likely if likely <= limits.INLINE_TENSOR_BYTES else 0
                sizes[spec.name] = max(likely, self._capacities.get(spec.name, _FIRST_CAPACITY))
        return placed | self._lay_out("outputs", sizes, pools)

    def _grow(self, call: InferRequest, error: OutputInsufficientSizeError) -> None:
        if (
            total := sum(s.length for s in error.output_shapes)
        ) > limits.INLINE_TENSOR_BYTES and not any(call.outputs.values()):
            raise past_limit("bytes in a response", total, limits.INLINE_TENSOR_BYTES)
        for spec, shape in zip(self.replica.interface.outputs, error.output_shapes, strict=True):
            if not shape.is_sufficient:
                if window := call.outputs[spec.name]:
                    raise InvalidArgumentError(
                        f"output {spec.name!r} has the shape {shape.dimensions} and needs "
                        f"{shape.length} bytes of shared memory, not {window.length}"
                    )
                self._capacities[spec.name] = shape.length

    def _in_region(self, window: RegionSlice, pools: dict[tuple[Pool, int], int]) -> Argument:
        region = window.region
        self._region_tokens.add(region.token)
        index = pools.setdefault((region.pool, region.token), len(pools))
        return Argument(index, window.offset, window.length)

    def _lay_out(
        self, kind: str, sizes: dict[str, int], pools: dict[tuple[Pool, int], int]
    ) -> dict[str, Argument]:
        if not sizes:
            return {}
        *offsets, total = itertools.accumulate(map(round_up, sizes.values()), initial=0)
        if kind not in self._own or self._own[kind][0].size < total:
            if old := self._own.pop(kind, None):
                self._burst.release_memory(old[1], wait=False)
                old[0].unlink()
            self._own[kind] = Segment.create(max(total, _FIRST_CAPACITY)), next(regions.tokens)
        segment, token = self._own[kind]
        index = pools.setdefault((Pool(segment.name, segment.size), token), len(pools))
        return {n: Argument(index, at, sizes[n]) for n, at in zip(sizes, offsets, strict=True)}

    def _read(self, place: Argument, length: int) -> bytes:
        return self._own["outputs"][0].mapping[place.offset : place.offset + length]
