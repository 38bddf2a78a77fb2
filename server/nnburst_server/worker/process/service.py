"""The worker's main thread: obeys the daemon, and hands new channels to the scheduler."""

import gc
import os
import selectors
import socket
import sys
import threading
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from io import TextIOWrapper
from multiprocessing.connection import Connection
from typing import Any, cast

from nnburst_shared.channel import mailbox, polling
from nnburst_shared.contract import errors, limits
from nnburst_shared.contract.types import Interface
from nnburst_shared.system import capacity, forking, sockets
from nnburst_shared.system.weak_bag import WeakBag

from ... import control
from ...backends import DeviceInfo, gpu_memory
from ...contexts.cpu import CpuContext
from ..channel.buffers import Buffers
from ..channel.burst import Burst
from ..channel.end import Channel
from ..channel.mappings import ClientMappings
from ..handling.handler import Handler
from ..scheduling.demand_table import DemandTable
from ..scheduling.load_monitor import LoadMonitor
from ..scheduling.scheduler import Scheduler
from . import heap
from .models import WorkerModels

_SLOW_COMMANDS = (
    control.LoadModel,
    control.ModelCommand,
    control.AwaitDeparture,
    control.DismissIfIdle,
    control.Probe,
    control.Unload,
    control.ResetState,
    control.Drain,
    control.CopyBuffer,
    control.NeededLevels,
)


