"""IBurst, and its reusable executions."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import NoReturn

from nnburst_shared.channel.caller import Caller
from nnburst_shared.channel.mailbox import COLLECT, HAND_OFF, RUN, RUN_ALONE
from nnburst_shared.contract.errors import (
    BusyError,
    ClosedError,
    DeadObjectError,
    GeneralFailureError,
    InvalidArgumentError,
)
from nnburst_shared.contract.types import ExecutionResult, Interface
from nnburst_shared.proto import hal_pb2 as pb
from nnburst_shared.system import forking
from nnburst_shared.system.closing import Closing

from ._memory import Hold, Memory, MemoryCache
from ._request import Request, SharedRequest, execution_config
from ._session import ClientSession
from ._transports import EndedTransport, Transport


class Burst(Closing):
    """Runs one prepared model repeatedly, one execution at a time. It dies with its worker."""

    def __init__(
        self,
        session: ClientSession,
        interface: Interface,
        feature_level: int,
        open_transport: Callable[[pb.ObjectRef], Transport],
    ) -> None:
        self.feature_level = feature_level
        self._interface = interface
        self._session = session
        self._idle = True
        self._scratch: dict[str, Memory] = {}
        with session.creating("burst") as self._remote:
            self._transport = open_transport(reference := self._remote.reference)
        self._channel = self._transport if isinstance(self._transport, Caller) else None
        self.has_channel = bool(self._channel)
        """Whether its executions can `start` and `poll`. A burst over gRPC has no channel."""
        self.can_reshape = bool(self._channel and self._channel.version == HAND_OFF)
        """Whether its executions can `compute_reshaped`."""
        self._started: SharedRequest | None = None
        notify = session.lifeline.notify
        self._cache = MemoryCache(partial(notify, pb.Notice.RELEASE_MEMORY, reference.id))
        forking.watch(self)

    def cache_memory(self, memory: Memory) -> Hold:
        """Gives a pool a token, so that the driver keeps it mapped while the hold lives."""
        if not isinstance(memory, Memory):
            raise InvalidArgumentError(f"expected a hal.Memory, got {type(memory).__name__}")
        return self._cache.cache(memory)

    def execute(
        self,
        request: Request,
        measure: bool = False,
        deadline: int | None = None,
        loop_timeout: int | None = None,
        hints: Iterable[tuple[int, bytes]] = (),
        extension_name_to_prefix: Iterable[tuple[str, int]] = (),
    ) -> ExecutionResult:
        """Runs once, and returns the output shapes and the timing."""
        config = execution_config(
            self.feature_level, measure, loop_timeout, hints, extension_name_to_prefix
        )
        shared = SharedRequest(request, self._interface, config, self._scratch_pool, self._cache)
        return Execution(self, shared).compute(deadline)

    def create_reusable_execution(
        self,
        request: Request,
        measure: bool = False,
        loop_timeout: int | None = None,
        hints: Iterable[tuple[int, bytes]] = (),
        extension_name_to_prefix: Iterable[tuple[str, int]] = (),
    ) -> "Execution":
        """Fixes a request, with the tokens that its pools have now."""
        config = execution_config(
            self.feature_level, measure, loop_timeout, hints, extension_name_to_prefix
        )
        shared = SharedRequest(request, self._interface, config, self._new_pool, self._cache)
        return Execution(self, shared)

    def reset(self, *, deadline: int | None = None) -> None:
        """Returns a stateful model to the first state."""
        try:
            self._session.reset("IBurst", self._remote.reference, deadline)
        except DeadObjectError as error:
            self._die(str(error))
            raise

    def cancel(self) -> None:
        """Cancels the execution that is running or started. Any thread may call this.

        An execution that returns its results all the same has kept its change to the `state`.
        """
        self._transport.cancel()
        self._end_started()

    def undo(self) -> None:
        """With `state`: goes back to the state before the latest execution, which has succeeded."""
        self._transport.undo()

    @property
    def model_version(self) -> int:
        """For a FollowedName, the version that gave the latest answer. Otherwise 0."""
        return self._transport.model_version

    @property
    def is_released(self) -> bool:
        """Whether the worker has let go of the last execution's memory. It never waits.

        Over gRPC it stays false after a missed deadline, until `wait_until_released` returns.
        """
        return self._transport.is_released

    def wait_until_released(self, deadline: int | None = None) -> None:
        """Call this after a missed deadline or a cancellation, before reusing the memory."""
        self._transport.wait_until_released(deadline)

    def fileno(self) -> int:
        """A descriptor that becomes readable when a started execution should be polled."""
        return self._get_channel().fileno()

    def close(self) -> None:
        """Cancels a running execution."""
        transport = self._transport
        self._transport = EndedTransport(ClosedError, "the burst is closed")
        if not self._started:  # Otherwise an event loop may still be watching its descriptor.
            self._channel = None
        self._remote.release()
        transport.close()
        self._scratch.clear()

    def _die(self, reason: str) -> None:
        """Later executions raise DeadObjectError, even if the worker could still answer them."""
        if not isinstance(transport := self._transport, EndedTransport):
            self.has_channel = False
            self._transport = EndedTransport(DeadObjectError, reason, transport.model_version)
            transport.close()

    def _after_fork(self) -> None:
        self._transport = EndedTransport(DeadObjectError, "the burst was inherited through fork()")
        self._idle = True

    def _get_channel(self) -> Caller:
        if isinstance(self._transport, EndedTransport):
            self._transport.raise_error()
        if not self._channel:
            raise GeneralFailureError("a burst over gRPC cannot start and poll; use compute")
        return self._channel

    def _end_started(self) -> None:
        if self._started:
            self._started, self._idle = None, True

    def _new_pool(self, role: str, size: int) -> Memory:
        pool = Memory(size)
        pool.keep(self.cache_memory(pool))
        return pool

    def _scratch_pool(self, role: str, size: int) -> Memory:
        pool = self._scratch.get(role)
        if pool is None or pool.size < size:
            pool = self._scratch[role] = self._new_pool(role, size)
        return pool


class Execution:
    """A request that can run again and again. It keeps its burst, its pools and their tokens."""

    __slots__ = ("_burst", "_mode", "_request")

    def __init__(self, burst: Burst, request: SharedRequest, mode: int = RUN) -> None:
        self._burst = burst
        self._request = request
        self._mode = mode

    def compute(self, deadline: int | None = None) -> ExecutionResult:
        """Runs once, and returns the output shapes and the timing."""
        burst, request = self._burst, self._request
        try:
            # An atomic test-and-clear. Ctrl-C can strike between a Lock's acquire() and `try`.
            del burst._idle
        except AttributeError:
            raise _busy() from None
        try:
            if not request.relocates:
                return burst._transport.execute(request.encoded, deadline, self._mode)
            burst._transport.wait_until_released(deadline)
            request.copy_in()
            result = burst._transport.execute(request.encoded, deadline, self._mode)
            request.copy_out(result.output_shapes)
            return result
        finally:
            burst._idle = True

    def compute_reshaped(self, shapes: bytes, deadline: int | None = None) -> bytes:
        """Runs a request that has `reshapable_inputs`, with these shapes of its inputs.

        Shapes are int64 words. Each input that has a value takes its rank and its extents. For each
        wanted output, the result has its position, its bytes, its rank and its extents.
        """
        burst, request = self._burst, self._request
        channel = burst._transport
        if type(channel) is not Caller or not burst.can_reshape or not request.is_reshapable:
            burst._get_channel()
            raise InvalidArgumentError(
                "compute_reshaped needs a burst with `can_reshape`, and an execution without "
                "`measure`, whose request has `reshapable_inputs` and lies in cached pools"
            )
        try:
            del burst._idle
        except AttributeError:
            raise _busy() from None
        try:
            return channel.execute_reshaped(request.encoded, shapes, deadline)
        finally:
            burst._idle = True

    def start(self, deadline: int | None = None) -> None:
        """Begins a run and returns. The burst is busy until `poll` ends it, or it is cancelled."""
        burst, request = self._burst, self._request
        channel = burst._get_channel()
        try:
            del burst._idle
        except AttributeError:
            raise _busy() from None
        try:
            burst._started = request
            channel.wait_until_released(deadline)
            request.copy_in()
            channel.post(request.encoded, deadline)
        except BaseException:
            burst._end_started()
            raise

    def poll(self) -> ExecutionResult | None:
        """Returns the started run's result, or None if it has not ended. It never waits.

        After None, call it again when the burst's `fileno` is readable, at the deadline, or after a
        quarter of a second, whichever comes first.
        """
        burst, request = self._burst, self._request
        channel = burst._get_channel()
        if burst._started is not request:
            raise GeneralFailureError("the execution has not been started")
        try:
            result = channel.poll()
        except Exception:
            burst._end_started()
            raise
        if result:
            request.copy_out(result.output_shapes)
            burst._end_started()
        return result

    def compute_fenced(self, *_: object, **__: object) -> NoReturn:
        raise GeneralFailureError("a burst has no fenced executions; the prepared model has")

    def compute_alone(self, deadline: int | None = None) -> ExecutionResult:
        """Runs while the worker runs nothing else, so that a crash is this request's own."""
        return Execution(self._burst, self._request, RUN_ALONE).compute(deadline)

    def collect(self, deadline: int | None = None) -> ExecutionResult:
        """Fetches the results that did not fit the burst's last request. It runs nothing."""
        return Execution(self._burst, self._request, COLLECT).compute(deadline)


def _busy() -> BusyError:
    return BusyError("the burst already has an execution in flight")
