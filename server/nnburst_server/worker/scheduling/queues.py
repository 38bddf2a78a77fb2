"""Where executors wait for channels: in the C loop, or in Python if that was not built.

One thread at a time holds a channel. Channels and executors are known by their numbers.
"""

import ctypes
import mmap
import threading
from array import array
from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

from nnburst_shared.contract.types import ExecutionPreference
from nnburst_shared.system import memfd

from ... import native
from ..channel.end import Channel
from ..loop.channel import NativeChannel

NO_CHANNEL, RETIRED = -1, -2
ANY_CORE = -1
RETIRE_SECONDS = 30.0
"""An executor that has had no call for this long ends, unless it is the last."""
_POLL_NS = {
    ExecutionPreference.LOW_POWER: 0,
    # Long enough for a client that was asleep to wake and call again.
    ExecutionPreference.FAST_SINGLE_ANSWER: 100_000,
    ExecutionPreference.SUSTAINED_SPEED: 5_000_000,
}


class Queues(Protocol):
    board: int | None
    """The descriptor for clients that hand off."""

    def open(self, channel: Channel, recall: Callable[[], None]) -> None: ...

    def close(self, number: int, /) -> None: ...

    def serve(self, executor: int, answered: int, /) -> int:
        """Lets go of the channel `answered`, and waits until there is work for Python.

        Returns a channel that the executor now holds, NO_CHANNEL after `summon`, or RETIRED.
        """

    def take_waiting(self, executor: int, /) -> int:
        """Returns a channel whose call has come, or NO_CHANNEL. It never waits."""

    def claim(self, number: int, /) -> bool:
        """Returns whether the caller holds the channel now. If not, its next `release` fails."""

    def release(self, number: int, /) -> bool:
        """Returns False, and keeps the channel held, if it has been claimed meanwhile."""

    def wake_callers(self, channels: Sequence[Channel]) -> None:
        """For held channels that have replied quietly."""

    def summon(self) -> bool:
        """Has the next free executor return from `serve`. Returns False if none was asleep."""

    def reserve_executor(self, core: int, /) -> int:
        """Returns the number for a new executor, or -1 if there is no need or no room."""

    def retire_executors(self, idle_since_ns: int, /) -> None: ...

    def set_quiet(self, is_quiet: bool, /) -> None:
        """While it is set, no run starts in C."""

    def runs_began(self) -> list[float]:
        """When each run that is under way in C began."""

    def sound_alarm_on_call(self) -> None:
        """Has the next call that is seen in C write to the monitor's alarm."""


class NativeQueues:
    def __init__(self, executors: int, executor_alarm: int, monitor_alarm: int) -> None:
        self._library = library = native.library()
        self.board: int | None = (board := memfd.create("nnburst-board"))
        memfd.fix_size(board, size := library.board_bytes(executors))
        self._board = ctypes.c_char.from_buffer(mmap.mmap(board, size))
        address = ctypes.addressof(self._board)
        self._loop = loop = library.create_loop(address, executors, executor_alarm, monitor_alarm)
        if not loop:
            raise MemoryError
        self._times = ctypes.c_int64 * executors
        self.serve = partial(native.blocking_serve(), loop)
        self._wake = native.blocking_wake()
        self.close = partial(library.close_channel, loop)
        self.take_waiting = partial(library.take_waiting_channel, loop)
        self.claim = partial(library.claim_channel, loop)
        self.release = partial(library.release_from_python, loop)
        self.summon = partial(library.summon_executor, loop)
        self.reserve_executor = partial(library.reserve_executor, loop)
        self.retire_executors = partial(library.retire_executors, loop)
        self.set_quiet = partial(library.set_exclusive, loop)
        self.sound_alarm_on_call = partial(library.set_monitor_asleep, loop)

    def open(self, channel: Channel, recall: Callable[[], None]) -> None:
        number, version, burst = channel.number, channel.version, channel.burst
        poll_ns = _POLL_NS[burst.settings.preference]
        model, mailbox = burst.handler, channel.mailbox_address
        batcher = model.native_batcher.address if version and model.native_batcher else None
        ends = mailbox, channel.descriptor, version
        self._library.open_channel(
            self._loop, number, *ends, poll_ns, batcher, channel.record_address
        )
        if version and (batcher or not model.batches_at_once):
            facts = model.interface, model.native_batcher
            burst.slots.native = NativeChannel(self._loop, number, *facts, recall)

    def wake_callers(self, channels: Sequence[Channel]) -> None:
        numbers = array("i", [channel.number for channel in channels])
        self._wake(self._loop, numbers.tobytes(), len(numbers))

    def runs_began(self) -> list[float]:
        self._library.read_running_since(self._loop, times := self._times())
        return [time * 1e-9 for time in times if time]


class PlainQueues:
    """All clients ring their sockets, so calls arrive only through `claim` and `summon`."""

    board: int | None = None

    def __init__(self, executors: int) -> None:
        self._changed = threading.Condition()
        self._absent = list(range(executors))
        self._present = self._asleep = 0
        self._is_summoned = False
        self._held: dict[int, bool] = {}
        """For each channel that is held, whether it has been claimed again."""

    def open(self, channel: Channel, recall: Callable[[], None]) -> None:
        self._held.pop(channel.number, None)

    def close(self, number: int, /) -> None:
        pass  # It stays held, so that nobody can claim it.

    def serve(self, executor: int, answered: int, /) -> int:
        with self._changed:
            if answered != NO_CHANNEL and not self.release(answered):
                return answered
            self._asleep += 1
            patience = RETIRE_SECONDS if self._present > 1 else None
            self._changed.wait_for(lambda: self._is_summoned, patience)
            self._asleep -= 1
            if self._is_summoned or self._present == 1:
                self._is_summoned = False
                return NO_CHANNEL
            self._present -= 1
            self._absent.append(executor)
            return RETIRED

    def take_waiting(self, executor: int, /) -> int:
        return NO_CHANNEL

    def claim(self, number: int, /) -> bool:
        with self._changed:
            self._held[number] = was_held = number in self._held
            return not was_held

    def release(self, number: int, /) -> bool:
        with self._changed:
            if is_claimed := self._held.pop(number):
                self._held[number] = False
            return not is_claimed

    def wake_callers(self, channels: Sequence[Channel]) -> None:
        for channel in channels:
            channel.ring()

    def summon(self) -> bool:
        with self._changed:
            self._is_summoned = True
            self._changed.notify()
            return self._asleep > 0

    def reserve_executor(self, core: int, /) -> int:
        with self._changed:
            self._present += bool(self._absent)
            return self._absent.pop() if self._absent else -1

    def retire_executors(self, idle_since_ns: int, /) -> None:
        pass  # Each ends by its own timeout.

    def set_quiet(self, is_quiet: bool, /) -> None:
        pass

    def runs_began(self) -> list[float]:
        return []

    def sound_alarm_on_call(self) -> None:
        pass
