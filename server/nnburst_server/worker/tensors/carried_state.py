"""One client's state. It changes only when a call has succeeded."""

import threading
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from nnburst_shared.contract import limits
from nnburst_shared.contract.elements import byte_size
from nnburst_shared.contract.errors import past_limit
from nnburst_shared.contract.types import Array, Interface

from ...backends.runner import Value
from ...statistics.counters import Counters
from ..loop.state import NativeState, suits_loop
from .pairs import StatePair, first_shape


@dataclass(slots=True)
class Step:
    """The call that has made a state."""

    marks: memoryview
    """The mailbox's words in which the client marks the calls that it has given up."""
    sequence: int
    was_given_up: bool = False
    in_loop: NativeState | None = None
    """While it is set, the C loop may have made later states. This then stands for the latest."""

    def leave_loop(self) -> None:
        if state := self.in_loop:
            self.sequence, self.in_loop = state.stop(), None

    def is_given_up(self) -> bool:
        """Ask before the channel's next call is answered. After that the marks may move on."""
        last, first = self.marks
        self.was_given_up |= (first or last) <= self.sequence + 1 <= last
        return self.was_given_up


_NO_STEP = Step(memoryview(bytes(8)).cast("I"), 0)


class CarriedState:
    """Hold `lock` from `inputs_for` until `advance`."""

    def __init__(
        self, interface: Interface, pairs: Sequence[StatePair], counters: Counters
    ) -> None:
        self.lock = threading.Lock()
        self.pairs = pairs
        self.latest_steps: weakref.WeakKeyDictionary[object, Step] = weakref.WeakKeyDictionary()
        """For each of the client's bursts."""
        self._specs = {spec.name: spec for spec in interface.inputs}
        self._counters = counters
        self._is_closed = False
        self._bytes = 0
        self._state: Sequence[Value] = ()
        self._earlier: Sequence[Value] = ()
        """Kept, since a client can give up a call whose reply is already on its way."""
        self._step = _NO_STEP
        self._lent: NativeState | None = None
        counters.states += 1

    @property
    def values(self) -> Sequence[Value]:
        """In the order of `pairs`. It is empty before the first call.

        Without `lock`, only the shapes are sure to be current.
        """
        return self._earlier if self._step.is_given_up() else self._state

    def inputs_for(self, given: Mapping[str, Array]) -> Sequence[Value]:
        """The state inputs of a call that has these inputs of its own."""
        self._take_back()
        if self._step is not _NO_STEP:
            self._set(self.values)
        state = self._state
        return [
            given[name]
            if (name := pair.input.name) in given
            else state[at]
            if state
            else self._zeros(pair, given)
            for at, pair in enumerate(self.pairs)
        ]

    def check_room(self, size: int) -> None:
        if size > limits.STATE_BYTES_PER_CLIENT:
            raise past_limit("bytes of one client's state", size, limits.STATE_BYTES_PER_CLIENT)
        if (total := self._counters.state_bytes - self._bytes + size) > limits.STATE_BYTES:
            raise past_limit("bytes of all the state of a model", total, limits.STATE_BYTES)

    def advance(self, state: Sequence[Value], step: Step) -> None:
        earlier = self._state
        self._set(state)
        self._earlier, self._step = earlier, step

    def values_for_loop(self) -> Sequence[Array]:
        """Arrays like the state's, if the C loop could keep it. Else it is empty."""
        state = self._state
        return state if suits_loop(state, self._earlier) else ()

    def lend(self, room: NativeState) -> None:
        """After `advance`: has the C loop run the next steps, until Python needs the state."""
        if self._state and room.lend(self._state, self._step.sequence):
            self._lent = self._step.in_loop = room

    def reset(self) -> None:
        with self.lock:
            self._take_back()
            self._set(())

    def count_in(self, counters: Counters) -> None:
        """For the next version of its model."""
        for changed, sign in (self._counters, -1), (counters, 1):
            changed.states += sign
            changed.state_bytes += sign * self._bytes
        self._counters = counters

    def close(self) -> None:
        """It does not wait for a call that is still running."""
        self._is_closed = True
        self._counters.states -= 1
        self._set(())

    def _take_back(self) -> None:
        room, self._lent = self._lent, None
        if not room:
            return
        room.stop()
        self._step.leave_loop()
        if room.fields.has_advanced and not self._is_closed:
            self._state = [array.copy() for array in room.later]
            self._earlier = [array.copy() for array in room.earlier]

    def _set(self, state: Sequence[Value]) -> None:
        size = sum([value.nbytes for value in state]) if state is not self._state else self._bytes
        if self._is_closed:
            state, size = (), 0
        elif size > self._bytes:
            self.check_room(size)
        self._counters.state_bytes += size - self._bytes
        self._state, self._bytes, self._earlier, self._step = state, size, (), _NO_STEP

    def _zeros(self, pair: StatePair, given: Mapping[str, Array]) -> Array:
        spec, state = pair.input, {other.input.name for other in self.pairs}
        own = [(self._specs[name], a.shape) for name, a in given.items() if name not in state]
        self.check_room(byte_size(spec.dtype, shape := first_shape(pair, own)))
        zero = "" if spec.dtype.hasobject else spec.quantisation and spec.quantisation.zero_point
        return np.full(shape, 0 if zero is None else zero, spec.dtype)
