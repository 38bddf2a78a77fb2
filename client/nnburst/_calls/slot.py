"""A call slot in the client: it copies a call's inputs to its pools, and runs the call."""

import weakref
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any

import numpy as np

from nnburst_shared.calls import retry
from nnburst_shared.calls.layout import FIXED, GROWABLE, InputTensor, Region, pool_size
from nnburst_shared.calls.slots import (
    ABANDONED,
    CLOSE,
    CLOSED,
    FINISH,
    GIVE_UP,
    RECLAIMING,
    RUNNING,
    START,
    TRANSITIONS,
    WORKER_LET_GO,
    BaseCallSlot,
)
from nnburst_shared.contract.elements import encode_strings
from nnburst_shared.contract.errors import (
    ClosedError,
    DeadObjectError,
    Error,
    GeneralFailureError,
    MissedDeadlineError,
    NameChangedError,
    OutputInsufficientSizeError,
)
from nnburst_shared.contract.interfaces import check_same_interface
from nnburst_shared.contract.types import Array, ExecutionResult, Interface
from nnburst_shared.system import forking

from .. import hal
from .copying import Copier, can_copy, copier_for
from .placed_call import PlacedCall
from .resilient_model import ResilientPreparedModel, interface_of
from .result_memory import ResultMemory
from .slabs import locate
from .slot_burst import SlotBurst

_MOST_PLACED_CALLS = 256
# `run` reads the table's rows itself, since `move` would cost it two function calls.
_ON_START, _ON_FINISH, _ON_GIVE_UP = (TRANSITIONS[event] for event in (START, FINISH, GIVE_UP))


