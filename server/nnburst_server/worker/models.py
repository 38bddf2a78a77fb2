"""A worker's models, and the threads that serve each one's channels."""

import gc
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from nnburst_shared.types import Interface
from nnburst_shared.weak_bag import WeakBag

from .. import control
from ..backends import Environment
from ..backends.discovery import Backends
from ..contexts.cpu import CpuContext
from . import heap
from .batcher import Batcher
from .batching import check_batchable
from .channel import Channel
from .executors import Executors
from .model import Model
from .turns import Turns


class Models:
    def __init__(
        self, backends: Backends, cpu: CpuContext, on_first_answer: Callable[[int], None]
    ) -> None:
        self._backends = backends
        self._cpu = cpu
        self._on_first_answer = on_first_answer
        self._turns = Turns()
        self._executors = Executors(cpu.threads, self._turns)
        self._loaded: dict[int, Model] = {}
        self._batchers: dict[int, Batcher] = {}
        self._with_state: dict[int, Model] = {}
        self._channels: WeakBag[Channel] = WeakBag()

    def load(self, command: control.Load) -> Interface:
        number, budget = command.model, self._cpu.threads
        threads = min(command.options.threads, budget) or max(1, budget // command.models_on_cpu)
        options, environment = replace(command.options, threads=threads), Environment(self._cpu)
        program = self._backends.prepare(command.file, command.device, options, environment)
        environment.counters.placement = dict(program.placement)
        first_answer = partial(self._on_first_answer, number)
        model = Model(number, program, environment.registry, environment.counters, first_answer)
        if options.max_batch > 1:
            check_batchable(program.interface, command.file.label)
            at_once = program.batches_at_once or budget // threads
            self._batchers[number] = Batcher(model, options.max_batch, at_once, self._turns)
        self._loaded[number] = model
        heap.trim()
        return program.interface

    def unload(self, number: int) -> None:
        self._loaded.pop(number, None)
        self.finish_calls(number)
        if number in self._batchers:
            self._batchers.pop(number).stop()
        gc.collect()
        self._backends.release_caches()
        heap.trim()

    def for_owner(self, number: int, owner: int) -> Model:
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
        self._channels.add(channel)
        (self._batchers.get(channel.burst.model.number) or self._executors).parking.add(channel)

    def finish_calls(self, number: int | None = None) -> None:
        """Closes one model's channels, or all, once their posted calls are answered."""
        channels = [c for c in self._channels if number in (None, c.burst.model.number)]
        for channel in channels:
            channel.finish()
        for channel in channels:
            channel.closed.wait()

    def report(self) -> control.Report:
        return control.Report(
            {number: model.counters for number, model in self._loaded.copy().items()},
            Counter(c.burst.model.number for c in self._channels if not c.closed.is_set()),
            self._turns.longest_run_seconds(),
        )
