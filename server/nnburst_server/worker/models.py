"""A worker's models, and the threads that serve each one's channels."""

import gc
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from nnburst_shared.contract.types import Interface
from nnburst_shared.system.weak_bag import WeakBag

from .. import control
from ..backends import Environment, Program
from ..contexts.cpu import CpuContext
from . import heap
from .channel import Channel
from .discovery import Backends
from .model import WorkerModel
from .scheduling.batcher import Batcher
from .scheduling.batching import check_batchable
from .scheduling.exclusive_run_gate import ExclusiveRunGate
from .scheduling.executors import Executors
from .scheduling.idle_channels import IdleChannels


class WorkerModels:
    def __init__(
        self, backends: Backends, cpu: CpuContext, notify: Callable[[object], None]
    ) -> None:
        self._backends = backends
        self._cpu = cpu
        self._notify = notify
        self._gate = ExclusiveRunGate()
        self._executors = Executors(cpu.threads, self._gate)
        self._loaded: dict[int, WorkerModel] = {}
        self._batchers: dict[int, Batcher] = {}
        self._with_state: dict[int, WorkerModel] = {}
        self._channels: WeakBag[Channel] = WeakBag()

    @heap.returning_freed_memory()
    def load(self, command: control.Load) -> Interface:
        number, budget = command.model, self._cpu.threads
        threads = min(command.options.threads, budget) or max(1, budget // command.models_on_cpu)
        options, environment = replace(command.options, threads=threads), Environment(self._cpu)
        program = self._backends.prepare(command.file, command.device, options, environment)
        environment.counters.placement = dict(program.placement)
        model = WorkerModel(
            number, program, environment.registry, environment.counters, self._notify
        )
        if options.max_batch > 1:
            check_batchable(program.interface, command.file.label)
            at_once = program.batches_at_once or budget // threads
            self._batchers[number] = Batcher(model, options.max_batch, at_once, self._gate)
        self._loaded[number] = model
        return program.interface

    @heap.returning_freed_memory()
    def unload(self, number: int) -> None:
        self._loaded.pop(number, None)
        self.finish_calls(number)
        if number in self._batchers:
            self._batchers.pop(number).stop()
        gc.collect()
        self._backends.release_caches()

    def program(self, number: int) -> Program:
        return self._loaded[number].program

    def for_owner(self, number: int, owner: int) -> WorkerModel:
        """The model, with this prepared model's own state if it has any."""
        model = self._loaded[number]
        if model.program.interface.is_stateful and owner not in self._with_state:
            self._with_state[owner] = replace(model, program=model.program.with_own_state())
        return self._with_state.get(owner, model)

    def reset_state(self, owner: int) -> None:
        if model := self._with_state.get(owner):
            model.program.reset()

    def forget_state(self, owner: int) -> None:
        self._with_state.pop(owner, None)

    def serve(self, channel: Channel) -> None:
        idle_channels, settings = self._parking(channel), channel.burst.settings
        for other in self._channels:
            theirs = other.burst.settings
            is_rival = theirs.client == settings.client and theirs.priority != settings.priority
            if is_rival and self._parking(other) is idle_channels:
                lower, higher = sorted((channel, other), key=lambda c: c.burst.settings.priority)
                lower.higher_priority = [
                    *(link for link in lower.higher_priority if link()),
                    weakref.ref(higher),
                ]
        self._channels.add(channel)
        idle_channels.add(channel)

    def release_buffer(self, token: int) -> None:
        for channel in self._channels:
            channel.burst.release_buffer(token)

    def finish_calls(self, number: int | None = None) -> None:
        """Closes one model's channels, or all, once their posted calls are answered."""
        channels = [c for c in self._channels if number in (None, c.burst.model.number)]
        for channel in channels:
            channel.finish()
        for channel in channels:
            channel.closed.wait()

    def report(self) -> control.Report:
        bursts = [channel.burst for channel in self._channels if not channel.closed.is_set()]
        shared_bytes: Counter[int] = Counter()
        mapped = {(b.model.number, s.inode, s.size) for b in bursts for s in b.cached_segments()}
        for number, _, size in mapped:
            shared_bytes[number] += size
        return control.Report(
            {number: model.counters for number, model in self._loaded.copy().items()},
            Counter(burst.model.number for burst in bursts),
            shared_bytes,
            self._gate.longest_run_seconds(),
        )

    def _parking(self, channel: Channel) -> IdleChannels:
        return (self._batchers.get(channel.burst.model.number) or self._executors).idle_channels
