"""Request and response in iceoryx2's shared memory, found by busy polling or told by events.

The engine reads and writes the loaned samples in place. A client fills each sample only the first
time that it is lent, so that like a bound call it copies nothing.
"""

import ctypes
import time
from pathlib import Path

import iceoryx2 as iox
import numpy as np

from .common import session

_HEAD = 64  # Holds the client's number and the count of floats.
_MOST_CLIENTS = 72
_SPIN_SECONDS = 0.005
_Bytes = iox.Slice[ctypes.c_uint8]
_GROWING = iox.AllocationStrategy.PowerOfTwo


class _Ports:
    def __init__(self, folder, polls):
        iox.set_log_level(iox.LogLevel.Error)
        config = iox.config.default()
        config.global_cfg.root_path = iox.Path.new(f"{folder}/iceoryx")
        config.global_cfg.prefix = iox.FileName.new(prefix(folder))
        builder = iox.NodeBuilder.new().signal_handling_mode(iox.SignalHandlingMode.Disabled)
        self.node = builder.config(config).create(iox.ServiceType.Ipc)
        self.service = (
            self._named(f"relu{polls}")
            .request_response(_Bytes, _Bytes)
            .request_payload_alignment(iox.Alignment.new(_HEAD))
            .response_payload_alignment(iox.Alignment.new(_HEAD))
            .max_active_requests_per_client(2)
            .max_servers(1)
            .max_clients(_MOST_CLIENTS)
            .max_nodes(_MOST_CLIENTS)
            .open_or_create()
        )

    def event(self, name):
        builder = self._named(name).event().max_notifiers(_MOST_CLIENTS)
        return builder.max_nodes(_MOST_CLIENTS).open_or_create()

    def _named(self, name):
        return self.node.service_builder(iox.ServiceName.new(name))


def prefix(folder):
    """Of its entries in /dev/shm, which a killed process leaves behind."""
    return f"iox_{Path(folder).name}_"


def _floats(address, count):
    return np.ctypeslib.as_array((ctypes.c_float * count).from_address(address))


def serve(folder, polls):
    engine, ports, bindings, notifiers = session(folder), _Ports(folder, polls), {}, {}
    server = ports.service.server_builder().allocation_strategy(_GROWING).create()
    listener = ports.event("requests").listener_builder().create() if not polls else None
    print("ready", flush=True)
    served_at = 0
    while True:
        if (request := server.receive()) is None:
            if listener:
                listener.blocking_wait()
            elif time.monotonic() > served_at + _SPIN_SECONDS:  # Spares the others' turns.
                time.sleep(0.001)
            continue
        number, count = (ctypes.c_int64 * 2).from_address(source := request.payload_ptr)
        response = request.loan_slice_uninit(4 * count)
        if not (binding := bindings.get(key := (source, response.payload_ptr, count))):
            binding = bindings[key] = engine.io_binding()
            binding.bind_input("x", "cpu", 0, np.float32, [count], source + _HEAD)
            binding.bind_output("y", "cpu", 0, np.float32, [count], response.payload_ptr)
        engine.run_with_iobinding(binding)
        response.assume_init().send()
        request.delete()
        if listener:
            if number not in notifiers:
                notifiers[number] = ports.event(f"answers{number}").notifier_builder().create()
            notifiers[number].notify()
        served_at = time.monotonic()


def connect(folder, x, number, polls):
    ports, filled, views, held = _Ports(folder, polls), set(), {}, []
    client = ports.service.client_builder().initial_max_slice_len(_HEAD + x.nbytes).create()
    if not polls:
        notifier = ports.event("requests").notifier_builder().create()
        listener = ports.event(f"answers{number}").listener_builder().create()

    def run(ports=ports):
        held.clear()
        request = client.loan_slice_uninit(_HEAD + x.nbytes)
        if (address := request.payload_ptr) not in filled:
            (ctypes.c_int64 * 2).from_address(address)[:] = number, x.size
            _floats(address + _HEAD, x.size)[:] = x
            filled.add(address)
        pending = request.assume_init().send()
        if not polls:
            notifier.notify()
        while (response := pending.receive()) is None:
            if not polls:
                listener.blocking_wait()
        held.append(response)
        if (address := response.payload_ptr) not in views:
            views[address] = _floats(address, x.size)
        return views[address]

    return run