class CallSlot(BaseCallSlot):
    """Runs one call at a time. All the calls that it has placed share its two pools."""

    def __init__(
        self, model: ResilientPreparedModel, interface: Interface, config: Mapping[str, Any]
    ) -> None:
        """`config` has the keywords of its executions, such as their hints."""
        super().__init__()
        self.is_inherited = False
        self.connection = SlotBurst(model)
        self._model = model
        self._interface = interface
        self._config = config
        self._checked_burst: hal.Burst | None = None
        self._decoded_outputs = {spec.name for spec in interface.outputs if spec.dtype.hasobject}
        self._calls: dict[Hashable, PlacedCall] = {}
        self._pools: dict[str, hal.Memory] = {}
        self._capacities: dict[str, int] = {}
        self._rooms: dict[Hashable, int] | None = {} if can_copy(interface) else None
        self._templates: dict[tuple[str, ...], tuple[hal.Execution, Copier]] = {}
        """For each choice of outputs, a call that has run, and that others can run as."""
        self._results = ResultMemory(len(interface.outputs))
        forking.watch(self)

    def run_plain(
        self,
        inputs: Any,
        wanted: tuple[str, ...],
        deadline: int | None,
        convert: Callable[[Any], dict[str, Array]],
    ) -> dict[str, Array] | None:
        """The short way, for plain arrays of any shape that fit where an earlier call's lay.

        For other inputs it returns None, and has run nothing. The slot must be IDLE.
        """
        if not (template := self._templates.get(wanted)):
            return None
        execution, copier = template
        if (shapes := copier.copy_in(inputs)) is None:
            return None
        try:
            self.state = _ON_START[self.state]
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
            self.state = _ON_GIVE_UP[self.state]
            raise
        self._model.has_run = True
        self.state = _ON_FINISH[self.state]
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
        """Writes a call's inputs to the pools. The slot must be IDLE."""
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
        call = self._calls.get(key) or self._place_copied(key, feeds, data, wanted)
        for name, view in call.inputs.items():
            view[...] = data[name]
        return call

    def copy_out(self, call: PlacedCall) -> dict[str, Array]:
        """Returns the results of a call that has run, as the caller's own."""
        execution, burst, wanted = call.execution, self.connection.burst, tuple(call.layout.wanted)
        is_template = execution and call.is_reshapable and burst and burst.can_reshape
        if execution and is_template and self._templates.get(wanted, (None,))[0] is not execution:
            if len(self._templates) >= _MOST_PLACED_CALLS:
                self._templates.clear()
            self._templates[wanted] = execution, copier_for(call, self._results)
        # Strings and structures are decoded anew for each call.
        return {
            name: view if name in self._decoded_outputs else self._results.copy(view)
            for name, view in call.outputs.items()
        }

    def run(self, call: PlacedCall, deadline: int | None) -> None:
        """Runs a call whose inputs are in place, and leaves the results in `call.outputs`."""
        try:
            self.state = _ON_START[self.state]
        except KeyError:
            self.move(START)  # Raises the reason.
        try:
            self.execute(call, deadline)
        except BaseException:
            self.state = _ON_GIVE_UP[self.state]
            raise
        self.state = _ON_FINISH[self.state]

    def execute(self, call: PlacedCall, deadline: int | None) -> None:
        """The part of `run` between the moves START and FINISH."""
        if self.state is not RUNNING:
            self._get_ready(deadline)
        try:
            shapes = (call.execution or self.bind(call, deadline)).compute(deadline)[0]
        except (DeadObjectError, OutputInsufficientSizeError) as error:
            return self.resume(call, deadline, error)
        self._model.has_run = True  # These three lines are `accept`, without the cost of a call.
        if shapes is not call.shown_shapes:
            call.show_results(shapes)
        return None

    def accept(self, call: PlacedCall, result: ExecutionResult) -> None:
        self._model.has_run = True
        if result.output_shapes is not call.shown_shapes:
            call.show_results(result.output_shapes)

    def resume(self, call: PlacedCall, deadline: int | None, error: retry.Interruption) -> None:
        """Finishes a call whose worker died, or whose results did not fit."""

        def attempt(mode: int) -> ExecutionResult:
            execution = call.execution or self.bind(call, deadline)
            if mode == retry.COLLECT:
                return execution.collect(deadline)
            is_alone = mode == retry.RUN_ALONE
            return execution.compute_alone(deadline) if is_alone else execution.compute(deadline)

        def make_room(shapes: tuple[hal.OutputShape, ...]) -> None:
            self._capacities, call.execution = call.layout.grown(self._capacities, shapes), None

        reconnect = partial(self._reconnect, call, deadline)
        self.accept(
            call, retry.retry(error, attempt=attempt, make_room=make_room, reconnect=reconnect)
        )

    def bind(self, call: PlacedCall, deadline: int | None) -> hal.Execution:
        """Makes the call's reusable execution. It opens the slot's burst if there is none."""
        self.check_open()
        if not self.connection.burst:
            self.connection.open(deadline)
        burst = self.connection.burst
        self.check_open()
        assert burst, "only closing takes an open burst away"
        self._get_ready(deadline)
        if burst is not self._checked_burst:
            self._check_interface(burst)
        self._model.check_state()
        if size := call.layout.place_growable(self._capacities):
            call.use_growable_pool(self._growable_pool(size))
        request = call.request()
        holds = [burst.cache_memory(pool) for pool in request.pools if isinstance(pool, hal.Memory)]
        call.execution = execution = burst.create_reusable_execution(request, **self._config)
        del holds  # The execution keeps their tokens from here on.
        return execution

    def place(self, key: Hashable, call: PlacedCall) -> None:
        if not self._has_room(FIXED, size := call.layout.fixed_size):
            self._calls.clear()
            self._templates.clear()
            try:
                self._replace_pool(FIXED, size)
            except Error:
                if self._rooms:  # Or one input too large for /dev/shm would fail all others.
                    self._rooms.clear()
                raise
        elif len(self._calls) >= _MOST_PLACED_CALLS:
            # Copied, since a finaliser may remove a call at any moment.
            self._calls.pop(next(iter(self._calls.copy())), None)
        call.use_fixed_pool(self._pools[FIXED])
        self._calls[key] = call

    def forget_call(self, key: Hashable) -> None:
        self._calls.pop(key, None)

    def reclaim(self, deadline: int | None) -> None:
        """Waits until an ABANDONED slot is IDLE again."""
        self.connection.wait_until_released(deadline)
        self.move(WORKER_LET_GO)

    @property
    def model_version(self) -> int:
        return burst.model_version if (burst := self.connection.burst) else 0

    @property
    def is_released(self) -> bool:
        return self.connection.is_released

    @property
    def is_opening(self) -> bool:
        return self.connection.is_opening

    def check_open(self) -> None:
        self._model.check_open()
        if self.state is CLOSED:
            raise ClosedError(self.closed_reason)

    def close(self, reason: str = "the call is closed") -> None:
        if self.state is not CLOSED:
            self.closed_reason = reason
        self.move(CLOSE)
        self.connection.close()
        self._checked_burst = None
        self._unbind()
        self._calls.clear()
        self._results.close()
        for pool in self._pools.copy().values():
            pool.close()

    def _after_fork(self) -> None:
        self.is_inherited = True
        self.close("the call was bound before fork(), and is the parent's; bind again here")

    def _check_interface(self, burst: hal.Burst) -> None:
        followed, prepared = self._model.spec.followed, self.connection.prepared
        if followed and followed.replica is None and prepared:
            try:
                check_same_interface(followed.name, self._interface, interface_of(prepared))
            except NameChangedError:
                self.connection.drop()  # A later version may fit again.
                raise
        self._checked_burst = burst

    def _get_ready(self, deadline: int | None) -> None:
        if self.state is RECLAIMING:
            self.connection.wait_for_jobs(deadline)  # The burst itself waits for the worker.
            self.move(WORKER_LET_GO)
        elif self.state is ABANDONED:  # A task was cancelled before its thread got this far.
            raise MissedDeadlineError("the execution was cancelled")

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
            region = self._lent_region(key, *shared, length) if shared else None
            inputs.append(InputTensor(name, array.shape, length, region))
        self.check_open()
        rooms = None if any(tensor.region for tensor in inputs) else self._rooms
        self.place(key, call := PlacedCall(self._interface, inputs, wanted, rooms))
        return call

    def _lent_region(self, key: Hashable, pool: hal.Memory, offset: int, length: int) -> Region:
        """A region of the caller's own memory, for the call that is placed under `key`."""
        slot = weakref.ref(self)

        def forget(_: object) -> None:  # The call must not keep a freed array's pool mapped.
            if alive := slot():
                alive.forget_call(key)

        return Region(weakref.ref(pool, forget), offset, length)

    def _reconnect(self, call: PlacedCall, deadline: int | None) -> None:
        self.connection.drop()
        self._unbind()
        call.execution = None
        self.check_open()
        self.connection.open(deadline, is_after_crash=True)

    def _growable_pool(self, size: int) -> hal.Memory:
        if not self._has_room(GROWABLE, size):
            self._unbind()
            try:
                self._replace_pool(GROWABLE, size)
            except Error:
                self._capacities = {}  # Or one result too large for /dev/shm would fail all others.
                raise
        return self._pools[GROWABLE]

    def _has_room(self, kind: str, size: int) -> bool:
        return kind in self._pools and self._pools[kind].size >= size

    def _replace_pool(self, kind: str, size: int) -> None:
        if old := self._pools.pop(kind, None):
            old.close()
        self._pools[kind] = hal.Memory(pool_size(size))

    def _unbind(self) -> None:
        self._templates.clear()
        for call in self._calls.copy().values():
            call.execution = None


def _encode(strings: Array) -> Array:
    """Pads to a power of two, so that texts of similar length share a layout."""
    encoded = encode_strings(strings)
    return np.frombuffer(encoded.ljust(1 << len(encoded).bit_length(), b"\0"), np.uint8)
