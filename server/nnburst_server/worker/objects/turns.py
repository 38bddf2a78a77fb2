"""Who may have the object now. A call has a turn until it returns, and a stream until it ends.

While callers wait, the streams are read ahead, so that they end as soon as they can.
"""

from collections.abc import Callable
from time import monotonic
from typing import NamedTuple

from nnburst_shared.objects.messages import NOTHING, RESUME, Reader, is_same_reader
from nnburst_shared.objects.occupancy import ALIVE, RUNNING, STREAMING, Occupancy
from nnburst_shared.objects.operations import STALL_SECONDS
from nnburst_shared.system import forking

from ...control.running_calls import STREAM_ITEM, pack_method
from .lanes import Flow, Lanes, drive
from .presence import Presence
from .streams import Stream

_TICK_SECONDS = 0.05


class Pause(NamedTuple):
    """Work for which nobody may have the object. No call starts while it waits."""

    work: Callable[[], None]
    is_wanted: Callable[[], bool] = lambda: True
    """If not, its work is called at once, and must leave the object alone."""


class Turns:
    def __init__(self, most: int, lanes: Lanes, status_page: str, has_replicas: bool) -> None:
        self.calls = 0
        self.bulk_calls = 0
        """Those that have begun to run in pieces. They have a turn only during a piece."""
        self.streams: dict[Stream, int] = {}
        """Each with its number in the call table."""
        self.waiting: set[object] = set()
        self.presence = Presence()
        self._pauses: list[Pause] = []
        self._most = most
        self._lanes = lanes
        self._is_reading_ahead = self._is_ticking = False
        self._locks = Occupancy(status_page)
        self._locks.take(ALIVE)
        forking.watch(self._locks)
        self._is_watched = has_replicas

    def is_free_for(self, kind: int, reader: Reader, has_begun: bool = False) -> bool:
        return (
            kind in (RESUME, NOTHING)
            or (
                self.calls + len(self.streams) < self._most
                and (has_begun or not (self._pauses or self.presence.is_ending))
            )
            or any(is_same_reader(stream.reader, reader) for stream in self.streams)
        )

    def note_waiting(self, call: object) -> None:
        """The scheduler asks about the call again after every job, so each job is one step."""
        self.waiting.add(call)
        if not self._is_reading_ahead and any(stream.can_read_ahead for stream in self.streams):
            self._is_reading_ahead = True
            self._lanes.run_between_calls(self._read_ahead)
        if not self._is_ticking:
            self._is_ticking = True
            self._lanes.loop.call_later(_TICK_SECONDS, self._lanes.run_between_calls, self._tick)

    def pause(self, pause: Pause) -> None:
        self._pauses.append(pause)
        self.waiting.add(pause)
        self._do_pauses()

    def count_bulk_call(self, change: int) -> None:
        self.bulk_calls += change
        self.count_call(0)

    def count_call(self, change: int) -> None:
        self.calls += change
        if self._pauses and not self.calls:
            self._lanes.run_between_calls(self._do_pauses)
        if self._is_watched:
            self._show()

    def add_stream(self, stream: Stream, method: bytes) -> None:
        method = pack_method("__next__") if method == STREAM_ITEM else method
        self.streams[stream] = self._lanes.table.begin_turn(monotonic(), method)
        self.presence.hold()
        self.count_call(0)

    def end_stream(self, stream: Stream) -> None:
        self._lanes.table.end_turn(self.streams.pop(stream))
        self.presence.release()
        self.count_call(0)

    def _do_pauses(self) -> None:
        is_free = not (self.calls or self.streams or self.bulk_calls)
        for pause in [pause for pause in self._pauses if is_free or not pause.is_wanted()]:
            self._pauses.remove(pause)
            self.waiting.discard(pause)
            pause.work()
        if self._pauses:
            self.note_waiting(self._pauses[0])

    def _show(self) -> None:
        """For the callers that choose among replicas."""
        is_full = self.calls + len(self.streams) >= self._most
        for byte, is_taken in (RUNNING, is_full), (STREAMING, len(self.streams) >= self._most):
            self._locks.take(byte) if is_taken else self._locks.drop(byte)

    def _read_ahead(self) -> None:
        self._is_reading_ahead = False
        for stream in list(self.streams):
            if self.waiting and stream.can_read_ahead:
                drive(self._read_one(stream))

    def _read_one(self, stream: Stream) -> Flow[None]:
        yield from stream.read_ahead()
        self._do_pauses()

    def _tick(self) -> None:
        """It counts ticks and not the clock, since a long call keeps a reader from reading."""
        self._is_ticking = False
        for stream in list(self.streams) if self.waiting else ():
            if not (stream.can_read_ahead or stream.is_running):
                stream.stalled_seconds += _TICK_SECONDS
            if stream.stalled_seconds > STALL_SECONDS:
                stream.stalled_seconds = 0.0
                reason = (
                    f"the stream was closed, since it was not read for {STALL_SECONDS:g} s while "
                    "other callers waited; read it sooner, or share the object with `concurrency`"
                )
                drive(stream.close(reason))
        self._do_pauses()
