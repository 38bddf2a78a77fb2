"""A bound request, in the form in which the C loop runs it."""

import ctypes
from collections.abc import Sequence
from ctypes import c_int64
from itertools import zip_longest

import numpy as np

from nnburst_shared.channel import packed_shapes
from nnburst_shared.contract.limits import RANK
from nnburst_shared.contract.types import UNKNOWN, ExecutionResult, Invocation, Shape, TensorSpec
from nnburst_shared.contract.validation import CheckedRequest

from .. import native
from ..native import NativeCall

_WORD_BYTES = ctypes.sizeof(c_int64)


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


class NativeRequest:
    """It keeps alive all that the loop reads while it runs the request."""

    def __init__(
        self,
        call: NativeCall,
        invocation: Invocation,
        request: CheckedRequest,
        regions: Sequence[memoryview],
        rules: Sequence[Shape | None],
    ) -> None:
        self.cancel = call.cancel
        self.has_rules = any(rule is not None for rule in rules)
        self._retained = call, regions
        inputs = [at for at, argument in enumerate(invocation.inputs) if argument]
        self._outputs = [at for at, argument in enumerate(invocation.outputs) if argument]
        declared = [call.interface.inputs[at].shape for at in inputs]
        tensors = (native.Tensor * len(regions))()
        for tensor, (spec, _, _), region, position, rule in zip(
            tensors,
            request.inputs + request.outputs,
            regions,
            inputs + self._outputs,
            (*declared, *rules),
            strict=True,
        ):
            tensor.data = np.frombuffer(region, np.uint8).ctypes.data
            tensor.capacity, tensor.item_size = len(region), spec.dtype.itemsize
            tensor.position, tensor.rule_rank = position, -1 if rule is None else len(rule)
            tensor.rule[: len(rule or ())] = rule or ()
        own_shapes = packed_shapes.pack_inputs(tensor.shape or () for tensor in request.inputs)
        reply = c_int64 * (len(self._outputs) * (3 + RANK))
        self._last_reply = reply()
        self._fields = native.RequestFields(
            engine=native.address_of(call.engine),
            argument=ctypes.addressof(call.argument),
            uses_threads=ctypes.pointer(call.uses_threads),
            tensors=tensors,
            inputs=len(inputs),
            outputs=len(self._outputs),
            is_reshapable=invocation.reshapable_inputs,
            own_shapes=own_shapes,
            own_words=len(own_shapes) // _WORD_BYTES,
            reply=reply(),
            last_reply=self._last_reply,
            has_new_shapes=1,
        )
        self.address = ctypes.addressof(self._fields)

    @property
    def has_failed(self) -> bool:
        """Whether a run has failed. The loop then leaves the request's calls to Python."""
        return bool(self._fields.has_failed)

    def note_reply(self, result: ExecutionResult | None) -> bool:
        """As `BoundRequest.note_reply`. The loop keeps the same record for its own replies."""
        packed = packed_shapes.pack_outputs(result.output_shapes, self._outputs) if result else b""
        if len(packed) > ctypes.sizeof(self._last_reply):
            packed = b""
        earlier = ctypes.string_at(self._last_reply, self._fields.last_words * _WORD_BYTES)
        ctypes.memmove(self._last_reply, packed, len(packed))
        self._fields.last_words = len(packed) // _WORD_BYTES
        return bool(packed) and packed == earlier
