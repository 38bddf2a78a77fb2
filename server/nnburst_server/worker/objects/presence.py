"""Keeps an object's GPU memory awake while anybody has a call or a stream on it."""

from contextlib import suppress

from nnburst_shared.contract.errors import ResourceExhaustedError

from ...backends import gpu_memory


class Presence:
    """For the main thread."""

    def __init__(self) -> None:
        self._holds = 0
        self._entered: gpu_memory.Tenant | None = None

    @property
    def is_ending(self) -> bool:
        """Whether new calls must wait, so that the object can go to sleep."""
        return bool(self._entered and self._entered.is_to_sleep)

    def hold(self) -> None:
        """The first waits until the object is awake."""
        self._holds += 1
        if self._holds == 1 and (tenant := gpu_memory.of_worker):
            with suppress(ResourceExhaustedError):  # The call meets this again if it uses the GPU.
                tenant.enter()
                self._entered = tenant

    def try_hold(self) -> bool:
        """False if it would have to wait."""
        if (tenant := gpu_memory.of_worker) and (tenant.is_to_sleep or tenant.is_asleep):
            return False
        self.hold()
        return True

    def release(self) -> None:
        self._holds -= 1
        if not self._holds and (tenant := self._entered):
            self._entered = None
            tenant.leave()
