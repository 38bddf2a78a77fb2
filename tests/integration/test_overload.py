"""Running out of something refuses the newcomer, and harms nobody else. All on loopback."""

import os
import queue
import resource
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPSConnection
from pathlib import Path
from urllib.request import urlopen

import grpc
import numpy as np
import psutil
import pytest
import tritonclient.grpc as triton
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc
from tritonclient.utils import InferenceServerException

import nnburst
from nnburst import hal
from nnburst_shared.contract import limits
from tests.support import onnx_models as models
from tests.support import sequence_models
from tests.support.drivers import client as script_client
from tests.support.drivers import kill, run_client
from tests.support.needs import need, own_shm
from tests.support.open_inference import infer, strict_loads, tensor
from tests.support.puppet import HOLD, vector
from tests.support.waiting import PATIENCE, eventually

pytestmark = pytest.mark.slow

ANY_PORT = "127.0.0.1:0"
PORTS = "--http", ANY_PORT, "--listen", ANY_PORT, "--metrics", ANY_PORT
X = np.ones((1, 3), np.float32)
OWN_CONNECTION = [("grpc.use_local_subchannel_pool", 1)]
REFUSAL = grpc.StatusCode.RESOURCE_EXHAUSTED


@pytest.fixture(autouse=True)
def many_descriptors():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    need(hard >= 16384, "a hard limit of 16,384 descriptors")
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


@pytest.fixture
def start(start_driver, saved):
    """A driver with every port, and the published names "add" and "sum"."""

    def start(*limits, flags=PORTS):
        own = start_driver(*flags, prefix=["prlimit", *limits] if limits else ())
        nnburst.publish("add", saved(models.add(1, ["n", 3])), address=own.address)
        state = {"next_total": "total"}
        nnburst.publish(
            "sum", saved(sequence_models.running_sum()), address=own.address, state=state
        )
        own.targets = {**own.status(), "unix": own.address}
        return own

    return start


def load(own, name="add"):
    return nnburst.load(name, address=own.address)


def triton_client(own, port):
    return closing(triton.InferenceServerClient(own.targets[port], channel_args=OWN_CONNECTION))


def get(connection, path):
    connection.request("GET", path)
    response = connection.getresponse()
    return response.status, strict_loads(response.read())


def get_anew(own, path):
    with closing(HTTPConnection(own.targets["http"], timeout=PATIENCE)) as connection:
        return get(connection, path)


def connect_silently(stack, own, port, count):
    family = socket.AF_UNIX if port == "unix" else socket.AF_INET
    host, _, number = own.targets[port].rpartition(":")
    for _ in range(count):
        peer = stack.enter_context(socket.socket(family))
        peer.connect(own.path if port == "unix" else (host, int(number)))


def succeeds(attempt):
    with suppress(nnburst.ResourceExhaustedError, InferenceServerException):
        attempt()
        return True


def assert_survives_a_crash(own, model):
    assert model.run(X)["y"][0, 0] == 2
    kill(own.worker("add"))
    assert model.run(X)["y"][0, 0] == 2


def assert_serves_newcomers(own):
    def call_locally():
        with load(own) as model:
            assert model.run(X)["y"][0, 0] == 2

    def call_over_grpc():
        with triton_client(own, "listen") as client:
            assert infer(client, "add", X)[0, 0] == 2

    eventually(lambda: succeeds(call_locally))
    eventually(lambda: succeeds(call_over_grpc))
    eventually(lambda: get_anew(own, "/v2/models/add")[0] == 200)
    with urlopen(f"http://{own.targets['metrics']}/metrics") as response:
        assert b"nnburst_clients" in response.read()
    assert "Traceback" not in own.log.read_text()