class Service(ABC):
    """A subclass says how its kind of model is loaded."""

    def __init__(
        self,
        daemon: Connection,
        socket_path: str,
        cpu: CpuContext,
        demand: DemandTable,
        scheduler: Scheduler,
        devices: Sequence[DeviceInfo],
        release_caches: Callable[[], None],
    ) -> None:
        self._daemon = daemon
        self._send_lock = threading.Lock()
        self._cpu = cpu
        self._devices = tuple(devices)
        self._scheduler = scheduler
        monitor = LoadMonitor(scheduler, cpu.threads, demand)
        self._models = WorkerModels(scheduler, monitor, release_caches)
        self._buffers = Buffers()
        self._listener = sockets.listen(socket_path)
        self._selector = selectors.DefaultSelector()
        self._unclaimed: dict[bytes, Burst] = {}
        # Weak, since the scheduler owns a channel: it ends when its client hangs up.
        self._channels: weakref.WeakValueDictionary[bytes, Channel] = weakref.WeakValueDictionary()
        self._mappings: weakref.WeakValueDictionary[int, ClientMappings]
        self._mappings = weakref.WeakValueDictionary()
        self._peers: WeakBag[socket.socket] = WeakBag()
        forking.watch(self)
        gpu_memory.watch_for_pytorch(socket_path)

    def run(self) -> None:
        """Returns when the daemon has gone."""
        heap.keep_freed_memory()
        cast(TextIOWrapper, sys.stdout).reconfigure(line_buffering=True)  # It is a pipe.
        gc.freeze()  # Keeps the imported modules out of the collections that pause executions.
        self._selector.register(self._daemon, selectors.EVENT_READ, self._obey)
        self._selector.register(self._listener, selectors.EVENT_READ, self._accept)
        facts = self._devices, polling.is_available()
        self._send(0, control.Started(*facts, time.process_time()))
        try:
            while True:
                for key, _ in self._selector.select():
                    key.data()
        except (EOFError, ConnectionError):
            return

    @abstractmethod
    def _open_model(
        self, command: control.LoadModel, threads: int, most_threads: int
    ) -> Handler[Any]:
        """`most_threads` is 0 unless the number of threads may follow the load."""

    def _load(self, command: control.LoadModel) -> Interface:
        budget, asked = self._cpu.threads, command.options.threads
        threads = min(asked, budget) or max(1, budget // command.models_on_cpu)
        is_automatic = not asked and budget > 1
        with nullcontext() if command.earlier_version else heap.returning_freed_memory():
            handler = self._open_model(command, threads, budget if is_automatic else 0)
        self._models.add(handler, threads, is_automatic)
        return handler.interface

    def _after_fork(self) -> None:
        """A child that kept the sockets would hide the worker's death from clients and daemon."""
        self._send_lock = threading.Lock()
        self._daemon.close()
        for inherited in self._listener, *self._peers:
            inherited.close()

    def _notify(self, event: control.Event) -> None:
        self._send(0, event)

    def _send(self, number: int, message: object) -> None:
        with self._send_lock:
            self._daemon.send((number, message))

    def _answer(self, number: int, work: Callable[[], object]) -> None:
        try:
            result = work()
        except Exception as exception:
            result = errors.from_exception(exception)
        if number:
            self._send(number, result)

    def _obey(self) -> None:
        number, command = self._daemon.recv()
        job = partial(self._answer, number, partial(self._carry_out, command))
        try:
            self._start(command, job)
        except RuntimeError as error:  # No thread can start.
            if isinstance(command, control.Unload | control.Drain | control.ResetState):
                job()
            elif number:
                self._send(number, errors.from_exception(error))

    def _start(self, command: control.Command, job: Callable[[], None]) -> None:
        is_in_place = isinstance(command, control.StageWeights | control.SwapWeights)
        if is_in_place or (isinstance(command, control.LoadModel) and command.earlier_version):
            self._models.updates.start(job)
        elif isinstance(command, _SLOW_COMMANDS):
            threading.Thread(target=job, daemon=True).start()
        else:
            job()

    def _carry_out(self, command: control.Command) -> object:
        match command:
            case control.LoadModel():
                return self._load(command)
            case control.Unload(model):
                self._drop_unclaimed(lambda burst: burst.handler.number == model)
                return self._models.unload(model)
            case control.ModelCommand(model):
                return self._models.get(model).obey(command)
            case control.Dismiss(owners):
                self._drop_unclaimed(lambda burst: burst.settings.owner in owners)
                for dismissed in self._models.channels_of(owners):
                    dismissed.dismiss(dismissed.posted)
            case control.DismissIfIdle(model, since):
                return self._models.dismiss_if_idle(model, since)
            case control.Transfer(owners, model, version):
                self._models.transfer(owners, model, version)
                for burst in self._unclaimed.copy().values():
                    if (owner := burst.settings.owner) in owners:
                        burst.switch(self._models.client(model, owner), version)
            case control.AwaitDeparture(owners, model):
                for departing in self._models.channels_of(owners):
                    departing.await_departure(model)
            case control.OpenBurst(ticket, number, owner, client):
                self._check_room_for_burst()
                held, mappings = self._models.client(number, owner), self._mappings_of(client)
                self._unclaimed[ticket] = Burst(
                    command, held, mappings, self._buffers, self._notify
                )
            case control.CloseBurst(ticket):
                self._unclaimed.pop(ticket, None)
                if channel := self._channels.get(ticket):
                    channel.abandon()
                    channel.finish()
            case control.ReleaseMemory(ticket, token) if channel := self._channels.get(ticket):
                channel.burst.release_memory(token)
            case control.Cancel(ticket, sequence) if channel := self._channels.get(ticket):
                channel.burst.cancellation.cancel(sequence)
            case control.ResetState(owner):
                self._models.reset_state(owner)
            case control.ForgetState(owner):
                self._models.forget_state(owner)
            case control.AddBuffer(client=client, models=numbers, pool=pool):
                models = [] if pool else list(map(self._models.get, numbers))
                return self._buffers.add(command, models, self._mappings_of(client))
            case control.CopyBuffer():
                self._buffers.copy(command)
            case control.RemoveBuffer(token):
                self._buffers.remove(token)
                self._models.release_buffer(token)
            case control.Ping():
                return self._models.report()
            case control.Drain():
                self._unclaimed.clear()
                self._models.finish_calls()
                self._clean_up()
                os._exit(0)
        return None

    def _clean_up(self) -> None:  # noqa: B027
        """Runs what must run before the worker exits."""

    def _check_room_for_burst(self) -> None:
        """An unclaimed burst counts, since its socket is still to come."""
        count = len(self._unclaimed) + len(self._scheduler.channels) + 1
        if count > limits.BURSTS_PER_WORKER:
            raise errors.past_limit("bursts on a model", count, limits.BURSTS_PER_WORKER)
        if count > (most := int(capacity.FOR_NEWCOMERS * capacity.descriptors())):
            advice = "close unused clients, or start the driver with a higher `ulimit -Hn`"
            raise errors.ResourceExhaustedError(
                f"the model's worker has descriptors for only {most} bursts; {advice}"
            )
        capacity.check_room("another burst", capacity.FOR_NEWCOMERS)

    def _drop_unclaimed(self, is_affected: Callable[[Burst], bool]) -> None:
        for ticket, burst in self._unclaimed.copy().items():
            if is_affected(burst):
                self._unclaimed.pop(ticket, None)

    def _mappings_of(self, client: int) -> ClientMappings:
        return self._mappings.setdefault(client, ClientMappings())

    def _accept(self) -> None:
        if peer := sockets.accept(self._listener):
            self._peers.add(peer)
            self._selector.register(peer, selectors.EVENT_READ, lambda: self._greet(peer))

    def _greet(self, peer: socket.socket) -> None:
        if (greeting := sockets.receive(peer, mailbox.TICKET_BYTES + 1)) is None:
            return
        self._selector.unregister(peer)
        ticket = greeting[:-1]
        try:
            burst = self._unclaimed.pop(ticket)
            self._models.get(burst.handler.number)  # Raises if it has been dismissed.
            self._channels[ticket] = self._scheduler.accept(peer, greeting[-1], burst)
        except (KeyError, OSError, errors.DeadObjectError):
            peer.close()
