"""The peers, and starting their servers."""

import subprocess
import sys
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path

IN_PROCESS, BOUND, TRITON = "in-process", "nnburst, bound", "Triton, shared memory"
POLLING_ICEORYX = "iceoryx2, polling"
PEERS = {
    IN_PROCESS: ("in_process", {}),
    BOUND: ("ours", {}),
    "nnburst, copying": ("ours", {"bound": False}),
    "nnburst, gRPC": ("ours", {"transport": "grpc"}),
    POLLING_ICEORYX: ("iceoryx", {"polls": True}),
    "iceoryx2, events": ("iceoryx", {"polls": False}),
    "multiprocessing.Pipe": ("pipe", {}),
    "ZeroMQ": ("zeromq", {}),
    TRITON: ("triton", {}),
}


def call(peer, function, *arguments):
    module, keywords = PEERS[peer]
    return getattr(import_module(f"{__package__}.{module}"), function)(*arguments, **keywords)


def start(*arguments):
    command = [sys.executable, "-m", f"{__package__}.process", *map(str, arguments)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, cwd=Path(__file__).parents[2], **pipes)


@contextmanager
def server(peer, folder):
    """Gives a function that lists the server's processes."""
    import psutil

    from tests.support.drivers import Driver

    if PEERS[peer][0] == "in_process":
        yield list
    elif PEERS[peer][0] == "ours":
        with Driver(folder) as driver:
            yield driver.processes
    else:
        with start("serve", peer, folder) as process:
            children = psutil.Process(process.pid).children
            try:
                assert process.stdout.readline() == "ready\n"
                # Triton's Python parent is only its launcher.
                yield lambda: children(recursive=True) or [psutil.Process(process.pid)]
            finally:
                for own in *children(recursive=True), process:
                    with suppress(psutil.NoSuchProcess):
                        own.kill()
                process.wait()
                Path(folder, "pipe").unlink(missing_ok=True)
                for entry in Path("/dev/shm").glob(f"*_{Path(folder).name}_*"):
                    entry.unlink()
