"""The Open Inference Protocol, with NVIDIA's unmodified client, in one process with nnburst."""

import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException

import nnburst
from nnburst import hal
from tests.support import onnx_models as models
from tests.support import real_models, sequence_models
from tests.support.drivers import Driver, kill, mapped_pools
from tests.support.needs import need, need_module
from tests.support.open_inference import infer, tensor
from tests.support.puppet import CRASH, HOLD, vector
from tests.support.waiting import PATIENCE, eventually

X = np.arange(-2, 4, dtype=np.float32)
DTYPES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 object"
SERVING = health_pb2.HealthCheckResponse.SERVING


@pytest.fixture(scope="module")
def served():
    pairs = {f"x_{name}": name for name in DTYPES.split()}
    every = models.build(
        [models.node("Identity", [name], [f"y{name[1:]}"]) for name in pairs],
        [models.value(name, ["n"], dtype) for name, dtype in pairs.items()],
        [models.value(f"y{name[1:]}", ["n"], dtype) for name, dtype in pairs.items()],
    )
    graphs = {"relu": models.relu(["n"]), "counting": models.counting(), "every": every}
    with tempfile.TemporaryDirectory() as folder:
        paths = [models.save(graph, Path(folder, f"{name}.onnx")) for name, graph in graphs.items()]
        with Driver(folder, *paths) as own:
            yield own


@pytest.fixture
def client(served):
    with closing(triton.InferenceServerClient(served.address)) as client:
        yield client
        client.unregister_system_shared_memory()


def test_health_metadata_and_index(client):
    eventually(client.is_server_ready)
    assert client.is_server_live() and client.is_model_ready("relu", "1")
    assert not client.is_model_ready("relu", "2") and not client.is_model_ready("other")
    assert "system_shared_memory" in client.get_server_metadata().extensions
    [x] = client.get_model_metadata("relu").inputs
    assert (x.name, x.datatype, x.shape) == ("x", "FP32", [-1])
    index = {model.name: model.state for model in client.get_model_repository_index().models}
    assert index == dict.fromkeys(["relu", "counting", "every"], "READY")
    client.unregister_cuda_shared_memory()


def test_every_datatype_and_the_same_model_as_nnburst_uses(client, served):
    arrays = {name: np.array([0, 1, 100]).astype(name) for name in DTYPES.split()}
    arrays["object"] = np.array([b"", b"a", "é".encode()], object)
    result = client.infer("every", [tensor(f"x_{n}", a) for n, a in arrays.items()], request_id="7")
    assert result.get_response().id == "7"
    for name, array in arrays.items():
        np.testing.assert_array_equal(result.as_numpy(f"y_{name}"), array, strict=True)
    with nnburst.load("relu", address=served.address) as model:
        before = served.model("relu")["executions"]
        np.testing.assert_array_equal(infer(client, "relu", X), model.run(X)["y"])
        assert served.model("relu")["executions"] == before + 2


def test_large_empty_growing_and_concurrent(client):
    for x in np.ones(5 << 20, np.float32), X[:0]:
        np.testing.assert_array_equal(infer(client, "relu", x), x)

    def count(n):
        wanted = [triton.InferRequestedOutput(name) for name in ("twice", "range")]
        result = client.infer("counting", [tensor("n", np.array(n))], outputs=wanted)
        assert [output.name for output in result.get_response().outputs] == ["twice", "range"]
        return result.as_numpy("range").tolist() == list(range(n))

    with ThreadPoolExecutor(8) as threads:
        assert all(threads.map(count, range(0, 20_000, 331)))


def test_typed_contents(served):
    request = service_pb2.ModelInferRequest(model_name="relu")
    request.inputs.add(name="x", datatype="FP32", shape=[2]).contents.fp32_contents.extend([-1, 2])
    with grpc.insecure_channel(served.address) as channel:
        [raw] = (
            service_pb2_grpc.GRPCInferenceServiceStub(channel)
            .ModelInfer(request)
            .raw_output_contents
        )
    assert np.frombuffer(raw, np.float32).tolist() == [0, 2]


