"""A GPU of driver.c's, and objects that keep their state on it as PyTorch's would."""

import ctypes
import functools
import os
import socket
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np

HERE = Path(__file__).parent
MB = 1 << 20
CONTEXT = 4 * MB


def build(folder):
    compile_ = ["cc", "-shared", "-fPIC", "-o"]
    driver = folder / "libcuda.so.1"
    subprocess.run([*compile_, driver, "-Wl,-soname,libcuda.so.1", HERE / "driver.c"], check=True)
    # With a table of imports that is read-only, as some builds of PyTorch have.
    flags = "-Wl,-soname,libc10_cuda.so,-z,relro,-z,now", HERE / "allocator.c", driver
    subprocess.run([*compile_, folder / "libc10_cuda.so", *flags], check=True)
    (folder / "libnvidia-ml.so.1").symlink_to(driver)
    (folder / "pynvml.py").symlink_to(HERE / "pynvml.py")


class Gpu:
    def __init__(self, folder, megabytes):
        self.path, self.stall = folder / "gpu", folder / "stall"
        np.array([megabytes * MB] + [0] * 4095, np.int64).tofile(self.path)
        self._words = np.memmap(self.path, np.int64)

    @property
    def peak_megabytes(self):
        return int(self._words[1]) / MB

    def resize(self, megabytes):
        self._words[0] = megabytes * MB


@functools.cache
def _pytorch():
    library = ctypes.CDLL("libc10_cuda.so")
    for finder in sys.meta_path:
        if type(finder).__name__ == "ImportWatch":
            finder.find_spec("torch.cuda", None)
    return library


def _check(status):
    if status:
        raise RuntimeError("CUDA out of memory")


class Tensor:
    def __init__(self, megabytes, value):
        self.address = ctypes.c_void_p()
        _check(_pytorch().allocate(ctypes.byref(self.address), ctypes.c_size_t(megabytes * MB)))
        self._size = megabytes * MB
        self.array()[:] = value

    def array(self):
        _check(_pytorch().begin_operation())
        return np.frombuffer((ctypes.c_ubyte * self._size).from_address(self.address.value), "u1")

    def __del__(self):
        if self.address:
            _pytorch().release(self.address)


class Network:
    def __init__(self, value, megabytes=40, piece=10):
        self.weights = [Tensor(piece, value) for _ in range(megabytes // piece)]

    def read(self):
        """Its value, which every page must have, and its addresses."""
        (value,) = {int(v) for weight in self.weights for v in np.unique(weight.array()[::4096])}
        return value, [weight.address.value for weight in self.weights]

    def add(self):
        for weight in self.weights:
            weight.array()[::4096] += 1
        return self.read()[0]

    def scratch(self, megabytes):
        """Changes its state, and then needs more memory."""
        value = self.add()
        more = Tensor(megabytes, value)
        return value, int(more.array()[-1]), self.read()[0]

    def hold(self, gate, spins=False):
        """Waits within a call. A spinning thread may be in the middle of an operation."""
        pages = self.weights[0].array() if spins else None
        with socket.socket(socket.AF_UNIX) as peer:
            peer.connect(gate)
            peer.setblocking(not spins)
            while True:
                try:
                    peer.recv(1)
                    return self.read()[0]
                except BlockingIOError:
                    pages[::4096].sum()

    def add_later(self, gate):
        """On a thread of its own, after the call. It sends its value back."""

        def work():
            with socket.socket(socket.AF_UNIX) as peer:
                peer.connect(gate)
                peer.recv(1)
                peer.send(bytes([self.add()]))

        threading.Thread(target=work, daemon=True).start()

    def values(self, count):
        for _ in range(count):
            yield self.add()

    def ask(self, other):
        return other.read()[0] + self.read()[0]

    def forked(self):
        """A child's allocations are its own affair."""
        if not (child := os.fork()):
            os._exit(int(Tensor(1, 5).array()[0]))
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    def load_state_dict(self, state):
        for weight in self.weights:
            weight.array()[:] = state["value"]


class OtherEngine:
    """It takes GPU memory without asking."""

    def __init__(self, value, megabytes=40):
        self.value = value
        _check(ctypes.CDLL("libcuda.so.1").take(ctypes.c_int64(megabytes * MB)))

    def read(self):
        return self.value, os.getpid()
