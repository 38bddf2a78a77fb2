"""The worker of models of tensors, which its backends load."""

from dataclasses import replace
from multiprocessing.connection import Connection

from ... import control
from ...backends import Environment
from ...contexts.cpu import CpuContext
from ...control.running_calls import CallTable
from ..scheduling.demand_table import DemandTable
from ..scheduling.scheduler import Scheduler
from ..tensors.discovery import Backends
from ..tensors.handler import TensorHandler
from .service import Service


class TensorService(Service):
    def __init__(
        self,
        daemon: Connection,
        socket_path: str,
        cpu: CpuContext,
        demand: DemandTable,
        calls: CallTable,
    ) -> None:
        self._backends = backends = Backends()
        own = Scheduler(cpu.threads, calls), backends.devices(), backends.release_caches
        super().__init__(daemon, socket_path, cpu, demand, *own)

    def _open_model(
        self, command: control.LoadModel, threads: int, most_threads: int
    ) -> TensorHandler:
        options, environment = command.options, Environment(self._cpu, most_threads)
        earlier = self._models.loaded.get(command.earlier_version)
        assert earlier is None or isinstance(earlier, TensorHandler)
        if earlier and command.weights and earlier.file == command.file:
            program = earlier.engine
        else:
            given = command.file, command.device, replace(options, threads=threads)
            program = self._backends.prepare(*given, environment)
        if command.weights:
            program = program.with_weights(command.weights.arrays(), environment)
        handler = TensorHandler(command, program, environment, earlier)
        if options.pad or options.max_batch > 1:
            # With two at once, one runs while the other is put together or answered.
            at_once = max(self._cpu.threads // threads, 2 if most_threads else 1)
            handler.allow_batches(command, at_once, earlier)
        return handler

    def _carry_out(self, command: control.Command) -> object:
        match command:
            case control.NeededLevels(file, device):
                return self._backends.needed_levels(file, device, self._cpu)
            case control.Probe():
                return self._backends.probe(self._cpu)
        return super()._carry_out(command)
