"""A driver buffer, as a worker holds it."""

from nnburst_shared.contract.errors import GeneralFailureError
from nnburst_shared.contract.types import Array

from ... import control
from ...tensors import TensorHandle


class DriverBuffer:
    def __init__(self, command: control.AddBuffer, handle: TensorHandle, state: memoryview) -> None:
        self.token = command.token
        self.roles = command.roles
        self.handle = handle
        self._state = state

    def mark(self, is_initialised: bool) -> None:
        self._state[0] = is_initialised

    def check_initialised(self) -> None:
        if not self._state[0]:
            raise GeneralFailureError(f"driver buffer {self.token} has not been written")

    def write(self, array: Array) -> None:
        self.handle.write(array)
        self.handle.factory.finish()
        self.mark(True)
