"""The one interface between the scheduler and a loaded model, of tensors or a Python object."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, Protocol, TypeVar

from nnburst_shared.contract.errors import InvalidArgumentError
from nnburst_shared.contract.types import Array, ExecutionResult, Interface
from nnburst_shared.system.gpu_sharing import GpuPlace

from ... import control
from ...backends import Load
from ...statistics.counters import Counters
from ...tensors import TensorHandle, TensorInfo
from ..loop.batcher import NativeBatcher
from ..loop.request import NativeRun
from .request import Request, RequestSource

R = TypeVar("R", bound=Request)
R_co = TypeVar("R_co", bound=Request, covariant=True)


class BurstProgress(Protocol):
    """Where one of a client's bursts stands."""

    sequence: int
    """The number of the call that is being served."""
    shown_method: memoryview
    """Where an object names that call's method for `status`. A reply clears it."""

    @property
    def given_up(self) -> memoryview:
        """The words of the mailbox in which the client marks the calls that it has given up."""

    @property
    def has_uncollected_results(self) -> bool: ...

    @property
    def is_wanted(self) -> bool:
        """Whether its client still waits for the call that it has posted. For any thread."""


class Call(Protocol[R_co]):
    """A call whose turn has come. Its handler ends it with `reply` or `fail`."""

    @property
    def request(self) -> R_co:
        """From the `bind` of its client's state."""

    @property
    def burst(self) -> BurstProgress: ...

    @property
    def batch_kind(self) -> Hashable:
        """From `batch_key`. None if it is to run by itself."""

    def check_wanted(self) -> None:
        """Raises if the call has passed its deadline, or its caller has given it up."""

    def note_version(self, version: int) -> None:
        """For a model whose weights are replaced in place: the version that answers it."""

    def start(self) -> None:
        """`check_wanted`. Until `store` or `fail`, a cancellation calls its request's `cancel`."""

    def store(self, outputs: Sequence[Array] | None) -> ExecutionResult:
        """Copies results to the client's pools. None says that they were written in place.

        If they do not fit, the burst may keep them for the client to collect.
        """

    def reply(self, result: ExecutionResult, wakes_with_batch: bool = False) -> None:
        """From any thread. `wakes_with_batch` leaves the caller asleep until `execute` returns."""

    def fail(self, error: Exception) -> None:
        """From any thread."""

    def run_apart(self) -> None:
        """During a batch's `execute`: has the call executed again afterwards, by itself."""

    def turn_away(self) -> None:
        """Closes its burst without running it, so that its client makes it again elsewhere."""

    def run_later(self) -> None:
        """Has the call executed again, behind those that wait now."""


class ClientState(ABC):
    """What a handler keeps for one prepared model, whose bursts share it."""

    handler: "Handler[Any]"

    @property
    def is_irreplaceable(self) -> bool:
        """Whether the client would notice if the model were loaded anew."""
        return False

    @property
    def is_reading(self) -> bool:
        """Whether it has an open stream."""
        return False

    @abstractmethod
    def bind(self, source: RequestSource) -> Request:
        """Called once for each distinct request."""

    def note_call(self, burst: BurstProgress, mode: int) -> None:  # noqa: B027 (optional)
        """Called as a call comes to Python, before it is bound."""

    def add_burst(self) -> None: ...  # noqa: B027 (optional)

    def remove_burst(self) -> None: ...  # noqa: B027 (optional)

    def release_memory(self) -> None:  # noqa: B027 (optional)
        """Called when the worker has been idle for a while. A call may start at any moment."""

    def reset(self) -> None: ...  # noqa: B027 (optional)

    def close(self) -> None:  # noqa: B027 (optional)
        """Its client has gone. A call may still be running."""


class Handler(ABC, Generic[R]):
    """One loaded model, as the scheduler sees it."""

    engine: object
    """What holds the model's memory."""
    batch_rows = 1
    batches_at_once = 0
    """0 for a model that does not batch."""
    shares_device = False
    """Whether its batches overlap on one device, and do not have cores of their own."""
    linger_seconds = 0.0
    """How long the callers of a batch are waited for, so that they can join the next one."""
    takes_turns = False
    """Whether the scheduler must ask `admits` before it starts a call."""
    native_batcher: NativeBatcher | None = None
    """For a model whose batches the C loop may run."""
    is_irreplaceable = False
    """Whether every client would notice if it were loaded anew."""
    has_heavy_requests = False
    """Whether an idle worker should unbind its requests, to free what they keep."""

    def __init__(self, number: int, interface: Interface, counters: Counters) -> None:
        self.number = number
        self.interface = interface
        self.counters = counters

    @abstractmethod
    def open(self, earlier: ClientState | None) -> ClientState:
        """For a new client, or for one that comes from the version that this one has updated."""

    def admits(self, call: Call[R]) -> bool:
        """Whether the call may start. It is asked again after each call and job, under a lock."""
        return True

    @abstractmethod
    def batch_key(self, call: Call[R]) -> tuple[Hashable, int] | None:
        """With `batches_at_once`: the kind of batch that the call may join, and its rows."""

    @abstractmethod
    def execute(self, calls: Sequence[Call[R]]) -> None:
        """Takes one call, or several of one kind. It may answer them after it has returned.

        If it raises, it must keep none of them. A lone call then fails, and others run apart.
        """

    @abstractmethod
    def native(self, call: Call[R]) -> NativeRun | None:
        """After a call has succeeded: how the C loop could answer the same request."""

    def leave_if(self, may_go: Callable[[], bool], may_wait: bool) -> bool:
        """Before it is unloaded. If it returns True, no call may give it something to lose."""
        return may_go()

    def update_counters(self) -> None:
        """Before they are read."""
        if self.native_batcher:
            self.native_batcher.add_sizes(self.counters)

    def follow_load(self, load: Load) -> None:
        """Called a few times a second while the model is in use."""

    def release_memory(self) -> None:
        """Called when the worker has been idle for a while. A call may start at any moment."""

    def create_buffer(self, info: TensorInfo, place: GpuPlace | None) -> TensorHandle | None:
        """A driver buffer in the memory of the model's device: new, or a client's."""
        return None

    def obey(self, command: control.ModelCommand) -> object:
        raise InvalidArgumentError("only a model of tensors can do this, and not a shared object")


Notify = Callable[[control.Event], None]
"""Tells the daemon."""