def test_system_shared_memory(client, served):
    memory = hal.Memory(256)
    client.register_system_shared_memory("both", f"/{memory.name}", 128, offset=64)
    assert client.get_system_shared_memory_status().regions["both"].offset == 64
    memory.array(6, "float32", 64)[:] = X
    x, y = triton.InferInput("x", [6], "FP32"), triton.InferRequestedOutput("y")
    x.set_shared_memory("both", 24)
    y.set_shared_memory("both", 64, offset=32)
    assert client.infer("relu", [x], outputs=[y]).get_output("y").shape == [6]
    np.testing.assert_array_equal(memory.array(6, "float32", 96), X.clip(0))
    np.testing.assert_array_equal(client.infer("relu", [x]).as_numpy("y"), X.clip(0))
    counted, twice = triton.InferRequestedOutput("range"), triton.InferRequestedOutput("twice")
    counted.set_shared_memory("both", 32)
    assert (
        client.infer("counting", [tensor("n", np.array(4))], outputs=[counted, twice]).as_numpy(
            "twice"
        )
        == 8
    )
    with pytest.raises(InferenceServerException, match="needs 40 bytes of shared memory, not 32"):
        client.infer("counting", [tensor("n", np.array(5))], outputs=[counted])
    y.set_shared_memory("both", 64, offset=100)
    for attempt, message in [
        (lambda: client.infer("relu", [x], outputs=[y]), "do not lie within"),
        (lambda: client.register_system_shared_memory("both", memory.name, 8), "already"),
        (lambda: client.register_system_shared_memory("big", memory.name, 999), "has 256 bytes"),
        (lambda: client.register_system_shared_memory("up", "../x", 8), "no name of"),
    ]:
        with pytest.raises(InferenceServerException, match=message):
            attempt()
    client.unregister_system_shared_memory("both")
    eventually(lambda: memory.name not in mapped_pools(served.worker("relu")))
    with pytest.raises(InferenceServerException, match="no shared memory region"):
        client.infer("relu", [x])


def test_a_region_goes_with_its_segment(client, served, cleanup):
    segment = Path(f"/dev/shm/region-{os.getpid()}")
    cleanup.callback(segment.unlink, missing_ok=True)
    (x := triton.InferInput("x", [6], "FP32")).set_shared_memory("left", 24)
    for values in X, -X:  # A client dies, and its successor uses the same names.
        segment.write_bytes(values.tobytes())
        client.register_system_shared_memory("left", segment.name, 24)
        np.testing.assert_array_equal(client.infer("relu", [x]).as_numpy("y"), values.clip(0))
        assert segment.name in mapped_pools(served.worker("relu"))
        segment.unlink()
    eventually(lambda: segment.name not in mapped_pools(served.worker("relu")))
    assert "left" not in client.get_system_shared_memory_status().regions
    with pytest.raises(InferenceServerException, match="its segment is deleted"):
        client.infer("relu", [x])


@pytest.mark.parametrize(
    ("name", "inputs", "code", "message"),
    [
        ("other", [tensor("x", X)], "NOT_FOUND", "served: 'relu'"),
        ("relu", [tensor("z", X)], "INVALID_ARGUMENT", "no input 'z'; it has 'x'"),
        ("relu", [tensor("x", X.astype(int))], "INVALID_ARGUMENT", "expects FP32, got 'INT64'"),
        ("relu", [tensor("x", X[None])], "INVALID_ARGUMENT", "expects shape"),
        ("relu", [tensor("x", X).set_shape([7])], "INVALID_ARGUMENT", "takes 28 bytes"),
        ("relu", [tensor("x", X).set_shape([-1])], "INVALID_ARGUMENT", "cannot have the shape"),
        ("relu", [tensor("x", X)] * 2, "INVALID_ARGUMENT", "twice"),
        ("relu", [], "INVALID_ARGUMENT", "needs a value"),
    ],
)
def test_bad_requests(client, name, inputs, code, message):
    with pytest.raises(InferenceServerException, match=message) as caught:
        client.infer(name, inputs)
    assert code in caught.value.status()