def test_other_hosts_cannot_use_up_the_descriptors(start):
    own = start("--nofile=1024")
    with (
        load(own) as model,
        triton_client(own, "listen") as client,
        closing(HTTPConnection(own.targets["http"])) as kept,
    ):
        assert client.is_server_live() and get(kept, "/v2")[0] == 200
        with ExitStack() as flood:
            for port in "http", "listen", "metrics":
                connect_silently(flood, own, port, 1044)
            for sequence in range(1, 257):
                infer(client, "sum", X, sequence_id=sequence, sequence_start=True)
            with pytest.raises(InferenceServerException, match=r"limit of 256.*ulimit -Hn"):
                infer(client, "sum", X, sequence_id=257, sequence_start=True)
            with ThreadPoolExecutor(200) as threads:
                assert all(threads.map(lambda _: infer(client, "add", X)[0, 0] == 2, range(400)))
            assert get(kept, "/v2")[0] == get_anew(own, "/v2/models/add")[0] == 200
            urlopen(f"http://{own.targets['metrics']}/metrics").close()
            for _ in range(50):
                assert flood.enter_context(load(own, "sum")).run(X)["y"][0, 0] == 1
            with triton_client(own, "unix") as local:
                assert infer(local, "sum", X, sequence_id=257, sequence_start=True)[0, 0] == 1
            assert_survives_a_crash(own, model)
        assert infer(client, "sum", X, sequence_id=1, sequence_end=True)[0, 0] == 2
        assert infer(client, "sum", X, sequence_id=258, sequence_start=True)[0, 0] == 1
    assert_serves_newcomers(own)


def test_a_full_http_port_says_so_and_answers_health_checks(start):
    own = start("--nofile=256")
    with ExitStack() as flood:
        kept = [
            flood.enter_context(closing(HTTPConnection(own.targets["http"]))) for _ in range(300)
        ]
        answers = [get(connection, "/v2") for connection in kept]
        assert [status for status, _ in answers] == [200] * 24 + [503] * 276
        assert "limit of 24 connections" in answers[-1][1]["error"]
        for path in "/v2/health/live", "/v2/health/ready", "/v2/models/add/ready":
            assert get_anew(own, path)[0] == 200
        assert get(kept[0], "/v2")[0] == 200
    assert_serves_newcomers(own)


def test_connections_that_never_shake_hands_give_way(start, secrets, folder):
    own = start("--nofile=256", flags=["--http", ANY_PORT, *secrets])
    trust = ssl.create_default_context(cafile=folder / "ca")
    with ExitStack() as flood, load(own) as model:
        connect_silently(flood, own, "http", 300)
        with closing(HTTPSConnection(own.targets["http"], context=trust)) as connection:
            connection.request("GET", "/v2", headers={"Authorization": "Bearer s3cret"})
            assert connection.getresponse().status == 200
        assert_survives_a_crash(own, model)
    assert "Traceback" not in own.log.read_text()


def test_too_many_local_clients(start):
    own = start("--nofile=256")
    with ExitStack() as crowd:
        loaded = []
        with pytest.raises(nnburst.ResourceExhaustedError, match="ulimit -Hn"):
            for _ in range(256):
                loaded.append(crowd.enter_context(load(own)))
        assert len(loaded) > 50 and get_anew(own, "/v2/health/live")[0] == 200
        for _ in range(2):
            assert all(model.run(X)["y"][0, 0] == 2 for model in loaded)
            kill(own.worker("add"))
    assert_serves_newcomers(own)


def test_too_many_connections_to_the_socket(start):
    own = start("--nofile=256")
    with ExitStack() as flood, load(own) as model:
        connect_silently(flood, own, "unix", 300)
        with pytest.raises(nnburst.ResourceExhaustedError, match="another connection"):
            load(own)
        assert model.run(X)["y"][0, 0] == 2
        kill(psutil.Process(own.targets["models"][0]["worker_pid"]))
        assert model.run(X)["y"][0, 0] == 2
    assert_serves_newcomers(own)


