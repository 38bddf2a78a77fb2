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
    """Returns what the script printed. Now and then Ray's own start fails, and is tried again."""
    for _ in range(3):
        status, said = _attempt(script, arguments, folder)
        if "timed out during startup" not in said:
            break
    assert status == 0, said[-6000:]
    return said


def _attempt(script, arguments, folder):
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
            status = child.wait(200)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
    return status, log.read_text()
