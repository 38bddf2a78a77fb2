"""The threads that serve a model that batches."""

import threading
import weakref
from collections import deque
from contextlib import suppress
from time import monotonic
from typing import NamedTuple

from nnburst_shared.channel.mailbox import RUN

from ..channel import Channel
from ..model import WorkerModel
from ..request import BoundRequest
from .batching import BatchKey, BatchRunner, batch_key
from .exclusive_run_gate import ExclusiveRunGate, GateHandle
from .idle_channels import IdleChannels

_MOST_EVENTS = 256
_WATCH_SECONDS = 0.003


class _WaitingCall(NamedTuple):
    channel: Channel
    slot: int
    request: BoundRequest
    deadline: int
    mode: int
    key: BatchKey | None


class Batcher:
    """A free thread runs the oldest call with those that fit it, and never waits for more."""

    def __init__(
        self, model: WorkerModel, max_rows: int, threads: int, gate: ExclusiveRunGate
    ) -> None:
        self.idle_channels = IdleChannels()
        self._model = model
        self._max_rows = max_rows
        self._gathering = threading.Lock()
        self._waiting: list[_WaitingCall] = []
        self._keys: weakref.WeakKeyDictionary[BoundRequest, BatchKey | None] = (
            weakref.WeakKeyDictionary()
        )
        # Channels that were just answered. While no thread sleeps, their calls need no doorbell.
        self._watched: deque[tuple[Channel, float]] = deque()
        self._is_asleep = False
        self._stopped = False
        self._threads = [
            threading.Thread(target=self._run, args=[GateHandle(gate)], daemon=True)
            for _ in range(threads)
        ]
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        """Call this after the model's channels have closed."""
        self._stopped = True
        self.idle_channels.end_waits()
        for thread in self._threads:
            thread.join()
        self.idle_channels.close()

    def _run(self, handle: GateHandle) -> None:
        runner = BatchRunner(self._model)
        while not self._stopped:
            self._serve(self._gather(), runner, handle)

    def _gather(self) -> list[_WaitingCall]:
        with self._gathering:
            self._take_posted()
            if not self._waiting:
                self._sleep()
                return []
            _promote(self._waiting)
            oldest, *others = self._waiting
            batch, self._waiting = [oldest], []
            room = self._max_rows - (oldest.key.rows if oldest.key else 0)
            for call in others:
                key = call.key
                if key and oldest.key and key.kind == oldest.key.kind and key.rows <= room:
                    batch.append(call)
                    room -= key.rows
                else:
                    self._waiting.append(call)
            return batch

    def _take_posted(self) -> None:
        with suppress(IndexError):
            for _ in range(len(self._watched)):
                channel, until = self._watched.popleft()
                if channel.has_call() and not channel.closing:
                    self._take(channel)
                elif channel.closing or monotonic() > until:
                    self.idle_channels.hand_back(channel)
                else:
                    self._watched.append((channel, until))
        for channel in self.idle_channels.wait_for_calls(0, _MOST_EVENTS):
            self._take(channel)

    def _sleep(self) -> None:
        self._is_asleep = True
        self._hand_back_watched()
        found = self.idle_channels.wait_for_calls(-1, _MOST_EVENTS)
        self._is_asleep = False
        for channel in found:
            self._take(channel)

    def _hand_back_watched(self) -> None:
        with suppress(IndexError):
            while True:
                self.idle_channels.hand_back(self._watched.popleft()[0])

    def _take(self, channel: Channel) -> None:
        if not (taken := channel.take(None)):
            self.idle_channels.hand_back(channel)
            return
        channel.mark_started(False)
        _, request, _, mode = taken
        if request not in self._keys:
            self._keys[request] = batch_key(request, self._model.program.interface)
        self._waiting.append(
            _WaitingCall(channel, *taken, self._keys[request] if mode == RUN else None)
        )

    def _serve(self, batch: list[_WaitingCall], runner: BatchRunner, handle: GateHandle) -> None:
        if not batch:
            return
        handle.begin(batch[0].mode)
        for call in batch:
            call.channel.mark_started(True)
        # If the batch fails, each call runs by itself, so that only a bad one gets an error.
        together = [c for c in batch if c.channel.burst.is_ready(c.request, c.deadline)]
        results = {}
        if len(together) > 1:
            with suppress(Exception):
                outputs = runner.run(
                    [c.request for c in together], [c.key for c in together if c.key]
                )
                results = dict(zip((call.channel for call in together), outputs, strict=True))
        sizes = self._model.counters.batch_sizes
        for size in [len(results)] if results else [1] * len(batch):
            sizes[size] = sizes.get(size, 0) + 1
        until = monotonic() + _WATCH_SECONDS
        for channel, slot, request, deadline, mode, _ in batch:
            channel.answer(
                slot, request, deadline, mode, handle.running_since, results.get(channel)
            )
            self._watched.append((channel, until))
        handle.end()
        if self._is_asleep:
            self._hand_back_watched()


def _promote(waiting: list[_WaitingCall]) -> None:
    """Gives the oldest call's place to its client's call of the highest priority."""
    if waiting[0].channel.higher_priority:
        settings = [call.channel.burst.settings for call in waiting]
        own = (at for at, other in enumerate(settings) if other.client == settings[0].client)
        best = max(own, key=lambda at: settings[at].priority)
        waiting[0], waiting[best] = waiting[best], waiting[0]
