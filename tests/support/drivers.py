"""Real drivers and clients, as child processes."""

import os
import re
import signal
import socket
import subprocess
import sys
import textwrap
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.request import urlopen

import psutil
from prometheus_client.parser import text_string_to_metric_families

from nnburst.cli.control import read_status
from nnburst.hal._launch import DAEMON_COMMAND

from .waiting import PATIENCE, eventually

ROOT = Path(__file__).parents[2]
PLUGIN = Path(__file__).with_name("plugin")
_INHERITED = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
SEARCH_PATH = os.pathsep.join([str(PLUGIN), *map(os.path.abspath, _INHERITED)])
NNBURST = [sys.executable, "-m", "nnburst"]


class Driver:
    """The program that `nnburst serve` executes, with the puppet backend installed."""

    def __init__(self, folder, *arguments, prefix=(), start=True):
        self.path = str(Path(folder) / "driver.sock")
        self.address = f"unix:{self.path}"
        self.log = Path(folder) / "driver.log"
        self._command = [*prefix, *DAEMON_COMMAND, *arguments, "--address", self.address]
        self.process = None
        if start:
            self.start()

    def start(self):
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                self._command, stderr=log, cwd="/", env={**os.environ, "PYTHONPATH": SEARCH_PATH}
            )
        eventually(self._answers)

    def _answers(self):
        assert self.process.poll() is None, self.log.read_text()
        with socket.socket(socket.AF_UNIX) as peer:
            return peer.connect_ex(self.path) == 0

    def status(self):
        return read_status(self.path)

    def metrics(self):
        """The samples of each family, by its name. The driver needs `--metrics`."""
        with urlopen(f"http://{self.status()['metrics']}/metrics") as page:
            families = text_string_to_metric_families(page.read().decode())
        return {family.name: family.samples for family in families}

    def model(self, name):
        """The model's row in the status, or None."""
        return next((row for row in self.status()["models"] if row["name"] == name), None)

    def worker(self, name):
        def ready():
            row = self.model(name)
            return row and row["state"] == "ready" and row["worker_pid"]

        return psutil.Process(eventually(ready))

    def processes(self):
        daemon = psutil.Process(self.process.pid)
        return [daemon, *daemon.children(recursive=True)]

    def titled(self, title):
        commands = of_living(psutil.Process.cmdline, psutil.Process(self.process.pid).children())
        return [process for process, command in commands.items() if title in " ".join(command)]

    def templates(self):
        return self.titled("nnburst_server.template")

    def spares(self):
        """The workers that have no model."""
        busy = {row["worker_pid"] for row in self.status()["models"]}
        workers = self.titled("nnburst_server.worker")
        return [worker for worker in workers if worker.pid not in busy]

    def await_rest(self):
        """Returns once no worker is starting or exiting, and surplus ones have gone."""

        def is_at_rest():
            with suppress(psutil.Error):
                spares = self.spares()
                is_settled = len(spares) <= 1 and all(spare.num_threads() > 1 for spare in spares)
                # An exiting worker, such as the one that probed the devices, has no command line.
                children = psutil.Process(self.process.pid).children()
                return is_settled and all(child.cmdline() for child in children)

        eventually(is_at_rest)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def stop(self):
        if self.process.poll() is None:
            self.process.send_signal(signal.SIGCONT)
            self.process.terminate()
        try:
            return self.process.wait(PATIENCE)
        except subprocess.TimeoutExpired:
            self.kill()
            raise

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()


def cli(*arguments, **keywords):
    command = [*NNBURST, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=2 * PATIENCE, **keywords)


# From Python 3.12, on a script's own os.fork() while any thread, such as gRPC's, exists.
_FORK_WARNING = "-Wignore:This process:DeprecationWarning"
_PRELUDE = "import os, sys, numpy as np, nnburst\n"


@contextmanager
def client(source, *arguments, prefix=()):
    """Runs a script with pipes, and kills it at the end if it still runs."""
    command = [*prefix, sys.executable, _FORK_WARNING, "-uc", _PRELUDE + textwrap.dedent(source)]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([*command, *map(str, arguments)], text=True, cwd=ROOT, **pipes) as child:
        try:
            yield child
        except BaseException as error:
            error.add_note(f"The script's status is {child.poll()}. {_unread(child.stderr)}")
            raise
        finally:
            child.kill()


def _unread(pipe):
    """Without waiting, since the script's children may hold the pipe open."""
    with suppress(BlockingIOError, ValueError):
        os.set_blocking(pipe.fileno(), False)
        return os.read(pipe.fileno(), 1 << 16).decode(errors="replace")
    return ""


def finish(child):
    """A script's output. It must succeed with nothing on stderr."""
    output, complaints = child.communicate(timeout=3 * PATIENCE)
    assert (child.returncode, complaints) == (0, ""), complaints
    return output


def run_client(source, *arguments, **keywords):
    with client(source, *arguments, **keywords) as child:
        return finish(child)


@contextmanager
def suspended(process):
    def have_all_threads_stopped():
        threads = (thread.id for thread in process.threads())
        states = of_living(lambda thread: psutil.Process(thread).status(), threads)
        return set(states.values()) == {psutil.STATUS_STOPPED}

    process = psutil.Process(process.pid)
    process.suspend()
    eventually(have_all_threads_stopped)
    try:
        yield
    finally:
        with suppress(psutil.NoSuchProcess):
            process.resume()


def is_gone(process):
    try:
        # A zombie's other threads may still hold its descriptors.
        return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1
    except psutil.NoSuchProcess:
        return True


def of_living(look, things):
    """By process, thread or path, what `look` gives. It leaves out those that go meanwhile."""
    found = {}
    for thing in things:
        with suppress(psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError):
            found[thing] = look(thing)
    return found


def descriptors(process):
    """What each descriptor leads to, by its path in /proc."""
    return of_living(os.readlink, Path(f"/proc/{process.pid}/fd").iterdir())


def affinities(process):
    return list(of_living(os.sched_getaffinity, (t.id for t in process.threads())).values())


def kill(process):
    process.kill()
    eventually(lambda: is_gone(process))


def cpu_seconds(pid):
    """From the process's own CPU clock, since /proc counts in steps of 10 ms."""
    return time.clock_gettime(~pid << 3 | 2)


def shm_entries():
    return {name for name in os.listdir("/dev/shm") if name.startswith("nnburst-")}


def mapped_pools(process):
    maps = Path(f"/proc/{process.pid}/maps").read_text()
    return set(re.findall(r"/dev/shm/(\S+)", maps))


def entries_of(process):
    """What lies in /dev/shm under the lock that a process holds."""
    locks = tuple(
        os.path.basename(file.path)
        for file in psutil.Process(process.pid).open_files()
        if file.path.startswith("/dev/shm/nnburst-") and file.path.count("-") == 1
    )
    return {name for name in shm_entries() if name.startswith(locks)}


def own_shm_entries(*others):
    """The entries of this process and of `others`, since tests run side by side."""
    return set().union(*map(entries_of, (psutil.Process(), *others)))
