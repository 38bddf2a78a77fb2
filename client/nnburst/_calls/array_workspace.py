"""A workspace for a model. It copies a call's arrays to its pools, and the results out."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

from nnburst_shared.calls.layout import InputTensor
from nnburst_shared.calls.workspaces import START
from nnburst_shared.contract.elements import encode_strings
from nnburst_shared.contract.errors import (
    DeadObjectError,
    GeneralFailureError,
    OutputInsufficientSizeError,
)
from nnburst_shared.contract.types import Array, Interface

from .copying import can_copy, copier_for
from .placed_call import PlacedCall
from .pools import MOST_PLACED_CALLS
from .resilient_model import ResilientPreparedModel
from .slabs import locate
from .workspace import ON_FINISH, ON_GIVE_UP, ON_START, Workspace


class ArrayWorkspace(Workspace):
    def __init__(
        self, model: ResilientPreparedModel, interface: Interface, config: Mapping[str, Any]
    ) -> None:
        super().__init__(model, interface, config)
        self._templates = self.pools.templates
        self._can_copy = can_copy(interface)
        self._decoded_outputs = {spec.name for spec in interface.outputs if spec.dtype.hasobject}

    def run_plain(
        self,
        inputs: Any,
        wanted: tuple[str, ...],
        deadline: int | None,
        convert: Callable[[Any], dict[str, Array]],
    ) -> dict[str, Array] | None:
        """The short way, for plain arrays of any shape that fit where an earlier call's lay.

        For other inputs it returns None, and has run nothing. The workspace must be IDLE.
        """
        if not (template := self._templates.get(wanted)):
            return None
        execution, copier = template
        if (shapes := copier.copy_in(inputs)) is None:
            return None
        try:
            self.state = ON_START[self.state]
        except KeyError:
            self.move(START)  # Raises the reason.
        try:
            try:
                results = copier.copy_out(execution.compute_reshaped(shapes, deadline))
            except (DeadObjectError, OutputInsufficientSizeError) as error:
                self.resume(call := self.copy_in(convert(inputs), wanted), deadline, error)
                results = self.copy_out(call)
            except BufferError:
                raise GeneralFailureError("something overwrote the burst's mailbox") from None
        except BaseException:
            self.state = ON_GIVE_UP[self.state]
            raise
        self._model.has_run = True
        self.state = ON_FINISH[self.state]
        return results

    def run_converted(
        self,
        inputs: Any,
        wanted: tuple[str, ...],
        deadline: int | None,
        convert: Callable[[Any], dict[str, Array]],
    ) -> dict[str, Array]:
        """The long way, for what `run_plain` has turned down. `convert` says what is wrong."""
        feeds = convert(inputs)
        if feeds is not inputs and (results := self.run_plain(feeds, wanted, deadline, dict)):
            return results
        self.run(call := self.copy_in(feeds, wanted), deadline)
        return self.copy_out(call)

    def copy_in(self, feeds: dict[str, Array], wanted: tuple[str, ...]) -> PlacedCall:
        """Writes a call's inputs to the pools. The workspace must be IDLE."""
        # Calls with equal keys have equal requests, so a known key needs no checking.
        key: tuple[Hashable, ...] = wanted
        data = feeds
        for name, array in feeds.items():
            key += (name, array.shape)
            if array.dtype.hasobject:
                data = data | {name: _encode(array)}
                key += (data[name].size,)
            elif array.base is not None and (shared := locate(array)):
                key += (id(shared[0]), shared[1])
        call = self.pools.calls.get(key) or self._place_copied(key, feeds, data, wanted)
        for name, view in call.inputs.items():
            view[...] = data[name]
        return call

    def copy_out(self, call: PlacedCall) -> dict[str, Array]:
        """Returns the results of a call that has run, as the caller's own."""
        execution, burst, wanted = call.execution, self.link.burst, tuple(call.layout.wanted)
        is_template = execution and call.is_reshapable and burst and burst.can_reshape
        if execution and is_template and self._templates.get(wanted, (None,))[0] is not execution:
            if len(self._templates) >= MOST_PLACED_CALLS:
                self._templates.clear()
            self._templates[wanted] = execution, copier_for(call, self._results)
        # Strings and structures are decoded anew for each call.
        return {
            name: view if name in self._decoded_outputs else self._results.copy(view)
            for name, view in call.outputs.items()
        }

    def _place_copied(
        self,
        key: Hashable,
        feeds: dict[str, Array],
        data: dict[str, Array],
        wanted: tuple[str, ...],
    ) -> PlacedCall:
        inputs = []
        for name, array in feeds.items():
            length, shared = data[name].nbytes, locate(array)
            region = self.pools.lent_region(key, *shared, length) if shared else None
            inputs.append(InputTensor(name, array.shape, length, region))
        self.check_open()
        is_plain = self._can_copy and not any(tensor.region for tensor in inputs)
        rooms = self.pools.rooms if is_plain else None
        self.pools.place(key, call := PlacedCall(self._interface, inputs, wanted, rooms))
        return call


def _encode(strings: Array) -> Array:
    """Pads to a power of two, so that texts of similar length share a layout."""
    encoded = encode_strings(strings)
    return np.frombuffer(encoded.ljust(1 << len(encoded).bit_length(), b"\0"), np.uint8)
