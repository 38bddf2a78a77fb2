"""The daemon's life: claiming its address, serving, and leaving nothing behind."""

import gc
import logging
import os
import signal
import socket
import sys
import threading
from contextlib import ExitStack, suppress
from functools import partial
from time import monotonic

from nnburst_shared.contract import handshake
from nnburst_shared.contract.errors import Error, os_errors
from nnburst_shared.system import address, extensions, ownership

from .address_claim import AddressClaim, AddressInUseError
from .chores import Chores
from .configuration.settings import Settings, parse_command_line
from .driver import Driver
from .rpc.inference.runner import InferenceRunner
from .rpc.server import Servers
from .supervision.launcher import Launcher, Template
from .supervision.logs import Logs

_LONGEST_TICK_SECONDS = 0.5
_log = logging.getLogger(__name__)


def main(lowered_limits: dict[int, int], template: tuple[int, socket.socket] | None) -> int:
    arguments = parse_command_line()
    try:
        with ExitStack() as cleanup:
            launcher = Launcher(Template(*template) if template else None)
            cleanup.callback(launcher.close)
            _serve(arguments.config, lowered_limits, launcher, cleanup)
    except Error as error:
        if arguments.on_demand and isinstance(error, AddressInUseError):
            _tell_starter(handshake.ADDRESS_IN_USE)
        else:
            print(f"nnburst: {error}", file=sys.stderr)
        return 1
    return 0


def _serve(
    config_path: str | None, lowered_limits: dict[int, int], launcher: Launcher, cleanup: ExitStack
) -> None:
    signals, settings = _Signals(), Settings(config_path)
    arguments = settings.arguments
    path = address.socket_path(arguments.address)
    is_default = arguments.on_demand or not address.chosen_path(arguments.address)
    claim = AddressClaim(path, is_default)
    cleanup.callback(claim.release)
    logging.root.handlers = [logs := Logs(claim, arguments.on_demand)]
    if not extensions.are_built("nnburst_server.native._library"):
        _log.warning(extensions.MISSING)
    ownership.sweep()
    with os_errors(f"cannot use {ownership.SHM_DIRECTORY}", Error):
        driver = Driver(
            claim,
            arguments.feature_level,
            arguments.hang_timeout,
            arguments.threads,
            launcher,
            logs,
        )
    cleanup.callback(driver.close)
    driver.lowered_limits = lowered_limits
    signals.direct_to(driver)
    driver.devices.named("cpu")  # Fails now if no worker can start.
    settings.apply_to(driver)
    runner = InferenceRunner(driver)
    servers = Servers(driver, runner, ports=bool(arguments.http) + bool(arguments.listen))
    if arguments.metrics:
        servers.start_metrics(arguments.metrics)
        _log.info("serving metrics on http://%s/metrics", driver.metrics_address)
    if arguments.http:
        servers.start_http(arguments.http, settings.guard)
        _log.info("serving the Open Inference Protocol's REST form on %s", driver.http_address)
    if arguments.listen:
        servers.start_remote(arguments.listen, settings.guard)
        _log.info("serving the Open Inference Protocol on %s", driver.listen_address)
    gc.freeze()  # Keeps the imported modules out of collections.
    servers.start_local(path, is_default)
    _log.info("listening on %r", f"unix:{path}")
    if arguments.on_demand:
        _tell_starter(handshake.READY)

    interval = min(_LONGEST_TICK_SECONDS, driver.hang_timeout / 4)
    restore_address = partial(claim.restore, driver.private_socket)
    chores = Chores(
        signals.obey,
        restore_address,
        *driver.chores(interval),
        runner.tidy,
        servers.wake_watchers,
    )
    while not driver.stop_requested.wait(interval):
        chores.do()
        # A driver that has lost its address can get no further clients.
        longest_idle = 0 if arguments.on_demand and not claim.is_held else arguments.idle_exit
        if longest_idle and (driver.names.has_published or driver.models.has_kept()):
            continue
        if min(driver.sessions.idle_seconds, runner.idle_seconds) > longest_idle:
            break

    _log.info("stopping")
    driver.stop_requested.set()
    driver.names.stored.close()
    driver.models.refuse_new()
    driver.fences.abandon_all()
    servers.refuse_new_calls(driver.hang_timeout)
    give_up_at = monotonic() + driver.hang_timeout
    claim.remove_socket()
    chores = Chores(signals.obey, *driver.chores(interval))
    while not servers.join(interval):
        chores.do()
    driver.workers.drain()
    while not driver.workers.join(interval):
        chores.do()
        # Without a hard limit, a caller that waits for ever would keep the driver from stopping.
        if not driver.hang_limit.is_hard and monotonic() > give_up_at:
            driver.workers.kill_all()


class _Signals:
    """The first SIGTERM or SIGINT stops the driver once its calls end; the second, at once."""

    def __init__(self) -> None:
        self._driver: Driver | None = None
        self._count = 0
        for number in signal.SIGTERM, signal.SIGINT:
            signal.signal(number, self._on_signal)

    def direct_to(self, driver: Driver) -> None:
        self._driver = driver
        self.obey()

    def obey(self) -> None:
        if self._driver and self._count:
            self._driver.stop_requested.set()
            if self._count > 1:
                self._driver.workers.kill_all()

    def _on_signal(self, *_: object) -> None:
        self._count += 1
        # In a thread, since the interrupted code may hold the locks that it takes. If none can
        # start, the next round of chores obeys.
        with suppress(RuntimeError):
            threading.Thread(target=self.obey, daemon=True).start()


def _tell_starter(outcome: bytes) -> None:
    """Tells the client that started this driver, and lets go of its pipe."""
    with suppress(BrokenPipeError):
        os.write(sys.stdout.fileno(), outcome)
    with open(os.devnull, "wb") as nothing:
        os.dup2(nothing.fileno(), sys.stdout.fileno())
