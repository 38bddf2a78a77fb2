"""Runs scripts that start Ray, which would otherwise contact outside addresses."""

import importlib.util
import os
import signal
import subprocess
import sys
from contextlib import suppress

from .drivers import ROOT
from .needs import need, only_loopback


def run_with_ray(script, *arguments, folder):
    need(importlib.util.find_spec("ray"), "ray[data]")
    environment = os.environ | {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Makes Ray use the loopback address.
        "RAY_TMPDIR": str(folder),
        "PYTHONPATH": str(ROOT),
    }
    command = [*only_loopback(), sys.executable, script, *map(str, arguments)]
    log = folder / "ray.log"
    with (
        log.open("w") as output,
        subprocess.Popen(
            command, stdout=output, stderr=output, env=environment, start_new_session=True
        ) as child,
    ):
        try:
            assert child.wait(200) == 0, log.read_text()[-6000:]
        finally:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
    return log.read_text()