def test_too_many_bursts(start, transport):
    def answers(call):
        call.inputs["x"][:], call.outputs["y"][:] = X, 0
        call.run()
        return call.outputs["y"][0, 0] == 2

    own = start("--nofile=256")
    with nnburst.load("add", address=own.address, transport=transport) as model:
        worker, calls = own.worker("add"), []
        with ExitStack() as crowd:
            with pytest.raises(nnburst.ResourceExhaustedError, match="ulimit -Hn"):
                for _ in range(256):
                    call = crowd.enter_context(model.bind({"x": X.shape}))
                    assert answers(call)
                    calls.append(call)
            assert len(calls) > 100 and all(map(answers, calls)) and own.worker("add") == worker
            kill(worker)
            assert all(map(answers, calls))
    assert_serves_newcomers(own)


def test_regions_need_no_descriptors(start):
    own = start("--nofile=256")
    with triton_client(own, "unix") as client:
        memories = [hal.Memory(12) for _ in range(300)]
        for number, memory in enumerate(memories):
            memory.array(3, "float32")[:] = number
            client.register_system_shared_memory(str(number), memory.name, 12)
            x = triton.InferInput("x", [1, 3], "FP32").set_shared_memory(str(number), 12)
            assert client.infer("add", [x]).as_numpy("y")[0, 0] == number + 1


@contextmanager
def lowered(process, kind, limit):
    before = process.rlimit(kind)
    process.rlimit(kind, (limit, before[1]))
    yield
    process.rlimit(kind, before)


def test_the_driver_outlives_having_no_descriptor_at_all(start):
    own = start()
    with load(own) as model, ExitStack() as flood:
        assert model.run(X)["y"][0, 0] == 2
        with lowered(psutil.Process(own.process.pid), resource.RLIMIT_NOFILE, 3):
            for port in "http", "listen", "metrics", "unix":
                connect_silently(flood, own, port, 2)
            eventually(lambda: "housekeeping is put off" in own.log.read_text())
            assert model.run(X)["y"][0, 0] == 2
        with load(own) as other, lowered(own.worker("add"), resource.RLIMIT_NOFILE, 3):
            with pytest.raises(nnburst.ResourceExhaustedError, match="descriptors"):
                other.run(X)
            assert model.run(X)["y"][0, 0] == 2
        assert_serves_newcomers(own)


@contextmanager
def without_new_threads(process):
    """For a process whose stacks take a GiB each. Unlike `ulimit -u`, this binds root too."""
    with lowered(process, resource.RLIMIT_AS, process.memory_info().vms + (900 << 20)):
        yield


def only(message, silence):
    """The requests of a stream that stays open until `silence` gets an item."""
    yield message
    silence.put(silence.get())


class Stream:
    def __init__(self, stack, own, port):
        self.client, self._answers = stack.enter_context(triton_client(own, port)), queue.Queue()
        self.client.start_stream(lambda result, error: self._answers.put(result or error))

    def step(self, sequence, **place):
        """The total, or the error's text."""
        with suppress(InferenceServerException):  # The stream has been refused already.
            self.client.async_stream_infer("sum", [tensor("x", X)], sequence_id=sequence, **place)
        answer = self._answers.get(timeout=PATIENCE)
        return str(answer) if isinstance(answer, Exception) else answer.as_numpy("y")[0, 0]


def test_the_daemon_runs_out_of_threads(start):
    own = start(f"--stack={1 << 30}")
    with load(own) as model, triton_client(own, "listen") as client:
        assert infer(client, "add", X)[0, 0] == model.run(X)["y"][0, 0] == 2
        with without_new_threads(psutil.Process(own.process.pid)), ExitStack() as flood:
            streams = [Stream(flood, own, "listen") for _ in range(20)]
            answers = [s.step(n, sequence_start=True) for n, s in enumerate(streams, 1)]
            assert answers[0] == 1 and "cannot start a thread" in answers[-1]
            assert client.is_server_live() and get_anew(own, "/v2/health/ready")[0] == 200
            status, answer = get_anew(own, "/v2/models/add")
            assert status == 503 and "cannot start a thread" in answer["error"]
            assert streams[0].step(1) == model.run(X)["y"][0, 0] == 2
        assert_serves_newcomers(own)


