"""A call whose arrays lie in shared memory."""

from collections.abc import Iterator, Mapping
from typing import Any

from nnburst_shared.contract.errors import (
    GeneralFailureError,
    InvalidArgumentError,
    MissedDeadlineError,
)
from nnburst_shared.contract.types import Array
from nnburst_shared.system.clock import deadline_after
from nnburst_shared.system.closing import Closing

from .._calls.pending_call import Flight
from .._calls.placed_call import Plan
from .._calls.slot import Lane
from .coercion import coerce
from .signature import ModelSignature


class _Inputs(Mapping[str, Array]):
    """Assigning to a name copies into its array, since replacing the array would do nothing."""

    def __init__(self, lane: Lane, signature: ModelSignature, arrays: dict[str, Array]) -> None:
        self._lane = lane
        self._signature = signature
        self._arrays = arrays

    def __getitem__(self, name: str) -> Array:
        if self._lane.is_inherited:  # Writing to it would change the parent's input.
            self._lane.check_usable()
        return self._arrays[name]

    def __setitem__(self, name: str, value: Any) -> None:
        target, array = self[name], coerce(self._signature.inputs[name], value)
        if array.shape != target.shape:
            raise InvalidArgumentError(
                f"input {name!r} is bound with shape {target.shape}, got {array.shape}"
            )
        target[...] = array

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)


class BoundCall(Closing):
    """Write to `inputs`, run, and read `outputs`. Made by `Model.bind`; for one thread at a time.

    Each run overwrites the outputs. The arrays stay valid after `close`.
    """

    def __init__(self, lane: Lane, signature: ModelSignature, plan: Plan) -> None:
        self.inputs = _Inputs(lane, signature, plan.inputs)
        self.outputs: Mapping[str, Array] = plan.outputs
        self._lane = lane
        self._plan = plan
        self._idle = True
        self._started: Flight | None = None
        self._cancelled: Flight | None = None

    def run(self, timeout: float | None = None) -> None:
        deadline = None if timeout is None else deadline_after(timeout)
        try:
            del self._idle  # An atomic test-and-clear.
        except AttributeError:
            self._take_over(deadline)
        try:
            self._lane.execute(self._plan, deadline)
        finally:
            self._idle = True

    def start(self, timeout: float | None = None) -> None:
        """Begins a run, and returns. Leave the arrays alone until `wait` has returned."""
        self._started = self._launch(deadline_after(timeout), is_awaited=False)

    def wait(self, timeout: float | None = None) -> None:
        """Waits for the run that `start` began. If `timeout` passes, the run goes on."""
        until = deadline_after(timeout)
        if (flight := self._started) is None or self._lane.is_inherited:
            self._lane.check_usable()
            raise GeneralFailureError("there is no run to wait for; call start() first")
        try:
            has_ended = flight.wait(until)
        except Exception:
            self._started, self._idle = None, True
            raise
        if not has_ended:
            raise MissedDeadlineError("the run has not finished yet; wait again")
        self._started, self._idle = None, True

    async def run_async(self, timeout: float | None = None) -> None:
        """`run`, waiting on the event loop. Cancelling it cancels the execution."""
        deadline = None if timeout is None else deadline_after(timeout)
        if self._cancelled:
            await self._cancelled.leave_on_loop(deadline)
        flight = self._launch(deadline, is_awaited=True)
        try:
            await flight.wait_on_loop()
        except Exception:
            self._idle = True
            raise
        except BaseException:
            self._cancelled = flight
            raise
        self._idle = True

    def close(self) -> None:
        self._lane.close()

    def _launch(self, deadline: int | None, is_awaited: bool) -> Flight:
        self._lane.check_usable()
        try:
            del self._idle
        except AttributeError:
            self._take_over(deadline)
        try:
            return Flight(self._lane, self._plan, deadline, is_awaited)
        except BaseException:
            self._idle = True
            raise

    def _take_over(self, deadline: int | None) -> None:
        """From a run that was cancelled. Any other keeps the call."""
        self._lane.check_usable()
        if not (cancelled := self._cancelled):
            raise GeneralFailureError("the call is already running; wait for it, or bind another")
        cancelled.leave(deadline)
        self._cancelled = None
