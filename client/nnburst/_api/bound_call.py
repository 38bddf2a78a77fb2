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

from .._calls.pending_call import PendingCall, make_ready
from .._calls.placed_call import PlacedCall
from .._calls.workspace import Workspace
from .coercion import coerce
from .signature import ModelSignature


class _Inputs(Mapping[str, Array]):
    """Assigning to a name copies into its array, since replacing the array would do nothing."""

    def __init__(
        self, workspace: Workspace, signature: ModelSignature, arrays: dict[str, Array]
    ) -> None:
        self._workspace = workspace
        self._signature = signature
        self._arrays = arrays

    def __getitem__(self, name: str) -> Array:
        if self._workspace.is_inherited:  # Writing to it would change the parent's input.
            self._workspace.check_open()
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

    def __init__(self, workspace: Workspace, signature: ModelSignature, call: PlacedCall) -> None:
        self.inputs = _Inputs(workspace, signature, call.inputs)
        self.outputs: Mapping[str, Array] = call.outputs
        self._workspace = workspace
        self._call = call
        self._started: PendingCall | None = None

    @property
    def version(self) -> int | None:
        """For a model that follows a name, the version that made `outputs`."""
        return self._workspace.model_version or None

    def run(self, timeout: float | None = None) -> None:
        self._workspace.run(self._call, None if timeout is None else deadline_after(timeout))

    def start(self, timeout: float | None = None) -> None:
        """Begins a run, and returns. Leave the arrays alone until `wait` has returned."""
        self._started = PendingCall(self._workspace, self._call, deadline_after(timeout))

    def wait(self, timeout: float | None = None) -> None:
        """Waits for the run that `start` began. If `timeout` passes, the run goes on."""
        until = deadline_after(timeout)
        self._workspace.check_open()
        if not (pending := self._started):
            raise GeneralFailureError("there is no run to wait for; call start() first")
        try:
            has_ended = pending.wait(until)
        except Exception:
            if pending.has_failed:
                self._started = None
            raise
        if not has_ended:
            raise MissedDeadlineError("the run has not finished yet; wait again")
        self._started = None

    async def run_async(self, timeout: float | None = None) -> None:
        """`run`, waiting on the event loop. Cancelling it cancels the execution."""
        deadline = None if timeout is None else deadline_after(timeout)
        await make_ready(self._workspace, deadline)
        await PendingCall(self._workspace, self._call, deadline).wait_on_loop()

    def close(self) -> None:
        self._workspace.close()