def test_a_worker_runs_out_of_threads(start):
    own = start(f"--stack={1 << 30}")
    worker = own.worker("sum")

    def count(model):
        return [model.run(X)["y"][0, 0] for _ in range(200)] == list(range(1, 201))

    with ExitStack() as crowd, without_new_threads(worker), ThreadPoolExecutor(4) as threads:
        loaded = [crowd.enter_context(load(own, "sum")) for _ in range(4)]
        assert all(threads.map(count, loaded))
        loaded[0].reset()
        assert count(loaded[0]) and own.worker("sum") == worker


def test_other_hosts_get_a_part_of_the_threads(start):
    need(os.geteuid() == 0, "root, whose other processes do not count towards `ulimit -u`")
    own = start("--nproc=64")
    with ExitStack() as flood:
        answers = [Stream(flood, own, "listen").step(n, sequence_start=True) for n in range(1, 18)]
        assert answers[:-1] == [1] * 16 and "limit of 16 open streams" in answers[-1]
        assert Stream(flood, own, "unix").step(18, sequence_start=True) == 1


@pytest.mark.parametrize("port", ["listen", "unix"])
def test_each_sequence_has_a_stream_and_a_connection(start, port):
    # With asyncio, since a thousand of tritonclient's threaded streams stall their own process.
    script = """
        import asyncio, grpc
        from tritonclient.grpc import service_pb2 as pb, service_pb2_grpc

        async def step(stream, sequence, place):
            request = pb.ModelInferRequest(model_name="sum")
            request.inputs.add(name="x", datatype="FP32", shape=[1, 3])
            request.raw_input_contents.append(np.ones(3, np.float32).tobytes())
            request.parameters["sequence_id"].int64_param = sequence
            request.parameters[place].bool_param = True
            await stream.write(request)
            answer = await stream.read()
            totals = b"".join(answer.infer_response.raw_output_contents)
            return answer.error_message or float(np.frombuffer(totals, np.float32)[0])

        async def main():
            options = [("grpc.use_local_subchannel_pool", 1)]
            channels = [grpc.aio.insecure_channel(sys.argv[1], options) for _ in range(1025)]
            stubs = list(map(service_pb2_grpc.GRPCInferenceServiceStub, channels))
            *streams, late = (stub.ModelStreamInfer() for stub in stubs)
            for place in "sequence_start", "sequence_end":
                steps = (step(stream, n, place) for n, stream in enumerate(streams, 1))
                print(*set(await asyncio.gather(*steps)))
                print(await step(late, 1025, "sequence_start"))
                print((await stubs[0].ServerLive(pb.ServerLiveRequest())).live)
                input()
            await asyncio.gather(*(channel.close() for channel in channels))

        asyncio.run(main())
    """
    own = start()
    with script_client(script, own.targets[port]) as crowd:
        for total, late in ("1.0", "sequences: 1025 is past the limit of 1024"), ("2.0", "1.0"):
            said = [crowd.stdout.readline().strip() for _ in range(3)]
            assert said[::2] == [total, "True"] and said[1].startswith(late)
            assert_serves_newcomers(own)
            print(file=crowd.stdin, flush=True)


