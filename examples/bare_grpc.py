"""IBurst with nothing but the stubs that protoc generates, and POSIX shared memory.

python -m grpc_tools.protoc -Iproto --python_out=examples --grpc_python_out=examples hal.proto
nnburst serve examples/digits.onnx --address unix:/tmp/nnburst.sock &
python examples/bare_grpc.py unix:/tmp/nnburst.sock
"""

import struct
import sys
from multiprocessing.shared_memory import SharedMemory

import grpc
import hal_pb2 as pb
import hal_pb2_grpc as stubs

SEVEN = [1, 1, 1, 0, 0, 1, 0, 1, 0, 0, 1, 0, 0, 1, 0]


def checked(reply):
    if reply.status.code != pb.NONE:
        sys.exit(reply.status.message)
    return reply


channel = grpc.insecure_channel(sys.argv[1])
driver = stubs.IDriverStub(channel)
session = checked(driver.openSession(pb.OpenSessionRequest())).session
prepared, burst = (pb.ObjectRef(session=session, id=number) for number in (1, 2))
memory = SharedMemory(create=True, size=128)
try:
    cpu, model = pb.DeviceRef(session=session, name="cpu"), pb.ModelFile(served_name="digits")
    prepare = pb.PrepareModelRequest(device=cpu, id=prepared.id, model=pb.Model(file=model))
    checked(stubs.IDeviceStub(channel).prepareModel(prepare))
    configure = pb.ConfigureBurstRequest(prepared_model=prepared, id=burst.id)
    checked(stubs.IPreparedModelStub(channel).configureExecutionBurst(configure))

    struct.pack_into("<15f", memory.buf, 0, *SEVEN)
    request = pb.Request(
        inputs=[{"location": {"offset": 0, "length": 60}, "dimensions": {"extents": [1, 5, 3]}}],
        outputs=[{"location": {"offset": 64, "length": 40}}],
        pools=[{"pool": {"name": memory.name, "size": memory.size}}],
    )
    execute = pb.BurstExecuteRequest(burst=burst, request=request, memory_identifier_tokens=[0])
    checked(stubs.IBurstStub(channel).executeSynchronously(execute))
    scores = struct.unpack_from("<10f", memory.buf, 64)
    print("the model reads", scores.index(max(scores)))
finally:
    driver.closeSession(pb.SessionRef(session=session))
    memory.close()
    memory.unlink()
