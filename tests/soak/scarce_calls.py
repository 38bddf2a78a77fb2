"""Calls on more objects than fit in the driver's memory, or on its GPU."""

from .objects import BALLAST_MB, GPU_MB
from .tally import EVENTS
from .workload import Workload

HEAVY = tuple(f"heavy{number}" for number in range(4))
MEMORY_MB = len(HEAVY) * BALLAST_MB + 10
"""The ballast alone nearly fills it, so all of the objects never fit."""
REGISTERS = tuple(f"register{number}" for number in range(3))
GPU_MEMORY_MB = 3 * 4 + 2 * GPU_MB + 5
"""Three contexts, and the weights of two objects."""


class Unloaded(Workload):
    event = "found their object built again"
    pause = 1.5

    def connect(self):
        self.built_at = {}
        return [
            self.share("Heavy", name, args=[value], stateful=False)
            for value, name in enumerate(HEAVY)
        ]

    def call(self, objects):
        value = self.chance.randrange(len(objects))
        for _ in self.a_while(20):
            found, built_at = objects[value].add(number := self.unique())
            self.tally.check(found, number + value)
            self.tally.add(EVENTS, self.built_at.get(value, built_at) != built_at)
            self.built_at[value] = built_at


class GpuTurns(Workload):
    """Sleep loses nothing, and a crash loses nothing unless the caller is told."""

    seconds, pause = 0.02, 0.5

    def connect(self):
        self.written = {}
        return [self.share("Register", name) for name in REGISTERS]

    def call(self, registers):
        for at in self.chance.sample(range(len(registers)), len(registers)):
            for _ in self.a_while():
                # After an error, nobody knows what the register holds.
                expected, number = self.written.pop(at, None), self.unique()
                found = registers[at].swap(self.number, number)
                if expected is not None:
                    self.tally.check(found, {expected})
                self.written[at] = number
