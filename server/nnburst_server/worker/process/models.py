"""A worker's models, and each client's state."""

import gc
import math
import mmap
import weakref
from collections import Counter
from collections.abc import Callable, Collection
from contextlib import nullcontext, suppress
from time import monotonic
from typing import Any

from nnburst_shared.contract.errors import DeadObjectError

from ... import control
from ...statistics.counters import Counters
from ...system.processes import resident_bytes
from ..channel.end import Channel
from ..handling.handler import ClientState, Handler
from ..scheduling.load_monitor import LoadMonitor
from ..scheduling.scheduler import Scheduler
from . import heap
from .update_loader import UpdateLoader

_LEAST_WORTH_RELEASING_BYTES = 32 << 20


class WorkerModels:
    def __init__(
        self, scheduler: Scheduler, monitor: LoadMonitor, release_caches: Callable[[], None]
    ) -> None:
        self._scheduler = scheduler
        self._monitor = monitor
        self._release_caches = release_caches
        self.loaded: dict[int, Handler[Any]] = {}
        self._dismissed: weakref.WeakSet[Handler[Any]] = weakref.WeakSet()
        self._clients: dict[int, ClientState] = {}
        """By prepared model."""
        self.updates = UpdateLoader()
        self._resident_bytes_at_rest = 0
        monitor.on_idle = self._release_memory

    def add(self, handler: Handler[Any], threads: int, is_automatic: bool) -> None:
        self._monitor.follow(handler, threads, is_automatic)
        self.loaded[handler.number] = handler
        if len(self.loaded) == 1:
            self._resident_bytes_at_rest = resident_bytes()

    def unload(self, number: int) -> Counters | None:
        with nullcontext() if self.updates.is_active else heap.returning_freed_memory():
            return self._unload(number)

    def _unload(self, number: int) -> Counters | None:
        if not (handler := self.loaded.get(number)):
            return None
        self._dismissed.add(handler)
        self.finish_calls(number)
        self._monitor.forget(number)
        self.loaded.pop(number, None)
        for owner in list(self._clients_of(handler)):
            self.forget_state(owner)
        handler.update_counters()
        counters, engine = handler.counters, weakref.ref(handler.engine)
        del handler
        # After an update, a collection would stall the callers, and find nothing.
        if engine() or not (self.updates.is_active and self.loaded):
            gc.collect()
            self._release_caches()
        return counters

    def get(self, number: int) -> Handler[Any]:
        if not (handler := self.loaded.get(number)) or handler in self._dismissed:
            raise DeadObjectError("the model has been unloaded")
        return handler

    def client(self, number: int, owner: int) -> ClientState:
        """This prepared model's state, which moves to the model `number` if it was another's."""
        handler, client = self.get(number), self._clients.get(owner)
        if not client or client.handler is not handler:
            client = self._clients[owner] = handler.open(client)
        return client

    def transfer(self, owners: Collection[int], number: int, version: int) -> None:
        for owner in self._clients.copy().keys() & owners:
            self.client(number, owner)
        for channel in self.channels_of(owners):
            channel.transfer(self.client(number, channel.burst.settings.owner), version)
            self._scheduler.recall(channel)

    def dismiss_if_idle(self, number: int, since: float) -> bool:
        handler, posted = self.get(number), dict[Channel, int]()

        def may_go() -> bool:
            posted.update({c: c.posted for c in self._channels if c.burst.handler is handler})
            is_idle = (
                self._monitor.has_seen_all_calls(posted) and handler.counters.called_at <= since
            )
            # A call that is on its way could make state.
            may_be_busy = since == math.inf and not handler.interface.is_stateful
            return (is_idle or may_be_busy) and not self._is_irreplaceable(handler)

        if not handler.leave_if(may_go, may_wait=since == math.inf):
            return False
        self._dismissed.add(handler)
        for channel, sequence in posted.items():
            channel.dismiss(sequence)
        self.finish_calls(number)
        return True

    def channels_of(self, owners: Collection[int]) -> list[Channel]:
        return [channel for channel in self._channels if channel.burst.settings.owner in owners]

    def is_reading(self, owner: int) -> bool:
        return bool((client := self._clients.get(owner)) and client.is_reading)

    def reset_state(self, owner: int) -> None:
        if client := self._clients.get(owner):
            client.reset()

    def forget_state(self, owner: int) -> None:
        if client := self._clients.pop(owner, None):
            client.close()

    def release_buffer(self, token: int) -> None:
        for channel in self._channels:
            channel.burst.release_buffer(token)

    def finish_calls(self, number: int | None = None) -> None:
        """Closes one model's channels, or all, once their posted calls are answered."""
        channels = [c for c in self._channels if number in (None, c.burst.handler.number)]
        for channel in channels:
            channel.finish()
        for channel in channels:
            channel.closed.wait()

    def report(self) -> control.Report:
        bursts = [channel.burst for channel in self._channels]
        for burst in bursts:
            burst.add_native_counts(with_latencies=True)
        for model in self.loaded.copy().values():
            model.update_counters()
        began = self._scheduler.runs_began()
        shared_bytes: Counter[int] = Counter()
        mapped = {(b.handler.number, s.inode, s.size) for b in bursts for s in b.tokens.segments()}
        for number, _, size in mapped:
            shared_bytes[number] += size
        return control.Report(
            {number: model.counters for number, model in self.loaded.copy().items()},
            Counter(burst.handler.number for burst in bursts),
            shared_bytes,
            monotonic() - min(began) if began else 0.0,
            frozenset(
                n for n, model in self.loaded.copy().items() if self._is_irreplaceable(model)
            ),
        )

    def _release_memory(self) -> None:
        """Gives back what the largest call has needed. A call may come at any moment."""
        self._release_caches()
        if resident_bytes() - self._resident_bytes_at_rest < _LEAST_WORTH_RELEASING_BYTES:
            return  # It would only make the next call slower.
        for channel in self._channels:
            if channel.burst.handler.has_heavy_requests:
                channel.burst.unbind_all()
            for segment in channel.burst.tokens.segments():
                with suppress(OSError):  # Pages that are pinned for a GPU stay.
                    segment.mapping.madvise(mmap.MADV_DONTNEED)  # The client's data stays too.
        for client in self._clients.copy().values():
            client.release_memory()
        for handler in self.loaded.copy().values():
            handler.release_memory()
        gc.collect()
        heap.trim()

    def _is_irreplaceable(self, handler: Handler[Any]) -> bool:
        clients = self._clients_of(handler).values()
        return handler.is_irreplaceable or any(client.is_irreplaceable for client in clients)

    def _clients_of(self, handler: Handler[Any]) -> dict[int, ClientState]:
        return {owner: c for owner, c in self._clients.copy().items() if c.handler is handler}

    @property
    def _channels(self) -> list[Channel]:
        return list(self._scheduler.channels.values())