@pytest.mark.parametrize("port", ["listen", "unix"])
def test_long_calls_of_every_kind_leave_room_for_others(start, port, puppet):
    own, slow = start(), puppet()
    nnburst.publish("slow", slow.path, address=own.address)
    daemon, silence = psutil.Process(own.process.pid), queue.SimpleQueue()
    threads_at_rest = daemon.num_threads()

    with grpc.insecure_channel(own.targets[port]) as channel, triton_client(own, port) as client:
        health = health_pb2_grpc.HealthStub(channel)
        mirror = reflection_pb2_grpc.ServerReflectionStub(channel)
        stub = triton.service_pb2_grpc.GRPCInferenceServiceStub(channel)
        listing = reflection_pb2.ServerReflectionRequest(list_services="")
        held = []
        for begin, count in [
            (lambda: health.Watch(health_pb2.HealthCheckRequest()), limits.WATCHES - 8),
            (lambda: mirror.ServerReflectionInfo(only(listing, silence)), 8),
            (
                lambda: stub.ModelStreamInfer(
                    only(triton.service_pb2.ModelInferRequest(), silence)
                ),
                limits.OPEN_STREAMS,
            ),
        ]:
            calls = [begin() for _ in range(count)]
            held += [(call, next(call)) for call in calls]
        for late in (
            health.Watch(health_pb2.HealthCheckRequest()),
            mirror.ServerReflectionInfo(iter([listing])),
            stub.ModelStreamInfer(iter([])),
        ):
            assert late.code() == REFUSAL and "at its limit of" in late.details()
        waiting = [
            client.async_infer("slow", [tensor("x", HOLD)], lambda result, error: None)
            for _ in range(1100)
        ]
        with slow.held():
            assert client.is_server_live() and client.is_model_ready("slow")
            assert health.Check(health_pb2.HealthCheckRequest(), PATIENCE).status
            assert get_anew(own, "/v2/models/add")[0] == 200
            with load(own) as model:
                assert_survives_a_crash(own, model)
            for call in (*waiting, *(call for call, _ in held)):
                call.cancel()
        silence.put(None)
        eventually(lambda: daemon.num_threads() < threads_at_rest + 20)
        assert infer(client, "slow", vector(1))[0] == 2
    assert_serves_newcomers(own)


def test_open_streams_leave_threads_for_other_calls(start):
    own = start()
    with ExitStack() as flood, triton_client(own, "listen") as client:
        silence = queue.SimpleQueue()
        flood.callback(silence.put, None)
        channel = flood.enter_context(grpc.insecure_channel(own.targets["listen"]))
        stub = triton.service_pb2_grpc.GRPCInferenceServiceStub(channel)
        empty = triton.service_pb2.ModelInferRequest()
        streams = [stub.ModelStreamInfer(only(empty, silence)) for _ in range(300)]
        assert all("no model" in next(stream).error_message for stream in streams)
        assert client.is_server_live() and infer(client, "add", X)[0, 0] == 2


def test_pools_leave_memory_maps_for_threads():
    most = int(Path("/proc/sys/vm/max_map_count").read_text())
    if most > 1 << 17:
        pytest.skip("this kernel allows too many maps to use them up")
    script = """
        import pytest, threading, nnburst.hal
        from nnburst_shared.system import mapping, memfd

        memfd.fix_size(file := memfd.create("pool"), 1)
        maps = []
        with pytest.raises(OSError):
            while True:
                maps.append(mapping.map_file(file, 1))
        with pytest.raises(nnburst.ResourceExhaustedError, match="vm.max_map_count"):
            nnburst.hal.Memory(1)
        (thread := threading.Thread(target=maps.clear)).start()
        thread.join()
        print(nnburst.hal.Memory(1).size)
    """
    assert run_client(script) == "1\n"


def test_other_hosts_cannot_fill_shared_memory(saved, folder):
    script = """
        import pytest, tritonclient.grpc as triton
        from tests.support.drivers import Driver
        from tests.support.open_inference import infer

        x = np.ones((1 << 17, 3), np.float32)
        flags = ["--state=next_total=total", "--listen=127.0.0.1:0"]
        with Driver(sys.argv[1], f"sum={sys.argv[2]}", *flags) as own:
            client = triton.InferenceServerClient(own.status()["listen"])
            with pytest.raises(triton.InferenceServerException, match="for other hosts are free"):
                for sequence in range(1, 100):
                    infer(client, "sum", x, sequence_id=sequence, sequence_start=True)
            with nnburst.load("sum", address=own.address) as model:
                print(model.run(x)["y"][0, 0])
            print(infer(client, "sum", x, sequence_id=1, sequence_end=True)[0, 0])
            print(infer(client, "sum", x, sequence_id=100, sequence_start=True)[0, 0])
    """
    path = saved(sequence_models.running_sum())
    assert run_client(script, folder, path, prefix=own_shm("32m")).split() == [
        "1.0",
        "2.0",
        "1.0",
    ]
