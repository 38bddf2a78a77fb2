"""A workspace's room for the large GPU tensors of an object's calls."""

from typing import Any

from nnburst_shared.contract.errors import DeviceUnavailableError
from nnburst_shared.objects.gpu_rooms import GpuRoom, suits_room
from nnburst_shared.objects.nesting import replace_dense
from nnburst_shared.system.gpu_sharing import LEAST_BYTES, GpuMemory, aligned, create_memory


class RoomKeeper:
    def __init__(self) -> None:
        self.result_bytes = 0
        """Of the largest reply that has come through the host for lack of room."""
        self._memory: GpuMemory | None = None

    def room_for(self, arguments: object, gpu: int) -> GpuRoom | None:
        """None if the call is small, or there is no memory to share."""
        sizes = [self.result_bytes]

        def note(dense: Any) -> Any:
            sizes.append(aligned(dense.nbytes) * suits_room(dense))
            return dense

        replace_dense(arguments, note)
        if (needed := sum(sizes)) < LEAST_BYTES:
            return None
        if not (self._memory and self._memory.gpu == gpu and self._memory.size >= needed):
            try:  # Before the old is freed, since the worker could not map its address again.
                self._memory = create_memory(gpu, needed + needed // 8)
            except DeviceUnavailableError:
                self._memory = None
        return GpuRoom(self._memory) if self._memory else None

    def close(self) -> None:
        self._memory = None