def test_readiness_is_truthful_through_loading_failure_and_crashes(start_driver, puppet, folder):
    slow, good = puppet(on_prepare="hold"), puppet()
    own = start_driver(slow.path, good.path)
    with (
        closing(triton.InferenceServerClient(own.address)) as client,
        grpc.insecure_channel(own.address) as channel,
    ):
        health = health_pb2_grpc.HealthStub(channel)
        with slow.held():
            eventually(lambda: client.is_model_ready(good.name))
            assert client.is_server_live() and not client.is_server_ready()
            watch = health.Watch(health_pb2.HealthCheckRequest(service=slow.name))
            assert next(watch).status != SERVING
            assert health.Check(health_pb2.HealthCheckRequest()).status == SERVING
        assert next(watch).status == SERVING and client.is_server_ready()
        with pytest.raises(InferenceServerException, match="DEADLINE_EXCEEDED"):
            infer(client, good.name, HOLD, timeout=200_000)
        with good.held() as gate:
            assert gate.recv(1) == b""
        assert infer(client, good.name, vector(1))[0] == 2
        kill(own.worker(good.name))
        assert infer(client, good.name, vector(2))[0] == 3
        with pytest.raises(InferenceServerException, match="UNAVAILABLE"):
            infer(client, good.name, CRASH)
        assert infer(client, good.name, vector(3))[0] == 4
        assert own.stop() == 0 and [response.status != SERVING for response in watch] == [True]
    (broken := folder / "broken.onnx").write_bytes(b"no model")
    with closing(triton.InferenceServerClient(start_driver(broken).address)) as client:
        with pytest.raises(InferenceServerException, match=r"UNAVAILABLE.*not ready"):
            infer(client, "broken", X)
        [row] = eventually(
            lambda: [m for m in client.get_model_repository_index().models if m.reason]
        )
        assert row.state == "UNAVAILABLE" and not client.is_server_ready()


def test_each_sequence_has_its_own_state(start_driver):
    need_module("ai_edge_litert")
    need((path := real_models.MODELS / "hey_jarvis.tflite").exists(), path.name)
    own = start_driver(path)
    with (
        nnburst.load(path.stem, address=own.address) as model,
        closing(triton.InferenceServerClient(own.address)) as client,
    ):
        [spec], [output] = model.inputs, model.outputs
        frames = np.random.default_rng(0).integers(-128, 127, (40, *spec.shape)).astype(spec.dtype)
        expected = [model.run(frame)[output.name].tolist() for frame in frames]
        found = {1: [], "other": []}
        for n, frame in enumerate(frames):
            for sequence, answers in found.items():
                place = {"sequence_id": sequence, "sequence_start": n == 0, "sequence_end": n == 39}
                result = client.infer(path.stem, [tensor(spec.name, frame)], **place)
                answers.append(result.as_numpy(output.name).tolist())
        assert list(found.values()) == [expected] * 2
        for place, message in ({}, "needs a sequence_id"), ({"sequence_id": 1}, "sequence_start"):
            with pytest.raises(InferenceServerException, match=message):
                client.infer(path.stem, [tensor(spec.name, frames[0])], **place)


def test_sequences_keep_the_outputs_that_serve_names_as_state(start_driver, saved):
    path, x = saved(sequence_models.running_sum()), np.ones((1, 3), np.float32)
    own = start_driver(path, "--state", "next_*=*")
    with closing(triton.InferenceServerClient(own.address)) as client:
        described = client.get_model_metadata(path.stem)
        assert [tensor.name for tensor in (*described.inputs, *described.outputs)] == ["x", "y"]
        steps = (1, True), (2, True), (1, False), (1, False), (2, False), (1, True)
        totals = [
            infer(client, path.stem, x, sequence_id=sequence, sequence_start=starts)[0, 0]
            for sequence, starts in steps
        ]
        assert totals == [1, 1, 2, 3, 2, 1]
        result = client.infer(path.stem, [tensor("x", x)], sequence_id=2)
        assert [output.name for output in result.get_response().outputs] == ["y"]


def test_reflection_describes_every_service(served):
    with grpc.insecure_channel(served.address) as channel:
        channel_ready = grpc.channel_ready_future(channel)
        channel_ready.result(PATIENCE)
        database = ProtoReflectionDescriptorDatabase(channel)
        names = list(database.get_services())
        assert {
            "nnburst.hal.IBurst",
            "inference.GRPCInferenceService",
            "grpc.health.v1.Health",
        } < set(names)
        assert all(database.FindFileContainingSymbol(name).service for name in names)
