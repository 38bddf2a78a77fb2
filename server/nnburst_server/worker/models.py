"""A worker's models."""

import gc
import mmap
import weakref
from collections import Counter
from collections.abc import Callable, Collection
from contextlib import nullcontext, suppress
from dataclasses import replace
from time import monotonic

from nnburst_shared.contract.errors import DeadObjectError
from nnburst_shared.contract.types import Interface

from .. import control, native
from ..backends import Environment, Program, RowAxes
from ..contexts.cpu import CpuContext
from ..counters import Counters
from . import heap
from .batch_layout import plan_batches, unbatched_reason
from .channel import Channel
from .discovery import Backends
from .model import WorkerModel
from .native_batcher import NativeBatcher
from .scheduling.batch_trial import BatchTrial
from .scheduling.load_monitor import LoadMonitor
from .scheduling.scheduler import Scheduler
from .scheduling.tried_stacking import TriedStacker
from .streams.pairs import find_pairs
from .streams.program import StreamingProgram, StreamProgram
from .update_loader import UpdateLoader

_LEAST_WORTH_RELEASING_BYTES = 32 << 20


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
        self.updates = UpdateLoader()
        self._resident_bytes_at_rest = 0
        monitor.on_idle = self._release_memory

    def load(self, command: control.Load) -> Interface:
        with nullcontext() if command.earlier_version else heap.returning_freed_memory():
            interface = self._load(command)
        if len(self._loaded) == 1:
            self._resident_bytes_at_rest = heap.resident_bytes()
        return interface

    def _load(self, command: control.Load) -> Interface:
        number, budget = command.model, self._cpu.threads
        threads = min(command.options.threads, budget) or max(1, budget // command.models_on_cpu)
        options = replace(command.options, threads=threads)
        is_automatic = not command.options.threads and budget > 1
        environment = Environment(self._cpu, most_threads=budget if is_automatic else 0)
        environment.depends_on = self._note_source
        environment.run_between_calls = self._scheduler.run_between_calls
        earlier = self._loaded.get(command.earlier_version)
        if earlier and command.weights and earlier.file == command.file:
            engine = earlier.engine
        else:
            engine = self._backends.prepare(command.file, command.device, options, environment)
        if command.weights:
            engine = engine.with_weights(command.weights.arrays(), environment)
        program = engine
        registry, counters, label = environment.registry, environment.counters, command.file.label
        counters.placement = dict(engine.placement)
        if pairs := find_pairs(engine.interface, options.state, label):
            program = StreamingProgram(engine, pairs, registry, counters)
        model = WorkerModel(
            number, program, engine, registry, counters, self._notify, command.file, pairs
        )
        # With two at once, one runs while the other is put together or answered.
        at_once = engine.batches_at_once or max(budget // threads, 2 if is_automatic else 1)
        if options.pad or (options.max_batch > 1 and not engine.joins_own_calls):
            self._stack_calls(model, command, at_once)
        if options.max_batch > 1 and not counters.unbatched_reason:
            model.batch_rows, model.batches_at_once = options.max_batch, at_once
        self._monitor.follow(model, threads, is_automatic)
        self._loaded[number] = model
        return program.interface

    def _stack_calls(self, model: WorkerModel, command: control.Load, at_once: int) -> None:
        engine, options, stackers = model.engine, command.options, self._scheduler.batches.stackers
        layout = plan_batches(engine.interface, model.pairs, options, command.file.label)
        findings = engine.follow_rows(RowAxes(layout.input_rows, layout.output_rows))
        if options.pad:  # No graph shows that padding leaves an answer alone.
            findings = findings._replace(are_apart=False)
        batcher, queues = None, engine.device_queues
        if not options.pad and native.path():
            batcher = NativeBatcher(layout, queues or at_once, shares_device=queues > 0)
        is_on_cpu = command.device == "cpu"
        trial = BatchTrial(findings, options.max_batch, is_on_cpu, model.counters, batcher)
        if earlier := stackers.get(command.earlier_version):
            trial.continue_from(earlier.trial)
        stackers[model.number] = TriedStacker(engine, layout, model.registry, trial)
        model.native_batcher = None if trial.unbatched_reason else batcher

    def unload(self, number: int) -> Counters | None:
        with nullcontext() if self.updates.is_active else heap.returning_freed_memory():
            return self._unload(number)

    def _unload(self, number: int) -> Counters | None:
        if not (model := self._loaded.get(number)):
            return None
        model.is_dismissed = True
        self.finish_calls(number)
        self._monitor.forget(number)
        self._scheduler.batches.stackers.pop(number, None)
        self._loaded.pop(number, None)
        for owner in [o for o, own in self._with_state.copy().items() if own.number == number]:
            self.forget_state(owner)
        if model.native_batcher:
            model.native_batcher.add_sizes(model.counters)
        counters, engine = model.counters, weakref.ref(model.engine)
        del model
        # After an update, a collection would stall the callers, and find nothing.
        if engine() or not (self.updates.is_active and self._loaded):
            gc.collect()
            self._backends.release_caches()
        return counters

    def get(self, number: int) -> WorkerModel:
        if not (model := self._loaded.get(number)) or model.is_dismissed:
            raise DeadObjectError("the model has been unloaded")
        return model

    def program(self, number: int) -> Program:
        return self.get(number).program

    def inspect(self, number: int) -> tuple[dict[str, str], str]:
        model = self.get(number)
        state = {pair.output.name: pair.input.name for pair in model.pairs}
        return state, model.counters.unbatched_reason or unbatched_reason(model.engine, model.pairs)

    def for_owner(self, number: int, owner: int) -> WorkerModel:
        """The model, with this prepared model's own state if it has any."""
        model, earlier = self.get(number), self._with_state.get(owner)
        has_state = model.program.interface.is_stateful or model.program.has_state_for_each_client
        if has_state and (not earlier or earlier.number != number):
            own = model.program.with_own_state()
            if earlier:
                own.take_over_state(earlier.program)
            stream = own.stream if isinstance(own, StreamProgram) else None
            has_run = bool(earlier and earlier.has_run)
            self._with_state[owner] = replace(model, program=own, stream=stream, has_run=has_run)
        return self._with_state.get(owner, model)

    def transfer(self, owners: Collection[int], number: int, version: int) -> None:
        for owner in self._with_state.copy().keys() & owners:
            self.for_owner(number, owner)
        for channel in self.channels_of(owners):
            channel.transfer(self.for_owner(number, channel.burst.settings.owner), version)
            self._scheduler.recall(channel)

    def dismiss_if_idle(self, number: int, since: float) -> bool:
        model = self.get(number)
        copies = [own for own in self._with_state.copy().values() if own.number == number]
        posted = {c: c.posted for c in self._channels if c.burst.model.number == number}
        is_idle = self._monitor.has_seen_all_calls(posted) and model.counters.called_at <= since
        if not is_idle or any(each.is_irreplaceable for each in (model, *copies)):
            return False
        model.is_dismissed = True
        for channel, sequence in posted.items():
            channel.dismiss(sequence)
        return True

    def channels_of(self, owners: Collection[int]) -> list[Channel]:
        return [channel for channel in self._channels if channel.burst.settings.owner in owners]

    def reset_state(self, owner: int) -> None:
        if model := self._with_state.get(owner):
            model.has_run = False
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
            burst.add_native_counts(with_latencies=True)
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

    def _release_memory(self) -> None:
        """Gives back what the largest call has needed. A call may come at any moment."""
        self._backends.release_caches()
        if heap.resident_bytes() - self._resident_bytes_at_rest < _LEAST_WORTH_RELEASING_BYTES:
            return  # It would only make the next call slower.
        for channel in self._channels:
            if not channel.burst.model.engine.joins_own_calls:
                channel.burst.unbind_all()  # A binding keeps its latest results.
            for segment in channel.burst.cached_segments():
                with suppress(OSError):  # Pages that are pinned for a GPU stay.
                    segment.mapping.madvise(mmap.MADV_DONTNEED)  # The client's data stays too.
        for stacker in self._scheduler.batches.stackers.copy().values():
            stacker.runners.clear()
        for model in *self._with_state.copy().values(), *self._loaded.copy().values():
            model.program.release_memory()
        gc.collect()
        heap.trim()

    def _note_source(self, path: str) -> None:
        with suppress(OSError):
            self._notify(control.SourceRead.of(path))

    @property
    def _channels(self) -> list[Channel]:
        return list(self._scheduler.channels.values())
