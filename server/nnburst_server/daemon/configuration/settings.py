"""The driver's settings: its command line over its config file, which SIGHUP has it read again."""

import argparse
import logging
import queue
import signal
import threading

from nnburst_shared.contract import serve_options
from nnburst_shared.contract.errors import Error

from ...control import start_logging
from ..driver import Driver
from ..rpc.network import read_guard
from .config_file import Config, read_config
from .served_models import ServedModels

_LIVE_FLAGS = {
    "device",
    "max_batch",
    "state",
    "idle_unload",
    "memory",
    "gpu_memory",
    "hang_timeout",
    "idle_exit",
    "log_level",
}
_log = logging.getLogger(__name__)


def parse_command_line(config: Config | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="nnburst serve")
    parser.add_argument("--address")
    serve_options.add_to(parser)
    return parser.parse_intermixed_args(
        namespace=argparse.Namespace(**config.flags if config else {})
    )


class Settings:
    def __init__(self, config_path: str | None) -> None:
        self._path = config_path
        self._hang_ups: queue.SimpleQueue[None] = queue.SimpleQueue()
        if config_path is not None:
            signal.signal(signal.SIGHUP, lambda *_: self._hang_ups.put(None))
        self.arguments, config = self._read()
        start_logging(self.arguments.log_level)
        self.guard = read_guard(self.arguments)
        self._models = ServedModels(self.arguments, config)

    def apply_to(self, driver: Driver) -> None:
        driver.models.set_idle_limit(self.arguments.idle_unload)
        driver.models.budget.limit = self.arguments.memory
        driver.models.gpu_budget.limit = self.arguments.gpu_memory
        self._models.start(driver)
        if self._path is not None:
            threading.Thread(target=self._obey_hang_ups, args=(driver,), daemon=True).start()

    def _read(self) -> tuple[argparse.Namespace, Config]:
        config = Config() if self._path is None else read_config(self._path)
        return parse_command_line(config), config

    def _obey_hang_ups(self, driver: Driver) -> None:
        while True:
            self._hang_ups.get()
            try:
                self._reload(driver)
            except Error as error:
                _log.error("nothing is changed: %r", str(error))
            except Exception:  # The next SIGHUP must still be heard.
                _log.exception("%r could not be applied", self._path)
            else:
                _log.info("%r is applied", self._path)

    def _reload(self, driver: Driver) -> None:
        arguments, config = self._read()
        self._models.reload(driver, arguments, config)
        for flag, value in vars(arguments).items():
            if flag in _LIVE_FLAGS:
                setattr(self.arguments, flag, value)
            elif value != getattr(self.arguments, flag):
                _log.warning("%s has changed, which needs a restart of the driver", flag)
        start_logging(arguments.log_level)
        driver.models.budget.limit = arguments.memory
        driver.models.gpu_budget.limit = arguments.gpu_memory
        driver.given_hang_timeout = arguments.hang_timeout
        driver.models.set_idle_limit(arguments.idle_unload)
