"""A worker's models."""

import gc
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from time import monotonic

from nnburst_shared.contract.types import Interface

from .. import control, native
from ..backends import Environment, Program
from ..contexts.cpu import CpuContext
from . import heap
from .batch_layout import plan_batches
from .channel import Channel
from .discovery import Backends
from .model import WorkerModel
from .native_batcher import NativeBatcher
from .scheduling.load_monitor import LoadMonitor
from .scheduling.scheduler import Scheduler
from .scheduling.stacking import Stacker
from .streams.pairs import find_pairs
from .streams.program import StreamingProgram, StreamProgram


class WorkerModels:
    def __init__(
        self,
        backends: Backends,
        cpu: CpuContext,
        scheduler: Scheduler,
        monitor: LoadMonitor,
        notify: Callable[[object], None],
    ) -> None:
        self._backends = backends
        self._cpu = cpu
        self._notify = notify
        self._scheduler = scheduler
        self._monitor = monitor
        self._loaded: dict[int, WorkerModel] = {}
        self._with_state: dict[int, WorkerModel] = {}

    @heap.returning_freed_memory()
    def load(self, command: control.Load) -> Interface:
        number, budget = command.model, self._cpu.threads
        threads = min(command.options.threads, budget) or max(1, budget // command.models_on_cpu)
        options = replace(command.options, threads=threads)
        is_automatic = not command.options.threads and budget > 1
        environment = Environment(self._cpu, most_threads=budget if is_automatic else 0)
        environment.depends_on = self._note_source
        environment.run_between_calls = self._scheduler.run_between_calls
        program = engine = self._backends.prepare(
            command.file, command.device, options, environment
        )
        registry, counters, label = environment.registry, environment.counters, command.file.label
        counters.placement = dict(engine.placement)
        if pairs := find_pairs(engine.interface, options.state, label):
            program = StreamingProgram(engine, pairs, registry, counters)
        model = WorkerModel(number, program, engine, registry, counters, self._notify)
        layout = None
        if options.pad or (options.max_batch > 1 and not engine.joins_own_calls):
            layout = plan_batches(engine.interface, pairs, options, label)
            counters.unbatched_reason = engine.row_mixing(layout.input_rows)
            self._scheduler.batches.stackers[number] = Stacker(engine, layout, registry)
        if options.max_batch > 1 and not counters.unbatched_reason:
            # With two at once, one runs while the other is put together or answered.
            at_once = max(budget // threads, 2 if is_automatic else 1)
            model.batch_rows = options.max_batch
            model.batches_at_once = engine.batches_at_once or at_once
            if layout and not options.pad and native.path():
                queues = engine.device_queues
                limits = queues or model.batches_at_once, options.max_batch
                model.native_batcher = NativeBatcher(layout, *limits, shares_device=queues > 0)
        self._monitor.follow(model, threads, is_automatic)
        self._loaded[number] = model
        return program.interface

    @heap.returning_freed_memory()
    def unload(self, number: int) -> None:
        self._loaded.pop(number, None)
        self.finish_calls(number)
        self._monitor.forget(number)
        self._scheduler.batches.stackers.pop(number, None)
        gc.collect()
        self._backends.release_caches()

    def program(self, number: int) -> Program:
        return self._loaded[number].program

    def for_owner(self, number: int, owner: int) -> WorkerModel:
        """The model, with this prepared model's own state if it has any."""
        model = self._loaded[number]
        has_state = model.program.interface.is_stateful or model.program.has_state_for_each_client
        if has_state and owner not in self._with_state:
            own = model.program.with_own_state()
            stream = own.stream if isinstance(own, StreamProgram) else None
            self._with_state[owner] = replace(model, program=own, stream=stream)
        return self._with_state.get(owner, model)

    def reset_state(self, owner: int) -> None:
        if model := self._with_state.get(owner):
            model.program.reset()

    def forget_state(self, owner: int) -> None:
        if model := self._with_state.pop(owner, None):
            model.program.drop_state()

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
        bursts = [channel.burst for channel in self._channels]
        for burst in bursts:
            burst.add_native_counts()
        for model in self._loaded.copy().values():
            if model.native_batcher:
                model.native_batcher.add_sizes(model.counters)
        began = self._scheduler.runs_began()
        shared_bytes: Counter[int] = Counter()
        mapped = {(b.model.number, s.inode, s.size) for b in bursts for s in b.cached_segments()}
        for number, _, size in mapped:
            shared_bytes[number] += size
        return control.Report(
            {number: model.counters for number, model in self._loaded.copy().items()},
            Counter(burst.model.number for burst in bursts),
            shared_bytes,
            monotonic() - min(began) if began else 0.0,
        )

    def _note_source(self, path: str) -> None:
        with suppress(OSError):
            self._notify(control.SourceRead.of(path))

    @property
    def _channels(self) -> list[Channel]:
        return list(self._scheduler.channels.values())
