"""One caller's way to a model: a burst, its memory, and recovery when the worker dies."""

from collections.abc import Hashable

from nnburst_shared.channel.caller import Caller
from nnburst_shared.contract.elements import round_up
from nnburst_shared.contract.errors import (
    DeadObjectError,
    Error,
    GeneralFailureError,
    MissedDeadlineError,
    OutputInsufficientSizeError,
)
from nnburst_shared.system import forking

from .. import hal
from .._api.signature import ModelSignature
from .placed_call import Plan
from .resilient_model import Link

_MOST_PLANS = 256
_MOST_ATTEMPTS = 8
_PAGE = 4096
Interruption = DeadObjectError | OutputInsufficientSizeError


class Lane:
    """Runs one call at a time. Its plans all lie over the same two pools."""

    def __init__(self, link: Link, signature: ModelSignature) -> None:
        self.plans: dict[Hashable, Plan] = {}
        self.ended = ""
        """Why it cannot be used any more."""
        self.is_inherited = False
        self._link = link
        self._signature = signature
        self._prepared: hal.PreparedModel | None = None
        self._burst: hal.Burst | None = None
        self._pools: dict[str, hal.Memory] = {}
        self._needed: dict[str, int] = {}
        forking.watch(self)

    def add(self, key: Hashable, plan: Plan) -> None:
        if not self._has_room("fixed", plan.fixed_size):
            self.plans.clear()
        elif len(self.plans) >= _MOST_PLANS:
            # Copied, since a finaliser may remove a plan at any moment.
            self.plans.pop(next(iter(self.plans.copy())), None)
        plan.place_fixed(self._pool("fixed", plan.fixed_size))
        self.plans[key] = plan

    def execute(self, plan: Plan, deadline: int | None) -> None:
        """Runs a plan whose inputs are in place, and leaves the results in `plan.outputs`."""
        try:
            shapes = (plan.execution or self.attach(plan, deadline)).compute(deadline)[0]
        except (DeadObjectError, OutputInsufficientSizeError) as error:
            return self.resume(plan, deadline, error)
        self._link.has_run = True  # This is `finish`, without the cost of a call.
        if shapes is not plan.shapes:
            plan.show(shapes)
        return None

    def finish(self, plan: Plan, shapes: tuple[hal.OutputShape, ...]) -> None:
        self._link.has_run = True
        if shapes is not plan.shapes:
            plan.show(shapes)

    def resume(self, plan: Plan, deadline: int | None, error: Interruption) -> None:
        """Collects results that did not fit, and runs again on a new worker if the old one died.

        A second crash under this very input ends that.
        """
        crashes = 0
        for _ in range(_MOST_ATTEMPTS):
            try:
                if isinstance(error, OutputInsufficientSizeError):
                    return self.finish(plan, self._grow(plan, error, deadline).collect(deadline)[0])
                self._drop_burst()
                plan.execution = None
                self.check_usable()
                crashes += error.was_running
                if crashes == 2:
                    raise _CannotRecoverError(f"this call crashed or hung twice: {error}")
                self._reconnect(deadline, error)
                execution = self.attach(plan, deadline)
                compute = execution.compute_alone if crashes else execution.compute
                return self.finish(plan, compute(deadline)[0])
            except _CannotRecoverError as failure:
                raise DeadObjectError(str(failure), was_running=crashes == 2) from None
            except (DeadObjectError, OutputInsufficientSizeError) as again:
                error = again
        raise error

    @property
    def uses_channel(self) -> bool:
        return self._link.recipe.transport == "channel"

    @property
    def is_ready(self) -> bool:
        """Whether `make_ready` would return without waiting for the driver."""
        channel = self._burst and self._burst._transport
        return isinstance(channel, Caller) and channel.is_settled

    def make_ready(self, plan: Plan, deadline: int | None) -> hal.Execution:
        execution = plan.execution or self.attach(plan, deadline)
        execution._burst._transport.settle(deadline)
        return execution

    def give_up(self) -> None:
        if burst := self._burst:
            burst._transport.give_up()

    def attach(self, plan: Plan, deadline: int | None) -> hal.Execution:
        self.check_usable()
        if (burst := self._burst) is None:
            self._prepared = prepared = self._link.prepared(deadline)
            self._link.check_state()
            self._burst = burst = prepared.configure_execution_burst(deadline=deadline)
        if capacities := plan.open_capacities(self._needed):
            if not self._has_room("open", size := sum(capacities.values())):
                self._detach()
            plan.place_open(self._pool("open", size), capacities)
        request = plan.request()
        holds = [burst.cache_memory(pool) for pool in request.pools if isinstance(pool, hal.Memory)]
        plan.execution = execution = burst.create_reusable_execution(request)
        del holds  # The execution keeps their tokens from here on.
        return execution

    def check_usable(self) -> None:
        self._link.check_open()
        if self.ended:
            raise GeneralFailureError(self.ended)

    def close(self, reason: str = "the call is closed") -> None:
        self.ended = self.ended or reason
        self._drop_burst()
        self.plans.clear()
        for pool in self._pools.copy().values():
            pool.close()

    def _after_fork(self) -> None:
        self.is_inherited = True
        self.close("the call was bound before fork(), and is the parent's; bind again here")

    def _reconnect(self, deadline: int | None, cause: DeadObjectError) -> None:
        try:
            self._link.prepared(deadline, dead=self._prepared)
        except (DeadObjectError, MissedDeadlineError):
            raise
        except Error as failure:
            self._link.check_open()
            raise _CannotRecoverError(f"{cause}; recovery failed: {failure}") from None

    def _grow(
        self, plan: Plan, error: OutputInsufficientSizeError, deadline: int | None
    ) -> hal.Execution:
        for name, shape in zip(self._signature.outputs, error.output_shapes, strict=True):
            if not shape.is_sufficient:
                self._needed[name] = max(_generous(shape.length), self._needed.get(name, 0))
        plan.execution = None
        try:
            return self.attach(plan, deadline)
        except Error:
            self._needed.clear()  # Or one result too large for /dev/shm would fail all later calls.
            raise

    def _has_room(self, kind: str, size: int) -> bool:
        return kind in self._pools and self._pools[kind].size >= size

    def _pool(self, kind: str, size: int) -> hal.Memory:
        if not self._has_room(kind, size):
            if old := self._pools.pop(kind, None):
                old.close()
            self._pools[kind] = hal.Memory(_generous(size))
        return self._pools[kind]

    def _detach(self) -> None:
        for plan in self.plans.copy().values():
            plan.execution = None

    def _drop_burst(self) -> None:
        burst, self._burst = self._burst, None
        self._detach()
        if burst:
            burst.close()


class _CannotRecoverError(Exception):
    pass


def _generous(size: int) -> int:
    """Up to an eighth more, so that a slowly growing tensor seldom needs a new pool."""
    return round_up(max(1, size), max(_PAGE, 1 << max(0, size.bit_length() - 4)))
