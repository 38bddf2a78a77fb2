"""Lets the daemon put this worker's GPU memory to sleep. native/gpu_tenants.c does the work."""

import ctypes
import mmap
import os
import socket
import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ctypes import c_int, c_void_p

from nnburst_shared.contract.errors import ResourceExhaustedError
from nnburst_shared.system import memfd

from .. import native
from ..native import gpu_ledger
from ..native.gpu_ledger import AWAKE_ON_GPU, ORDER_TO_SLEEP, TENANTS, Ledger
from ..statistics.counters import Counters

_LINK_MAP = 2  # RTLD_DI_LINKMAP
_ledger: Ledger | None = None
_spare_numbers: list[int] = []
_lock = threading.Lock()
_entered = threading.local()
of_worker: "Tenant | None" = None
"""It has all that no other tenant has. None unless PyTorch is imported, and may have a GPU."""


class Tenant:
    def __init__(self, ledger: Ledger, number: int) -> None:
        self.number = number
        self._row = row = ledger.tenants[number]
        self.address = ctypes.addressof(row)
        self._earlier = row.sleeps, row.wakes
        self._library = native.library()
        self._wake_and_enter = ctypes.CFUNCTYPE(c_int, c_void_p)(
            native.address_of("wake_and_enter")
        )

    @property
    def is_to_sleep(self) -> bool:
        """If so, work that is under way should end, and no more should begin."""
        return bool(self._row.order == ORDER_TO_SLEEP)

    @property
    def is_asleep(self) -> bool:
        return bool(self._row.state != AWAKE_ON_GPU)

    @property
    def has_memory(self) -> bool:
        return any(self._row.bytes)

    @property
    def refusal(self) -> str:
        """The figures, if the daemon has refused its latest request."""
        return str(self._row.refusal.decode())

    def enter(self) -> None:
        """Wakes it, and keeps it awake until this thread's `leave`. Its allocations are its own."""
        if self._library.enter_if_awake(self.address):
            return
        if status := self._wake_and_enter(self.address):
            reason = self.refusal or f"CUDA gave the error {status}"
            raise ResourceExhaustedError(f"the model cannot wake: {reason}")

    def leave(self) -> None:
        self._library.leave_tenant(self.address)

    def count_in(self, counters: Counters) -> None:
        row = self._row
        counters.can_sleep, counters.is_asleep = True, self.is_asleep
        counters.gpu_bytes = 0 if counters.is_asleep else sum(row.bytes)
        counters.sleeps, counters.wakes = (
            row.sleeps - self._earlier[0],
            row.wakes - self._earlier[1],
        )


def new_tenant() -> Tenant | None:
    """For a model file. Its number, and any memory that is left, go on to a later one."""
    with _lock:
        if not (_ledger and of_worker) or not (_spare_numbers or _ledger.count < TENANTS):
            return None
        if not _spare_numbers:
            _spare_numbers.append(_ledger.count)
            _ledger.count += 1
        tenant = Tenant(_ledger, _spare_numbers.pop())
    weakref.finalize(tenant, _spare_numbers.append, tenant.number)
    return tenant


@contextmanager
def awake(tenant: Tenant | None) -> Iterator[None]:
    """It may be nested."""
    if not tenant or getattr(_entered, "tenant", None):
        yield
        return
    tenant.enter()
    _entered.tenant = tenant
    try:
        yield
    finally:
        _entered.tenant = None
        tenant.leave()


def refusal_behind(error: BaseException) -> str:
    """The daemon's figures, if they are why PyTorch has raised this."""
    tenant = getattr(_entered, "tenant", None) or of_worker
    if not (tenant and tenant.refusal):
        return ""
    causes: list[BaseException | None] = [error, error.__cause__, error.__context__]
    is_cause = any(isinstance(e, RuntimeError) and "out of memory" in str(e) for e in causes)
    return tenant.refusal if is_cause else ""


class ImportWatch:
    """For `sys.meta_path`. It finds no module, but steps in before PyTorch can have used a GPU."""

    def __init__(self, worker_socket: str) -> None:
        self._path = gpu_ledger.socket_beside(worker_socket)

    def find_spec(self, name: str, *_: object) -> None:
        if name == "torch.cuda" and not _ledger and native.path():
            with suppress(OSError):  # It is no CUDA build, or there is no driver.
                pytorch = ctypes.CDLL("libc10_cuda.so", os.RTLD_NOLOAD)
                _manage(pytorch._handle, ctypes.CDLL("libcuda.so.1")._handle, self._path)


def watch_for_pytorch(worker_socket: str) -> None:
    sys.meta_path.insert(0, ImportWatch(worker_socket))


def _manage(pytorch: int, driver: int, path: str) -> None:
    global _ledger, of_worker
    loader, link_map = ctypes.CDLL(None), c_void_p()
    loader.dlinfo(c_void_p(pytorch), _LINK_MAP, ctypes.byref(link_map))
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as daemon:
        daemon.connect(path)
        descriptor = memfd.create("nnburst-gpu-ledger")
        try:
            memfd.fix_size(descriptor, size := ctypes.sizeof(Ledger))
            (ledger := Ledger.from_buffer(mmap.mmap(descriptor, size))).count = 1
            socket.send_fds(daemon, [b"\0"], [descriptor])
        finally:
            os.close(descriptor)
        _ledger, doorbell = ledger, daemon.detach()
    given = pytorch, link_map, driver, native.address_of(loader.dlsym), ctypes.addressof(ledger)
    if native.library().manage_gpu_memory(*given, doorbell):
        obey = ctypes.CFUNCTYPE(None)(native.address_of("obey_gpu_orders"))
        threading.Thread(target=obey, name="nnburst", daemon=True).start()
        of_worker = Tenant(ledger, 0)
