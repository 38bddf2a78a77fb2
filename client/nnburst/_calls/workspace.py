"""A workspace in the client: it runs a call that lies in its pools, and recovers from crashes."""

from collections.abc import Mapping
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

from nnburst_shared.calls import retry
from nnburst_shared.calls.workspaces import (
    ABANDONED,
    CLOSED,
    FINISH,
    GIVE_UP,
    RECLAIMING,
    RUNNING,
    START,
    TRANSITIONS,
    WORKER_LET_GO,
    BaseWorkspace,
)
from nnburst_shared.contract.errors import (
    ClosedError,
    DeadObjectError,
    MissedDeadlineError,
    NameChangedError,
    OutputInsufficientSizeError,
)
from nnburst_shared.contract.interfaces import check_same_interface
from nnburst_shared.contract.types import ExecutionResult, Interface
from nnburst_shared.system import forking

from .. import hal
from .placed_call import PlacedCall
from .pools import Pools
from .resilient_model import ResilientPreparedModel, interface_of
from .result_memory import ResultMemory

# Repeated calls read the table's rows themselves, since `move` would cost two function calls.
ON_START, ON_FINISH, ON_GIVE_UP = (TRANSITIONS[event] for event in (START, FINISH, GIVE_UP))


class Workspace(BaseWorkspace[hal.Burst]):
    """Runs one call at a time. A subclass writes the calls, and reads their results."""

    def __init__(
        self, model: ResilientPreparedModel, interface: Interface, config: Mapping[str, Any]
    ) -> None:
        """`config` has the keywords of its executions, such as their hints."""
        super().__init__()
        self.is_inherited = False
        self.pools = Pools()
        self._model = model
        self._interface = interface
        self._config = config
        self._prepared: hal.PreparedModel | None = None
        """What the burst was made from."""
        self._checked_burst: hal.Burst | None = None
        self._results = ResultMemory(len(interface.outputs))
        model.dependants.add(self)
        forking.watch(self)

    def run(self, call: PlacedCall, deadline: int | None) -> None:
        """Runs a call whose inputs are in place, and leaves the results in `call.outputs`."""
        try:
            self.state = ON_START[self.state]
        except KeyError:
            self.move(START)  # Raises the reason.
        try:
            self.execute(call, deadline)
        except BaseException:
            self.state = ON_GIVE_UP[self.state]
            raise
        self.state = ON_FINISH[self.state]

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
            self.pools.capacities = call.layout.grown(self.pools.capacities, shapes)
            call.execution = None

        reconnect = partial(self._reconnect, call, deadline)
        result = retry.retry(error, attempt=attempt, make_room=make_room, reconnect=reconnect)
        self.accept(call, result)

    def bind(self, call: PlacedCall, deadline: int | None) -> hal.Execution:
        """Makes the call's reusable execution. It opens the workspace's burst if there is none."""
        self.check_open()
        if not self.link.burst:
            self.link.open(self.connect, deadline)
        burst = self.link.burst
        self.check_open()
        assert burst, "only closing takes an open burst away"
        self._get_ready(deadline)
        if burst is not self._checked_burst:
            self._check_interface(burst)
        self._model.check_state()
        self.pools.place_growable(call)
        request = call.request()
        holds = [burst.cache_memory(pool) for pool in request.pools if isinstance(pool, hal.Memory)]
        call.execution = execution = burst.create_reusable_execution(request, **self._config)
        del holds  # The execution keeps their tokens from here on.
        return execution

    def connect(self, is_after_crash: bool = False) -> hal.Burst | None:
        """Makes a burst for the link. After a crash, it is None if the next worker dies too."""
        prepared = self._model.prepared(None, self._prepared if is_after_crash else None)
        self._prepared = None if self.state is CLOSED else prepared
        with suppress(DeadObjectError) if is_after_crash else nullcontext():
            return prepared.configure_execution_burst()
        return None

    @property
    def model_version(self) -> int:
        return burst.model_version if (burst := self.link.burst) else 0

    def report_loss(self) -> None:
        self._model.report_loss()

    def check_open(self) -> None:
        self._model.check_open()
        if self.state is CLOSED:
            raise ClosedError(self.closed_reason)

    def close(self, reason: str = "the call is closed") -> None:
        if self.state is not CLOSED:
            self.closed_reason = reason
        super().close()
        self._prepared = self._checked_burst = None
        self._results.close()
        self.pools.close()

    def _after_fork(self) -> None:
        self.is_inherited = True
        self.close("the call was bound before fork(), and is the parent's; bind again here")

    def _check_interface(self, burst: hal.Burst) -> None:
        followed, prepared = self._model.spec.followed, self._prepared
        if followed and followed.replica is None and prepared:
            try:
                check_same_interface(followed.name, self._interface, interface_of(prepared))
            except NameChangedError:
                self.link.drop()  # A later version may fit again.
                raise
        self._checked_burst = burst

    def _get_ready(self, deadline: int | None) -> None:
        if self.state is RECLAIMING:
            self.link.wait_for_jobs(deadline)  # The burst itself waits for the worker.
            self.move(WORKER_LET_GO)
        elif self.state is ABANDONED:  # A task was cancelled before its thread got this far.
            raise MissedDeadlineError("the execution was cancelled")

    def _reconnect(self, call: PlacedCall, deadline: int | None) -> None:
        self._model.note_version()
        self.link.drop()
        self.pools.unbind()
        call.execution = None
        self.check_open()
        self.link.open(partial(self.connect, is_after_crash=True), deadline)
