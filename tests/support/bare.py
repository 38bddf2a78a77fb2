"""A client that has only the generated stubs."""

import itertools

import grpc

from nnburst_shared.proto import hal_pb2 as pb
from nnburst_shared.proto import hal_pb2_grpc as stubs


class BareClient:
    def __init__(self, address, lease_ns=None):
        self.channel = grpc.insecure_channel(address, [("grpc.use_local_subchannel_pool", 1)])
        self.driver = stubs.IDriverStub(self.channel)
        self.device = stubs.IDeviceStub(self.channel)
        self.prepared_model = stubs.IPreparedModelStub(self.channel)
        self.burst = stubs.IBurstStub(self.channel)
        self.opened = self.driver.openSession(pb.OpenSessionRequest(lease_ns=lease_ns))
        self.cpu = pb.DeviceRef(session=self.opened.session, name="cpu")
        self._ids = itertools.count(1)

    def reference(self, object_id=None):
        return pb.ObjectRef(session=self.opened.session, id=object_id or next(self._ids))

    def prepare(self, path):
        reference, model = self.reference(), pb.Model(file=pb.ModelFile(path=bytes(path)))
        request = pb.PrepareModelRequest(device=self.cpu, id=reference.id, model=model)
        assert self.device.prepareModel(request).status.code == pb.NONE
        return reference

    def configure(self, prepared, channel=False):
        reference = self.reference()
        request = pb.ConfigureBurstRequest(
            prepared_model=prepared, id=reference.id, channel=channel
        )
        reply = self.prepared_model.configureExecutionBurst(request)
        assert reply.status.code == pb.NONE
        return reference, reply

    def __enter__(self):
        return self

    def __exit__(self, *_):
        try:
            self.driver.closeSession(pb.SessionRef(session=self.opened.session))
        except grpc.RpcError as error:
            assert error.code() == grpc.StatusCode.UNAVAILABLE
        self.channel.close()


def relu_request(memory):
    """64 floats in at offset 0, and out at 256."""
    return pb.Request(
        inputs=[pb.RequestArgument(location=pb.DataLocation(offset=0, length=256))],
        outputs=[pb.RequestArgument(location=pb.DataLocation(offset=256, length=256))],
        pools=[pb.RequestMemoryPool(pool=pb.Memory(name=memory.name, size=memory.size))],
    )
