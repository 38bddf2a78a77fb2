"""A bound request, in the form in which the C loop runs it."""

import ctypes
from collections.abc import Mapping, Sequence
from ctypes import c_int64
from itertools import zip_longest
from typing import NamedTuple, Protocol

import numpy as np

from nnburst_shared.channel import packed_shapes
from nnburst_shared.contract.limits import RANK
from nnburst_shared.contract.types import (
    UNKNOWN,
    Array,
    ExecutionResult,
    Interface,
    Invocation,
    Shape,
    TensorSpec,
)
from nnburst_shared.contract.validation import CheckedRequest

from ... import native
from ...native import NativeCall
from .batcher import NativeBatcher
from .state import NativeState

_WORD_BYTES = ctypes.sizeof(c_int64)


class HasRepeat(Protocol):
    fields: native.RepeatFields


class NativeRun(NamedTuple):
    """What a handler offers to the loop for one request."""

    call: NativeCall
    state: NativeState | None = None
    counts_bytes: bool = True
    """False if the sizes of the request's regions say nothing of what a call moves."""
    repeat: HasRepeat | None = None


def output_rules(
    call: NativeCall, ran: CheckedRequest, result: ExecutionResult
) -> list[Shape | None]:
    """For each wanted output, how its shape follows from the inputs'. request.h has the form.

    Models can declare false shapes, so a rule counts only if it explains a `result` that has come.
    """
    inputs = {spec.name: spec for spec in call.interface.inputs}
    sources: dict[str, int] = {}
    extents: dict[int, int] = {}
    for number, (spec, _, shape) in enumerate(ran.inputs):
        named = zip(inputs[spec.name].dimension_names, shape or (), strict=False)
        for axis, (name, extent) in enumerate(named):
            extents[rule := -1 - (number * RANK + axis)] = extent
            if name:
                sources.setdefault(name, rule)

    def rule_of(spec: TensorSpec, found: Shape) -> Shape | None:
        rule = []
        for extent, name in zip_longest(spec.shape or (), spec.dimension_names):
            if extent == UNKNOWN and name not in sources:
                return None
            rule.append(sources[name] if extent == UNKNOWN else extent)
        is_true = spec.shape is not None and tuple(extents.get(n, n) for n in rule) == found
        return tuple(rule) if is_true else None

    wanted = {tensor.spec.name for tensor in ran.outputs}
    described = zip(call.interface.outputs, result.output_shapes, strict=True)
    return [rule_of(spec, shape.dimensions) for spec, shape in described if spec.name in wanted]


class _Place(NamedTuple):
    """Where one of a request's tensors lies."""

    position: int
    spec: TensorSpec
    memory: memoryview | Array
    rule: Shape | None


class NativeRequest:
    """It keeps alive all that the loop reads while it runs the request."""

    def __init__(
        self,
        run: NativeRun,
        invocation: Invocation,
        request: CheckedRequest,
        regions: Sequence[memoryview],
        rules: Sequence[Shape | None],
        batcher: NativeBatcher | None,
    ) -> None:
        call, state, counts_bytes, repeat = run
        self.cancel = call.cancel
        self.has_rules = any(rule is not None for rule in rules)
        self.state = state
        self._retained = call, regions, repeat
        interface, given = call.interface, len(request.inputs)
        fed = [at for at, argument in enumerate(invocation.inputs) if argument]
        self._outputs = [at for at, argument in enumerate(invocation.outputs) if argument]
        inputs = [
            _Place(at, interface.inputs[at], region, interface.inputs[at].shape)
            for at, region in zip(fed, regions[:given], strict=True)
        ]
        outputs = [
            _Place(at, interface.outputs[at], region, rule)
            for at, region, rule in zip(self._outputs, regions[given:], rules, strict=True)
        ]
        if state:
            _add_state(inputs, outputs, interface, state)
        tensors = (native.Tensor * (len(inputs) + len(outputs)))(
            *(_tensor(place, batcher.row_axes.inputs if batcher else {}) for place in inputs),
            *(_tensor(place, batcher.row_axes.outputs if batcher else {}) for place in outputs),
        )
        kind = tuple(fed), tuple(self._outputs), invocation.config
        own_shapes = packed_shapes.pack_inputs(tensor.shape or () for tensor in request.inputs)
        reply = c_int64 * (len(self._outputs) * (3 + RANK))
        self._last_reply = reply()
        self._fields = native.RequestFields(
            engine=native.address_of(call.engine),
            batch_engine=native.address_of(call.batch_engine),
            kind=batcher and ctypes.pointer(batcher.kind_of(kind)),
            state=state and ctypes.pointer(state.fields),
            state_tensors=len(inputs) - given,
            argument=ctypes.addressof(call.argument),
            uses_threads=ctypes.pointer(call.uses_threads),
            tensors=tensors,
            inputs=len(inputs),
            outputs=len(outputs),
            is_reshapable=invocation.reshapable_inputs,
            own_shapes=own_shapes,
            own_words=len(own_shapes) // _WORD_BYTES,
            reply=reply(),
            last_reply=self._last_reply,
            has_new_shapes=1,
            counts_bytes=counts_bytes,
            repeat=repeat and ctypes.pointer(repeat.fields),
        )
        self.address = ctypes.addressof(self._fields)

    @property
    def has_failed(self) -> bool:
        """Whether a run has failed. The loop then leaves the request's calls to Python."""
        return bool(self._fields.has_failed)

    def note_reply(self, result: ExecutionResult | None) -> bool:
        """As `Request.note_reply`. The loop keeps the same record for its own replies."""
        packed = packed_shapes.pack_outputs(result.output_shapes, self._outputs) if result else b""
        if len(packed) > ctypes.sizeof(self._last_reply):
            packed = b""
        earlier = ctypes.string_at(self._last_reply, self._fields.last_words * _WORD_BYTES)
        ctypes.memmove(self._last_reply, packed, len(packed))
        self._fields.last_words = len(packed) // _WORD_BYTES
        return bool(packed) and packed == earlier


def _add_state(
    inputs: list[_Place], outputs: list[_Place], interface: Interface, state: NativeState
) -> None:
    input_names, output_names = ([s.name for s in side] for side in interface[:2])
    for (output, fed), earlier, later in zip(state.pairs, state.earlier, state.later, strict=True):
        inputs.append(_Place(input_names.index(fed.name), fed, earlier, earlier.shape))
        spec = interface.outputs[at := output_names.index(output.name)]
        outputs.append(_Place(at, spec, later, later.shape if spec.shape == later.shape else None))


def _tensor(place: _Place, row_axes: Mapping[str, int]) -> native.Tensor:
    position, spec, memory, rule = place
    array = memory if isinstance(memory, np.ndarray) else np.frombuffer(memory, np.uint8)
    tensor = native.Tensor(array.ctypes.data, array.nbytes, spec.dtype.itemsize, position)
    tensor.row_axis = row_axes.get(spec.name, native.NO_ROWS)
    tensor.rule_rank = -1 if rule is None else len(rule)
    tensor.rule[: len(rule or ())] = rule or ()
    if array is memory:  # It is state, whose shape no call brings.
        tensor.bytes, tensor.rank = array.nbytes, array.ndim
        tensor.extents[: array.ndim] = array.shape
    return tensor
