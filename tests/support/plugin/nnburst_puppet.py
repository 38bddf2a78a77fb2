"""A backend that crashes, waits or fails when told to. See tests/support/puppet.py."""

import ctypes
import json
import resource
import socket
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from nnburst_server.backends import Backend, Binding, DeviceInfo, Program
from nnburst_shared.contract.errors import InvalidArgumentError
from nnburst_shared.contract.types import DeviceType, Interface, TensorSpec

MARK = b"PUPPET"
CRASH, HOLD, HOLD_UNCANCELLABLY, FAIL, FREEZE = -1, -2, -3, -4, -5
FLOAT = np.dtype("float32")


def segfault():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)


def wait_at(gate, peer):
    peer.connect(gate)
    peer.recv(1)


class PuppetBackend(Backend):
    def devices(self):
        return [
            DeviceInfo("cpu", DeviceType.CPU, extensions=("org.example.puppet",)),
            DeviceInfo("puppet-gpu", DeviceType.GPU),
        ]

    def supports(self, head):
        return head.startswith(MARK)

    def prepare(self, file, device, options, environment):
        script = json.loads(Path(file.path).read_bytes()[len(MARK) :])
        with open(script["loads"], "a") as loads:
            print("load", file=loads)
        if script["on_prepare"] == "crash":
            segfault()
        if script["on_prepare"] == "hold":
            with socket.socket(socket.AF_UNIX) as peer:
                wait_at(script["gate"], peer)
        return (ScalingProgram if script.get("scales") else PuppetProgram)(script, options)


class PuppetProgram(Program):
    interface = Interface(
        (TensorSpec("x", FLOAT, (4,)),),
        (TensorSpec("y", FLOAT, (4,)), TensorSpec("seen", np.dtype("uint8"), (-1,))),
    )

    def __init__(self, script, options):
        self.script, self.options = script, options
        self.total = np.zeros(4, FLOAT)
        self.interface = self.interface._replace(is_stateful=script["sums"])
        if script["has_rows"]:
            rows = [replace(spec, shape=(-1, -1)) for spec in self.interface.outputs[:1]]
            self.interface = Interface((replace(rows[0], name="x"),), tuple(rows))

    def with_own_state(self):
        return PuppetProgram(self.script, self.options)

    def bind(self, inputs, outputs, config):
        time.sleep(self.script["bind_seconds"])
        seen = {
            "hints": [[token, value.decode()] for token, value in config.hints],
            "prefixes": config.extension_name_to_prefix,
            "loop_timeout": config.loop_timeout,
            "compilation_hints": [[token, value.decode()] for token, value in self.options.hints],
            "threads": self.options.threads,
        }
        return PuppetBinding(self, inputs["x"].array, list(outputs), json.dumps(seen))


class ScalingProgram(PuppetProgram):
    """Its y is `first * x + second`, and it takes those weights in place, as a GPU's does."""

    updates_in_place = True

    def __init__(self, script, options, weights=None):
        super().__init__(script, options)
        self.weights = weights or {"first": 1.0, "second": 0.0}

    def with_weights(self, weights, environment):
        return ScalingProgram(self.script, self.options, self.weights | self._checked(weights))

    def stage_weights(self, file):
        staged = self._checked(file.arrays())

        def put_in_place(version):
            for name, value in staged.items():
                if value == CRASH:
                    segfault()
                self.weights[name] = value
                time.sleep(0.001)

        return put_in_place

    def bind(self, inputs, outputs, config):
        binding = super().bind(inputs, outputs, config)
        run, weights = binding.run, self.weights
        binding.run = lambda: [(run()[0] - 1) * weights["first"] + weights["second"]]
        return binding

    def _checked(self, weights):
        if unknown := weights.keys() - self.weights.keys():
            raise InvalidArgumentError(f"the model has no weight {min(unknown)!r}")
        return {name: float(array.flat[0]) for name, array in weights.items()}


class PuppetBinding(Binding):
    def __init__(self, program, x, wanted, seen):
        self.script, self.total, self.x, self.wanted = program.script, program.total, x, wanted
        self.was_cancelled = False
        self.seen = np.frombuffer(seen.encode(), np.uint8)
        self.cancellable = None

    def run(self):
        assert not self.was_cancelled, "a cancelled binding ran again"
        x = self.x.copy()
        command = x[..., 0].min()
        if command == CRASH:
            segfault()
        elif command == FAIL:
            raise RuntimeError("the puppet was told to fail")
        elif command == FREEZE:
            ctypes.PyDLL(None).sleep(1000)  # Holds the GIL.
        elif command in (HOLD, HOLD_UNCANCELLABLY):
            with socket.socket(socket.AF_UNIX) as peer:
                self.cancellable = peer if command == HOLD else None
                wait_at(self.script["gate"], peer)
        time.sleep(self.script["run_seconds"])
        self.total += self.x if self.script["sums"] else 0
        results = {"y": self.total.copy() if self.script["sums"] else x + 1, "seen": self.seen}
        return [results[name] for name in self.wanted]

    def cancel(self):
        self.was_cancelled = True
        if self.cancellable:
            with suppress(OSError):
                self.cancellable.shutdown(socket.SHUT_RDWR)
