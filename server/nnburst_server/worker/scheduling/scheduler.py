"""The one scheduler of a worker: its executors, and the calls that wait for Python.

An executor spends its time in `Queues.serve`, which answers repeated calls in C. It comes back here
with any other call, which then waits its turn by the rules in rules.py.
"""

import itertools
import os
import socket
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from time import monotonic, monotonic_ns

from nnburst_shared.channel import mailbox
from nnburst_shared.channel.mailbox import HAND_OFF, RUN_ALONE, SOCKET_ONLY
from nnburst_shared.contract.types import ExecutionPreference
from nnburst_shared.system import memfd

from ... import native
from ...control.running_calls import CallTable
from ..channel.burst import Burst
from ..channel.end import Channel
from ..channel.posted_call import PostedCall
from . import rules
from .dispatch import dispatch, prepare_to_wait
from .doorbells import Doorbells
from .lingering import Lingering
from .queues import ANY_CORE, NO_CHANNEL, RETIRE_SECONDS, RETIRED, NativeQueues, PlainQueues, Queues

_WATCH_SECONDS = 0.003


def _start_thread(execute: Callable[[], None]) -> None:
    threading.Thread(target=execute, name="executor", daemon=True).start()


class Scheduler:
    def __init__(
        self,
        executors: int,
        calls: CallTable,
        start: Callable[[Callable[[], None]], None] = _start_thread,
    ) -> None:
        """`start` gets each new executor's function, and has a thread run it."""
        self._start = start
        self._calls = calls
        self._jobs: deque[Callable[[], None]] = deque()
        self.channels: dict[int, Channel] = {}
        self.monitor_alarm = os.eventfd(0)
        self._doorbells = Doorbells(self._on_ring, self._start_executor)
        self._queues: Queues = (
            NativeQueues(executors, self._doorbells.alarm, self.monitor_alarm)
            if native.path()
            else PlainQueues(executors)
        )
        self._lock = threading.Lock()
        self._arrived: deque[Channel] = deque()
        """Held channels that no executor has looked at yet."""
        self._waiting: list[PostedCall] = []
        self._paused: list[PostedCall] = []
        """They join the waiting calls once all that have come meanwhile are there."""
        self._running: dict[object, rules.Batch] = {}
        """By executor. Calls that a handler will answer later have a key of their own."""
        self._began: dict[object, float] = {}
        self._watched: list[tuple[Channel, float]] = []
        """Answered channels whose next call could not start anyway, so it need wake nobody."""
        self._lingering = Lingering()
        self._is_quiet = False
        self._is_monitor_asleep = False
        self._unstarted: deque[int] = deque()
        """Executors for which no thread could start. They count as busy, so calls go to others."""
        self._start(partial(self._execute, self._queues.reserve_executor(ANY_CORE)))

    def accept(self, peer: socket.socket, version: int, burst: Burst) -> Channel:
        """Opens a channel for a client that knows at most `version`. For one thread only."""
        board = self._queues.board
        is_frugal = burst.settings.preference == ExecutionPreference.LOW_POWER
        version = SOCKET_ONLY if board is None or is_frugal or version != HAND_OFF else version
        number = next(number for number in itertools.count() if number not in self.channels)
        descriptor = memfd.create("nnburst-mailbox")
        try:
            memfd.fix_size(descriptor, mailbox.SIZE)
            record = self._calls.record_of(number)
            channel = Channel(peer, descriptor, version, number, burst, record)
            self.channels[number] = channel
            self._calls.set_place(number, burst.settings.ticket, channel.mailbox_address)
            self._queues.open(channel, partial(self._recall, weakref.ref(channel)))
            self._find_rivals(channel)
            answer, descriptors = bytes((version,)), [descriptor]
            if board is not None and version:
                answer += mailbox.CHANNEL_NUMBER.pack(number)
                descriptors.append(board)
            try:
                socket.send_fds(peer, [answer], descriptors)
            except OSError:
                channel.finish()
        finally:
            os.close(descriptor)
        self._doorbells.add(channel)
        return channel

    def run_between_calls(self, job: Callable[[], None]) -> None:
        self._jobs.append(job)
        self._summon()

    @contextmanager
    def timed_work(self) -> Iterator[None]:
        """Has the hang timeout apply to work that may belong to no call."""
        self._began[key := object()] = monotonic()
        try:
            yield
        finally:
            del self._began[key]

    def recall(self, channel: Channel) -> None:
        """Has an executor look at the channel in Python soon, with or without a call."""
        if self._claim(channel):
            self._bring(channel)

    def runs_began(self) -> list[float]:
        """When each run that is under way began."""
        return [*self._began.copy().values(), *self._queues.runs_began()]

    def sound_alarm_on_call(self) -> None:
        self._is_monitor_asleep = True
        self._queues.sound_alarm_on_call()

    def retire_executors(self) -> None:
        self._queues.retire_executors(monotonic_ns() - int(RETIRE_SECONDS * 1e9))

    def _execute(self, executor: int) -> None:
        serve, answered = self._queues.serve, NO_CHANNEL
        while (number := serve(executor, answered)) != RETIRED:
            answered = self._work(executor, number)

    def _work(self, executor: int, number: int) -> int:
        """Runs calls while any may start. Returns a channel that it still holds, or NO_CHANNEL."""
        if self._is_monitor_asleep:
            self._is_monitor_asleep = False
            os.eventfd_write(self.monitor_alarm, 1)
        if number != NO_CHANNEL:
            self._take(self.channels[number])
        self._run_jobs(executor)
        while batch := self._start_next(executor):
            channel = batch[0].channel
            dispatch(batch, self._began[executor], self._queues.wake_callers)
            late = [call for call in batch if not call.is_answered]
            with self._lock:
                began = self._began.pop(executor)
                del self._running[executor]
                has_more = self._waiting or self._arrived or self._watched or self._is_quiet
                if not (has_more or late) and len(batch) == 1 and not channel.closing:
                    return channel.number
                if late:
                    self._running[key := object()], self._began[key] = list(late), began
                answered = [call for call in batch if call not in late]
                is_batching = channel.burst.handler.batches_at_once
                for_loop = [call for call in answered if is_batching and call.suits_loop]
                until = monotonic() + _WATCH_SECONDS
                self._watched += [(c.channel, until) for c in answered if c not in for_loop]
            self._release([call.channel for call in for_loop])
            for call in late:
                call.on_answer = partial(self._end_late_call, key, call)
                if call.is_answered or call.is_paused:
                    self._end_late_call(key, call)
            model = channel.burst.handler
            if (
                (seconds := model.linger_seconds)
                and not late
                and len(self._waiting) < model.batch_rows
            ):
                callers = [call.channel for call in batch if call.batch_kind]
                self._lingering.wait(callers, seconds, partial(self._gather, executor))
            self._run_jobs(executor)
        return NO_CHANNEL

    def _end_late_call(self, key: object, call: PostedCall) -> None:
        """For a call that is paused, or answered after its handler has returned. Any thread."""
        with self._lock:
            if call not in (batch := self._running.get(key, [])):
                return
            batch.remove(call)
            if not batch:
                del self._running[key], self._began[key]
            has_more = self._waiting or self._watched or self._is_quiet
            call.on_answer, is_paused, call.is_paused = None, call.is_paused, False
            self._paused += [call] * is_paused
        if not is_paused:
            self._release([call.channel])
        if has_more or is_paused:
            self._summon()

    def _run_jobs(self, executor: int) -> None:
        for _ in range(len(self._jobs)):  # A job that adds another must not keep calls out.
            self._began[executor] = monotonic()  # So that the hang timeout applies.
            with suppress(IndexError):
                self._jobs.popleft()()
            del self._began[executor]

    def _start_next(self, executor: int) -> rules.Batch:
        with self._lock:
            if len(waiting := self._waiting) == 1 and self._is_ordinary(waiting[0]):
                self._running[executor], self._began[executor] = waiting, monotonic()
                self._waiting = []
                return waiting
        self._gather(executor)
        with self._lock:
            self._waiting, self._paused = self._waiting + self._paused, []
            running = self._running.values()
            if self._is_quiet != rules.needs_quiet(self._waiting, running):
                self._is_quiet = not self._is_quiet
                self._queues.set_quiet(self._is_quiet)
            is_loop_busy = self._is_quiet and bool(self._queues.runs_began())
            if batch := rules.next_batch(self._waiting, running, is_loop_busy):
                self._running[executor], self._began[executor] = batch, monotonic()
                self._waiting = [call for call in self._waiting if call not in batch]
            needs_help = batch and rules.next_batch(self._waiting, running, is_loop_busy)
            unwatched = self._stop_watching()
        self._release(unwatched)
        if needs_help:
            self._summon()
        return batch

    def _release(self, channels: list[Channel]) -> None:
        for channel in channels:
            if channel.closing or not self._queues.release(channel.number):
                self._bring(channel)

    def _is_ordinary(self, call: PostedCall) -> bool:
        """Whether no rule applies to the only waiting call, and nothing else needs attention."""
        channel = call.channel
        has_rule = (
            call.mode == RUN_ALONE or channel.has_rivals or channel.burst.handler.batches_at_once
        )
        needs_attention = self._is_quiet or self._arrived or self._watched or self._paused
        return not (has_rule or needs_attention) and call.is_admitted

    def _gather(self, executor: int) -> None:
        """Takes all calls that have come, so that the rules can choose among them."""
        with self._lock:
            found = [channel for channel, _ in self._watched if channel.has_call()]
            if found:
                self._watched = [entry for entry in self._watched if entry[0] not in found]
        while True:
            for channel in found:
                self._take(channel)
            if any(call.channel.has_rivals for call in self._waiting):
                self._doorbells.answer_now()
            found = []
            with self._lock:
                while self._arrived:
                    found.append(self._arrived.popleft())
            # Only for Python's own calls, or a busy model's batches would never return to C.
            takes_more = self._paused or not all(call.suits_loop for call in self._waiting)
            while takes_more and (number := self._queues.take_waiting(executor)) != NO_CHANNEL:
                found.append(self.channels[number])
            if not found:
                return

    def _stop_watching(self) -> list[Channel]:
        """Returns the watched channels that no executor is sure to look at in time."""
        now, running, unwatched, watched = monotonic(), self._running.values(), [], []
        for channel, until in self._watched:
            if (
                now < until
                and not channel.closing
                and rules.is_full(channel.burst.handler, running)
            ):
                watched.append((channel, until))
            else:
                unwatched.append(channel)
        self._watched = watched
        return unwatched

    def _take(self, channel: Channel) -> None:
        """Makes a held channel's call wait its turn. If it has none, lets go of the channel."""
        while True:
            is_closing, fields = channel.closing, channel.take()
            call = fields and PostedCall(channel, *fields)
            if call and prepare_to_wait(call):
                with self._lock:
                    return self._waiting.append(call)
            if is_closing:
                return self._close(channel)
            if self._queues.release(channel.number):
                return None

    def _close(self, channel: Channel) -> None:
        channel.burst.add_native_counts(is_closing=True)
        with self._lock:
            self._queues.close(channel.number)
            self._calls.set_place(channel.number)
            del self.channels[channel.number]
        channel.close()

    def _on_ring(self, channel: Channel) -> None:
        if (core := channel.hand_off_core) is not None:
            self._start_executor(core)
        elif self._unstarted:
            self._start_executor()
        # Letting go of a channel that has a call puts it in the C loop's queue.
        needs_python = channel.closing or channel.version == SOCKET_ONLY
        if self._claim(channel) and (needs_python or not self._queues.release(channel.number)):
            self._bring(channel)

    def _recall(self, reference: weakref.ref[Channel]) -> None:
        if channel := reference():
            self.recall(channel)

    def _claim(self, channel: Channel) -> bool:
        with self._lock:  # Its number may be another channel's by now.
            is_open = self.channels.get(channel.number) is channel
            return is_open and self._queues.claim(channel.number)

    def _bring(self, channel: Channel) -> None:
        self._arrived.append(channel)
        self._summon()

    def _summon(self) -> None:
        if not self._queues.summon():
            self._start_executor()

    def _start_executor(self, core: int = ANY_CORE) -> None:
        try:
            executor = self._unstarted.popleft()
        except IndexError:
            if (executor := self._queues.reserve_executor(core)) < 0:
                return
        try:
            self._start(partial(self._execute, executor))
        except RuntimeError:
            self._unstarted.append(executor)

    def _find_rivals(self, channel: Channel) -> None:
        settings = channel.burst.settings
        for other in self.channels.copy().values():
            theirs = other.burst.settings
            if theirs.client == settings.client and theirs.priority != settings.priority:
                lower = channel if settings.priority < theirs.priority else other
                lower.has_rivals = True
                lower.burst.leave_to_python()
