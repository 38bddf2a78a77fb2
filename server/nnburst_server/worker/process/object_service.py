"""The worker of a shared Python object.

Its main thread builds the object, and is then the only executor. So an object that is tied to its
thread works, such as a database connection, or one that has turned off PyTorch's gradients.
"""

import atexit
import gc
import io
import os
import queue
import socket
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection

from nnburst_shared.objects import hosting
from nnburst_shared.objects.status_page import REPLACED_UP_TO

from ... import control
from ...backends import DeviceInfo, DeviceType
from ...contexts.cpu import CpuContext
from ...control.running_calls import CallTable
from ...statistics.counters import Counters
from ..objects import forks, output
from ..objects.building import build
from ..objects.event_loop import EventLoop
from ..objects.handler import ObjectHandler
from ..objects.lanes import Lanes
from ..objects.turns import Pause
from ..objects.watching.journal import Journal
from ..scheduling.demand_table import DemandTable
from ..scheduling.scheduler import Scheduler
from .object_departures import ObjectDepartures
from .service import Service


class ObjectService(Service):
    def __init__(
        self,
        daemon: Connection,
        socket_path: str,
        cpu: CpuContext,
        demand: DemandTable,
        calls: CallTable,
    ) -> None:
        self._building: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._executors: list[Callable[[], None]] = []
        self._calls = calls
        self._cleaning_up = threading.Lock()
        self._has_begun_building = False
        scheduler = Scheduler(1, calls, self._executors.append)
        devices = [DeviceInfo("cpu", DeviceType.CPU)]
        super().__init__(daemon, socket_path, cpu, demand, scheduler, devices, lambda: None)
        self._departures = ObjectDepartures(self._models, self._awaits_burst)

    def run(self) -> None:
        output.hand_logging_over()
        _spare_foreign_threads()
        threading.Thread(target=self._obey_until_the_end, name="nnburst", daemon=True).start()
        try:
            self._building.get()()
            self._executors[0]()
        except BaseException:
            traceback.print_exc()
        os._exit(1)  # Python would wait for the object's threads, and callers with it.

    def _open_model(
        self, command: control.LoadModel, threads: int, most_threads: int
    ) -> ObjectHandler:
        self._has_begun_building = True
        forks.watch()
        hosting.counters = counters = Counters()
        (loop := EventLoop(self._scheduler.run_between_calls)).install()
        with output.showing_bars():
            hosted = build(command.file, loop, Journal(self._notify))
        work = self._scheduler.timed_work, self._calls
        lanes = Lanes(loop, self._scheduler.run_between_calls, *work)
        return ObjectHandler(command, hosted, lanes, counters)

    def _obey_until_the_end(self) -> None:
        super().run()
        os._exit(0)

    def _start(self, command: control.Command, job: Callable[[], None]) -> None:
        if isinstance(command, control.LoadModel):
            self._building.put(job)
        elif isinstance(command, control.LoadState) and (
            isinstance(handler := self._models.loaded.get(command.model), ObjectHandler)
        ):
            offer = command.offer
            handler.await_pause(Pause(job, lambda: not offer or os.path.exists(offer)))
        else:
            super()._start(command, job)

    def _carry_out(self, command: control.Command) -> object:
        match command:
            case control.Dismiss(owners):
                words = hosting.hosted.page.words
                words[REPLACED_UP_TO] = max(words[REPLACED_UP_TO], *owners)
                return None
            case control.AwaitDeparture(owners):
                self._departures.see_off(owners)
            case control.OpenBurst(owner=owner):
                with self._departures.lock:
                    self._departures.check_present(owner)
                    return super()._carry_out(command)
            case control.Unload():
                self._drop_unclaimed(lambda burst: True)
                self._clean_up()
                return None
        return super()._carry_out(command)

    def _clean_up(self) -> None:
        """Ends the object as the end of a program would. The worker is killed next."""
        if not self._has_begun_building:  # The main thread still waits for that.
            return
        with self._cleaning_up, self._scheduler.timed_work():
            # Held for the main thread, since the destructor too may be tied to that.
            doomed = [handler.engine for handler in self._models.loaded.values()]
            for number in list(self._models.loaded):
                self._models.unload(number)
            done = threading.Event()

            def destroy() -> None:
                try:
                    doomed.clear()
                    gc.collect()
                    atexit._run_exitfuncs()
                    gc.collect()  # A handler may have held the object.
                    _flush_files()
                finally:
                    done.set()

            self._scheduler.run_between_calls(destroy)
            done.wait()

    def _greet(self, peer: socket.socket) -> None:
        with self._departures.lock:
            super()._greet(peer)

    def _awaits_burst(self, owner: int) -> bool:
        return any(burst.settings.owner == owner for burst in self._unclaimed.copy().values())


def _flush_files() -> None:
    """Those that a module holds are still open."""
    for file in gc.get_objects():
        if type(file) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with suppress(OSError, ValueError, RuntimeError):
                file.flush()


def _spare_foreign_threads() -> None:
    """An exception in one of the object's own threads is printed, as in any program."""
    end_worker = threading.excepthook

    def on_exception(failure: threading.ExceptHookArgs) -> None:
        is_ours = failure.thread and failure.thread.name in ("doorbells", "load monitor", "nnburst")
        (end_worker if is_ours else threading.__excepthook__)(failure)

    threading.excepthook = on_exception
