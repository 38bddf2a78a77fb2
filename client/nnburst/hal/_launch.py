"""Starts the default driver when none runs."""

import fcntl
import os
import resource
import subprocess
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from nnburst_shared.contract.errors import (
    DeadObjectError,
    DeviceUnavailableError,
    MissedDeadlineError,
    os_errors,
)
from nnburst_shared.contract.handshake import ADDRESS_IN_USE, ON_DEMAND, READY
from nnburst_shared.contract.sizes import parse_size
from nnburst_shared.proto import hal_pb2 as pb
from nnburst_shared.system import log_files, waiting
from nnburst_shared.system.address import make_private_directory
from nnburst_shared.system.clock import deadline_after, seconds_left

from ._session import ClientSession

DAEMON_COMMAND = (sys.executable, "-P", "-m", "nnburst_server")
_BUDGETS = {"NNBURST_MEMORY": "--memory", "NNBURST_GPU_MEMORY": "--gpu-memory"}
_IDLE_SECONDS = 60
_START_SECONDS = 120
_RETRY_SECONDS = 0.01


def open_session(path: str, deadline: int | None) -> ClientSession:
    with suppress(DeadObjectError):
        return _join(path, deadline)
    deadline = deadline or deadline_after(_START_SECONDS)
    with os_errors("cannot start the driver", DeviceUnavailableError), _one_starter(path, deadline):
        while True:
            with suppress(DeadObjectError):
                return _join(path, deadline, may_replace=False)
            _start(path, deadline)


def _join(path: str, deadline: int | None, may_replace: bool = True) -> ClientSession:
    """Connects, unless the driver is stuck with lower limits than this process would give it."""
    session = ClientSession(path, deadline)
    if may_replace and any(
        resource.getrlimit(kind)[1] % 2**64 > limit  # RLIM_INFINITY is -1.
        for kind, limit in session.lowered_limits.items()
    ):
        with closing(session):
            session.rpc.call("IDriver/vacateAddress", pb.Empty(), pb.StatusReply, deadline)
        raise DeadObjectError("the driver has given up its address")
    return session


@contextmanager
def _one_starter(path: str, deadline: int | None) -> Iterator[None]:
    directory = os.open(os.path.dirname(path), os.O_RDONLY)
    try:
        while not _try_lock(directory):
            _pause(deadline)
        yield
    finally:
        fcntl.flock(directory, fcntl.LOCK_UN)  # Closing would leave it to a forked child.
        os.close(directory)


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _pause(deadline: int | None) -> None:
    if not seconds_left(deadline):
        raise MissedDeadlineError("the driver did not start in time")
    waiting.sleep(seconds_left(deadline, _RETRY_SECONDS))


def _start(path: str, deadline: int | None) -> None:
    """Returns once a driver listens, or has been found to hold the address already."""
    make_private_directory(log_files.folder_of(path))
    (log := Path(log_files.drivers_log(path))).touch(0o600)
    options = [f"--address={path}", f"--idle-exit={_IDLE_SECONDS}", ON_DEMAND]
    for variable, flag in _BUDGETS.items():
        if size := os.environ.get(variable):
            options.append(f"{flag}={parse_size(size, variable)}")
    with log.open("ab") as output:
        logged = output.tell()
        # The driver forks first thing, so that it is no child of this process.
        with subprocess.Popen(
            [*DAEMON_COMMAND, *options],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=output,
            cwd="/",
            env=_environment(),
            process_group=0,
        ) as launcher:
            assert launcher.stdout
            while not waiting.wait_for_descriptor(launcher.stdout.fileno(), seconds_left(deadline)):
                _pause(deadline)
            outcome = launcher.stdout.readline()
    if outcome == ADDRESS_IN_USE:
        _pause(deadline)  # That one is starting, or stopping.
    elif outcome != READY:
        said = log.read_bytes()[logged:][-2000:].decode(errors="replace")
        raise DeviceUnavailableError(f"the driver did not start; {str(log)!r} says:\n{said}")


def _environment() -> dict[str, str]:
    # The driver runs in another directory, so its module path must be absolute.
    entries = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    search_path = os.pathsep.join(os.path.abspath(entry) for entry in entries if entry)
    # Whether this client polls is not the choice of every later one.
    return {**os.environ, "PYTHONPATH": search_path, "NNBURST_POLLING": "1"}
