"""The daemon's life: claiming its address, serving, and leaving nothing behind."""

import argparse
import logging
import os
import resource
import signal
import stat
import sys
import threading
from contextlib import ExitStack, suppress

from nnburst_shared.contract import handshake, serve_options
from nnburst_shared.contract.errors import Error, InvalidArgumentError, os_errors
from nnburst_shared.system import address, ownership
from nnburst_shared.system.lockfile import LockFile, remove

from ..control import start_logging
from .catalogue.sources import Source
from .driver import Driver
from .rpc.inference.runner import InferenceRunner
from .rpc.network import read_listener
from .rpc.server import start_local_server, start_remote_server

_LONGEST_TICK_SECONDS = 0.5
_log = logging.getLogger(__name__)


class _AddressInUseError(Error):
    pass


def main() -> int:
    parser = argparse.ArgumentParser(prog="nnburst serve")
    parser.add_argument("--address")
    serve_options.add_to(parser)
    arguments = parser.parse_intermixed_args()
    start_logging(arguments.log_level)
    _, most_descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_descriptors, most_descriptors))
    try:
        with ExitStack() as cleanup:
            _serve(arguments, cleanup)
    except Error as error:
        if arguments.on_demand and isinstance(error, _AddressInUseError):
            _tell_starter(handshake.ADDRESS_IN_USE)
        else:
            print(f"nnburst: {error}", file=sys.stderr)
        return 1
    return 0


def _serve(arguments: argparse.Namespace, cleanup: ExitStack) -> None:
    signals = _Signals()
    path, listener = address.socket_path(arguments.address), read_listener(arguments)
    cleanup.callback(_claim_address(path).release)
    cleanup.callback(remove, path)
    ownership.sweep()
    with os_errors(f"cannot use {ownership.SHM_DIRECTORY}", Error):
        driver = Driver(arguments.feature_level, arguments.hang_timeout, arguments.threads)
    cleanup.callback(driver.close)
    signals.direct_to(driver)
    cpu = driver.devices.named("cpu")
    for model in arguments.models:
        driver.models.serve(Source(os.path.abspath(model)), cpu)
    runner, servers = InferenceRunner(driver.models), []
    if arguments.metrics:
        from .monitoring.metrics import start_metrics  # Slow to import.

        driver.metrics_address = str(start_metrics(driver, arguments.metrics))
        _log.info("serving metrics on http://%s/metrics", driver.metrics_address)
    if listener:
        servers.append(start_remote_server(driver, runner, listener))
        _log.info("serving the Open Inference Protocol on %s", driver.listen_address)
    if arguments.on_demand:
        driver.log_path = address.log_path(path)
    servers.append(start_local_server(driver, runner, path))
    _log.info("listening on %r", f"unix:{path}")
    if arguments.on_demand:
        cleanup.callback(remove, driver.log_path)
        _tell_starter(handshake.READY)

    interval = min(_LONGEST_TICK_SECONDS, arguments.hang_timeout / 4)
    while not driver.stop_requested.wait(interval):
        driver.tick(interval)
        runner.tidy()
        if min(driver.sessions.idle_seconds, runner.idle_seconds) > arguments.idle_exit:
            break

    _log.info("stopping")
    driver.stop_requested.set()
    driver.models.refuse_new()
    driver.fences.abandon_all()
    for calls_ended in [server.stop(grace=arguments.hang_timeout) for server in servers]:
        while not calls_ended.wait(interval):
            driver.tick(interval)
    driver.workers.drain()
    while not driver.workers.join(interval):
        driver.tick(interval)


class _Signals:
    """The first SIGTERM or SIGINT stops the driver once its calls end; the second, at once."""

    def __init__(self) -> None:
        self._driver: Driver | None = None
        self._count = 0
        for number in signal.SIGTERM, signal.SIGINT:
            signal.signal(number, self._on_signal)

    def direct_to(self, driver: Driver) -> None:
        self._driver = driver
        if self._count:
            driver.stop_requested.set()

    def _on_signal(self, *_: object) -> None:
        self._count += 1
        if driver := self._driver:
            # In a thread, since the interrupted code may hold the locks that these take.
            action = driver.stop_requested.set if self._count == 1 else driver.workers.kill_all
            threading.Thread(target=action, daemon=True).start()


def _claim_address(path: str) -> LockFile:
    with os_errors(f"cannot listen on {path!r}", InvalidArgumentError):
        with suppress(FileNotFoundError):
            if not stat.S_ISSOCK(os.lstat(path).st_mode):
                raise InvalidArgumentError(f"{path!r} exists and is no socket; choose another path")
        try:
            lock = LockFile(f"{path}.lock")
        except BlockingIOError:
            raise _AddressInUseError(
                f"a driver already runs at {path!r}; stop it, or choose another --address"
            ) from None
        remove(path)  # Left by a driver that was killed.
        return lock


def _tell_starter(outcome: bytes) -> None:
    """Tells the client that started this driver, and lets go of its pipe."""
    with suppress(BrokenPipeError):
        os.write(sys.stdout.fileno(), outcome)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
