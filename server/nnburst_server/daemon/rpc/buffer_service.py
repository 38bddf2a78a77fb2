"""IBuffer."""

from grpc import ServicerContext

from nnburst_shared.contract import wire
from nnburst_shared.contract.types import Pool
from nnburst_shared.proto import hal_pb2 as pb

from ..clients.buffers import BufferHandle
from .object_service import ObjectService


class BufferService(ObjectService):
    def copyFrom(self, request: pb.CopyRequest, context: ServicerContext) -> pb.StatusReply:
        return self._copy(request, inward=True)

    def copyTo(self, request: pb.CopyRequest, context: ServicerContext) -> pb.StatusReply:
        return self._copy(request, inward=False)

    def _copy(self, request: pb.CopyRequest, inward: bool) -> pb.StatusReply:
        pool = Pool(request.memory.name, request.memory.size)
        dimensions = wire.decode_shape(request)
        with self._driver.sessions.get(request.buffer.session) as session:
            buffer = session.get(request.buffer.id, BufferHandle)
            buffer.copy(pool, inward, dimensions, self._driver.hang_timeout)
        return pb.StatusReply()
