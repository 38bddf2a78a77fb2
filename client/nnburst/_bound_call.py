"""A call whose arrays lie in shared memory."""

import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, wait
from typing import Any

from nnburst_shared.clock import deadline_after, seconds_left
from nnburst_shared.errors import GeneralFailureError, InvalidArgumentError, MissedDeadlineError
from nnburst_shared.types import Array

from ._coercion import coerce
from ._lane import Lane
from ._plan import Plan
from ._signature import Signature
from .hal._closing import Closing


class _Inputs(Mapping[str, Array]):
    """Assigning to a name copies into its array, since replacing the array would do nothing."""

    def __init__(self, lane: Lane, signature: Signature, arrays: dict[str, Array]) -> None:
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

    def __init__(self, lane: Lane, signature: Signature, plan: Plan) -> None:
        self.inputs = _Inputs(lane, signature, plan.inputs)
        self.outputs: Mapping[str, Array] = plan.outputs
        self._lane = lane
        self._plan = plan
        self._idle = True
        self._started: Future[None] | None = None

    def run(self, timeout: float | None = None) -> None:
        try:
            del self._idle  # An atomic test-and-clear.
        except AttributeError:
            raise self._busy() from None
        try:
            self._lane.execute(self._plan, None if timeout is None else deadline_after(timeout))
        finally:
            self._idle = True

    def start(self, timeout: float | None = None) -> None:
        """Begins a run in the background. Leave the arrays alone until `wait` returns."""
        deadline = deadline_after(timeout)
        self._lane.check_usable()
        started: Future[None] = Future()
        started.set_running_or_notify_cancel()
        thread = threading.Thread(target=self._complete, args=(started, deadline), daemon=True)
        try:
            del self._idle
        except AttributeError:
            raise self._busy() from None
        self._started = started
        thread.start()

    def wait(self, timeout: float | None = None) -> None:
        """Waits for the run that `start` began. If `timeout` passes, the run goes on."""
        if (started := self._started) is None or self._lane.is_inherited:
            self._lane.check_usable()
            raise GeneralFailureError("there is no run to wait for; call start() first")
        if not wait([started], seconds_left(deadline_after(timeout))).done:
            raise MissedDeadlineError("the run has not finished yet; wait again")
        self._started = None
        started.result()

    async def run_async(self, timeout: float | None = None) -> None:
        import asyncio  # Slow to import, and loaded already if this runs.

        self.start(timeout)
        assert self._started
        await asyncio.wrap_future(self._started)
        self._started = None

    def close(self) -> None:
        self._lane.close()

    def _complete(self, started: Future[None], deadline: int | None) -> None:
        try:
            try:
                self._lane.execute(self._plan, deadline)
            finally:
                self._idle = True
        except Exception as error:
            started.set_exception(error)
        else:
            started.set_result(None)

    def _busy(self) -> GeneralFailureError:
        self._lane.check_usable()
        return GeneralFailureError("the call is already running; wait for it, or bind another")
