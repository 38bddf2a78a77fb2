"""The Open Inference Protocol's REST form, and what it shares with gRPC. All on loopback."""

import gzip
import json
import queue
import socket
import ssl
import tempfile
from contextlib import closing
from http.client import HTTPConnection, HTTPSConnection

import numpy as np
import pytest
import tritonclient.grpc as triton_grpc
import tritonclient.http as triton_http
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

import nnburst
from tests.support import onnx_models as models
from tests.support import sequence_models
from tests.support.drivers import Driver, cli, kill
from tests.support.open_inference import strict_loads, tensor
from tests.support.puppet import HOLD
from tests.support.waiting import PATIENCE, eventually, in_thread

ANY_PORT = "127.0.0.1:0"
ZEROS = np.zeros((1, 4), np.float32)
INPUT = {"name": "x", "shape": [1, 4], "datatype": "FP32", "data": [0, 0, 0, 0]}


@pytest.fixture(scope="module")
def driver():
    with (
        tempfile.TemporaryDirectory() as folder,
        Driver(folder, "--http", ANY_PORT, "--listen", ANY_PORT) as shared,
    ):
        yield shared


@pytest.fixture(params=["http", "grpc"])
def client(request, driver):
    """tritonclient, with `run` for a model whose input is x."""
    module = triton_http if request.param == "http" else triton_grpc
    address = driver.status()["http" if request.param == "http" else "listen"]
    with closing(module.InferenceServerClient(address)) as client:

        def run(name, x, **keywords):
            given = module.InferInput("x", list(x.shape), np_to_triton_dtype(x.dtype))
            return client.infer(name, [given.set_data_from_numpy(x)], **keywords).as_numpy("y")

        def ask(method, *arguments):
            return getattr(client, method)(
                *arguments, **{"as_json": True} if module is triton_grpc else {}
            )

        client.run, client.ask = run, ask
        yield client


def send(driver, method, path, body=None, headers=(), connect=HTTPConnection):
    body = json.dumps(body) if isinstance(body, dict | list) else body
    with closing(connect(driver.status()["http"], timeout=PATIENCE)) as connection:
        connection.request(method, path, body, dict(headers))
        response = connection.getresponse()
        content = response.read()
    is_json = "json" in response.headers["Content-Type"]
    return response.status, strict_loads(content) if is_json else content


def test_versions(client, publish, update, name):
    assert not client.is_model_ready(name)
    publish(models.two_layers(1))
    assert client.is_server_live() and client.is_server_ready() and client.is_model_ready(name, "1")
    assert client.run(name, ZEROS, model_version="1")[0, 0] == 1
    update(models.layer_weights(2))
    assert client.run(name, ZEROS)[0, 0] == client.run(name, ZEROS, model_version="2")[0, 0] == 2
    assert not client.is_model_ready(name, "1")
    with pytest.raises(InferenceServerException, match="version 2"):
        client.run(name, ZEROS, model_version="1")
    publish(models.two_layers(3, width=2))
    assert client.run(name, ZEROS[:, :2]).tolist() == [[3] * 4]
    assert client.ask("get_model_metadata", name)["versions"] == ["3"]
    assert "statistics" in client.ask("get_server_metadata")["extensions"]
    [statistics] = client.ask("get_inference_statistics", name)["model_stats"]
    assert int(statistics["inference_count"]) == int(statistics["execution_count"]) == 4
    assert int(statistics["inference_stats"]["compute_infer"]["ns"]) > 0
    assert name in str(client.ask("get_inference_statistics"))
    assert name in str(client.ask("get_model_repository_index"))


@pytest.mark.parametrize(("max_batch", "rows", "dims"), [(1, 0, [-1, 4]), (8, 8, [4])])
def test_the_configuration(client, publish, name, max_batch, rows, dims):
    publish(models.two_layers(1), max_batch=max_batch, options={"logid": "/a/secret"})
    config = client.ask("get_model_config", name)
    config = config.get("config", config)
    [given] = config["input"]
    assert (config["name"], config.get("max_batch_size", 0)) == (name, rows)
    assert (given["name"], given["data_type"], list(map(int, given["dims"]))) == (
        "x",
        "TYPE_FP32",
        dims,
    )
    assert ("dynamic_batching" in config) == (rows > 0) and "secret" not in str(config)


def test_sequences(client, publish, name):
    publish(sequence_models.running_sum(), state={"next_total": "total"})
    x = np.ones((1, 3), np.float32)
    steps = [client.run(name, x, sequence_id=7, sequence_start=not n)[0, 0] for n in range(3)]
    assert steps == [1, 2, 3] and "sequence_batching" in str(client.ask("get_model_config", name))
    publish(sequence_models.running_sum(), state={"next_total": "total"})
    with pytest.raises(InferenceServerException, match="start anew"):
        client.run(name, x, sequence_id=7)
    assert client.run(name, x, sequence_id=7, sequence_start=True)[0, 0] == 1


def test_a_crash_that_restarts_seeded_numbers_is_reported_once(client, publish, name, driver):
    publish(sequence_models.seeded_noise())
    first, second = (client.run(name, ZEROS[0, :1])[0] for _ in range(2))
    publish(sequence_models.seeded_noise())  # A new version is no loss.
    assert client.run(name, ZEROS[0, :1])[0] == first
    kill(driver.worker(name))
    with pytest.raises(InferenceServerException, match="seeded random numbers"):
        client.run(name, ZEROS[0, :1])
    assert [client.run(name, ZEROS[0, :1])[0] for _ in range(2)] == [first, second]


def test_a_silent_sequence_is_freed_and_told_so(start_driver, folder, saved):
    (folder / "sitecustomize.py").write_text(
        "import sys\n"
        "if '--http' in sys.orig_argv and 'serve' not in sys.orig_argv:\n"
        "    from nnburst_server.daemon.rpc.inference import runner\n"
        "    runner.IDLE_SECONDS = 1\n"
    )
    path, x = saved(sequence_models.running_sum()), np.ones((1, 3), np.float32)
    prefix = ["env", f"PYTHONPATH={folder}"]
    own = start_driver(path, "--state", "next_*=*", "--http", ANY_PORT, prefix=prefix)

    def step(module, **keywords):
        address = own.status()["http"] if module is triton_http else own.address
        given = module.InferInput("x", [1, 3], "FP32").set_data_from_numpy(x)
        with closing(module.InferenceServerClient(address)) as client:
            answer = client.infer(path.stem, [given], sequence_id=module.__name__, **keywords)
        return answer.as_numpy("y")[0, 0]

    assert [step(module, sequence_start=True) for module in (triton_http, triton_grpc)] == [1, 1]
    eventually(lambda: not own.model(path.stem)["streams"])
    for module in triton_http, triton_grpc:
        for message in "freed after 1 s of silence", "set sequence_start":
            with pytest.raises(InferenceServerException, match=message):
                step(module)
        assert [step(module, sequence_start=True), step(module)] == [1, 2]


def test_an_unloaded_or_crashed_model_is_ready_and_answers(client, publish, name, driver):
    publish(models.two_layers(1), idle_unload=0.3)
    for _ in range(2):
        eventually(lambda: driver.model(name)["state"] == "unloaded")
        assert client.is_model_ready(name) and client.run(name, ZEROS)[0, 0] == 1
    publish(models.two_layers(2))
    kill(driver.worker(name))
    assert client.run(name, ZEROS)[0, 0] == 2
    nnburst.unpublish(name, address=driver.address)
    with pytest.raises(InferenceServerException, match="no model"):
        client.run(name, ZEROS)


def test_neither_loads_paths_nor_changes_names(client, publish, name, saved, share):
    publish(path := saved(models.relu()))
    share(name="tool")
    for attempt in (
        lambda: client.load_model(str(path)),
        lambda: client.unload_model(name),
        lambda: client.run(str(path), ZEROS),
        lambda: client.run("tool", ZEROS),
        lambda: client.register_system_shared_memory("region", "/key", 8),
    ):
        with pytest.raises(InferenceServerException):
            attempt()
    assert client.is_model_ready(name)


def test_an_object_of_the_config_file_is_out_of_reach(start_driver, folder):
    (folder / "c.toml").write_text('[models.tool]\nfactory = "collections:Counter"')
    own = start_driver("--config", folder / "c.toml", "--http", ANY_PORT)
    own.worker("tool")
    assert send(own, "POST", "/v2/repository/index") == (200, [])
    for method, path in ("GET", ""), ("GET", "/config"), ("GET", "/stats"), ("POST", "/infer"):
        assert send(own, method, f"/v2/models/tool{path}", {"inputs": []})[0] == 404


@pytest.mark.parametrize("is_binary", [False, True])
@pytest.mark.parametrize(
    "x",
    [
        np.array([[True, False]]),
        np.array([2**64 - 1, 0], np.uint64),
        np.array([-128, 127], np.int8),
        np.array([0.1, -np.inf, np.nan, 1e-45], np.float32),
        np.array([0.1]),
        *(np.array([np.inf, -np.inf, np.nan, 1], kind) for kind in ("float16", "float64")),
        np.array([np.inf, -np.inf, np.nan, 0.1] * 20_000, np.float32),
        np.array(["", "größe"], object),
        np.zeros((0, 3), np.float32),
    ],
)
def test_values_arrive_whole(driver, publish, name, x, is_binary):
    publish(models.unary("Identity", ["n", "m"][: x.ndim], x.dtype))
    given = triton_http.InferInput("x", list(x.shape), np_to_triton_dtype(x.dtype))
    wanted = triton_http.InferRequestedOutput("y", is_binary)
    with closing(triton_http.InferenceServerClient(driver.status()["http"])) as client:
        inputs = [given.set_data_from_numpy(x, is_binary)]
        result = client.infer(
            name, inputs, outputs=[wanted], request_id="a", request_compression_algorithm="gzip"
        )
    y = result.as_numpy("y")
    if x.dtype.hasobject and is_binary:
        y = np.array([text.decode() for text in y], object)
    np.testing.assert_array_equal(y, x, strict=True)
    assert result.get_response()["id"] == "a"


def test_json_as_people_write_it(driver, publish, name):
    publish(models.two_layers(1))
    path, nested = f"/v2/models/{name}/infer", {"inputs": [INPUT | {"data": [[0, 0, 0.0, 0]]}]}
    output = {"name": "y", "datatype": "FP32", "shape": [1, 8], "data": [1] * 8}
    expected = 200, {"model_name": name, "model_version": "1", "outputs": [output]}
    for body in (
        nested,
        json.dumps(nested, indent=2).encode("utf-8-sig"),
        json.dumps(nested).encode("utf-16"),
    ):
        assert send(driver, "POST", path, body) == expected
    status, raw = send(
        driver, "POST", path, ZEROS.tobytes() * 2, {"Inference-Header-Content-Length": "0"}
    )
    assert status == 200 and raw.endswith(np.ones(16, np.float32).tobytes())


@pytest.mark.parametrize("datatype", ["FP16", "FP32", "FP64"])
@pytest.mark.parametrize("repeats", [1, 10_000])
def test_nan_and_the_infinities_are_valid_json(driver, publish, name, datatype, repeats):
    publish(models.unary("Identity", ["n", 2], datatype.replace("FP", "float")))
    rows = [[None, "NaN"], ["Infinity", "-Infinity"], [np.nan, -np.inf], [1.5, 2]] * repeats
    given = {"name": "x", "shape": [len(rows), 2], "datatype": datatype, "data": rows}
    status, answer = send(driver, "POST", f"/v2/models/{name}/infer", {"inputs": [given]})
    expected = ["NaN", "NaN", "Infinity", "-Infinity", "NaN", "-Infinity", 1.5, 2] * repeats
    assert (status, answer["outputs"][0]["data"]) == (200, expected)


@pytest.mark.parametrize(
    "name", ["stats", "ready", "config", "infer", "versions", "index", "a b?#", "{x}", "%2F", "é"]
)
def test_a_name_may_look_like_a_route(client, publish, name):
    publish(models.two_layers(1))
    assert client.is_model_ready(name) and client.run(name, ZEROS)[0, 0] == 1
    for version in "", "1":
        assert client.ask("get_model_metadata", name, version)["name"] == name
        assert len(client.ask("get_inference_statistics", name, version)["model_stats"]) == 1
    assert [row["name"] for row in client.ask("get_inference_statistics")["model_stats"]] == [name]


def test_bad_requests_are_told_why(driver, publish, name):
    publish(models.two_layers(1))
    length, binary = "Inference-Header-Content-Length", {"parameters": {"binary_data_size": 16}}
    without_data = {key: value for key, value in INPUT.items() if key != "data"}
    for body, headers, status, message in [
        ("", {}, 400, "not JSON"),
        ("[" * 100_000, {}, 400, "not JSON"),
        ([], {}, 400, "must be an object"),
        ({"input": []}, {}, 400, "did you mean 'inputs'"),
        ({"inputs": []}, {}, 400, "'x'"),
        ({"inputs": [INPUT], "id": "\ud800"}, {}, 400, "cannot be used"),
        ({"inputs": [INPUT], "parameters": {"a": []}}, {}, 400, "parameter 'a'"),
        ({"inputs": [INPUT], "outputs": [{"name": "z"}]}, {}, 400, "no output 'z'"),
        ({"inputs": [INPUT | {"name": "z"}]}, {}, 400, "no input 'z'"),
        ({"inputs": [INPUT | {"datatype": "fp32"}]}, {}, 400, "did you mean 'FP32'"),
        ({"inputs": [INPUT | {"datatype": "INT8"}]}, {}, 400, "expects FP32"),
        ({"inputs": [INPUT | {"shape": [1.0, 4]}]}, {}, 400, "whole numbers"),
        ({"inputs": [INPUT | {"shape": [2**70]}]}, {}, 400, "cannot be used"),
        ({"inputs": [INPUT | {"shape": [2**40, 4]}]}, {}, 400, "its data (4,)"),
        ({"inputs": [INPUT | {"data": [0, 0, 0, "0"]}]}, {}, 400, 'cannot hold "0"'),
        ({"inputs": [INPUT | {"datatype": "INT8", "data": [None] * 4}]}, {}, 400, "hold null"),
        ({"inputs": [INPUT | {"data": [0, 0, [0], 0]}]}, {}, 400, "cannot hold [0]"),
        ({"inputs": [INPUT | {"data": [0, 0, 0, 1e300]}]}, {}, 400, "too large for FP32"),
        ({"inputs": [without_data]}, {}, 400, "data of input 'x'"),
        ({"inputs": [without_data | binary]}, {}, 400, "binary_data_size of 16"),
        ({"inputs": [INPUT]}, {length: "9999"}, 400, length),
        (b"abc", {length: "0"}, 400, "'x'"),
        (b"abc", {"Content-Encoding": "gzip"}, 400, "cannot be read"),
        (gzip.compress(b"{}")[:-9], {"Content-Encoding": "gzip"}, 400, "ends too soon"),
        (b"abc", {"Content-Encoding": "br"}, 400, "must be gzip or deflate"),
        (None, {length: str(2**27)}, 413, "bytes of JSON"),
        (None, {"Content-Length": str(2**31)}, 413, "past the limit"),
    ]:
        found, answer = send(driver, "POST", f"/v2/models/{name}/infer", body, headers)
        assert (found, message in answer["error"]) == (status, True), answer
    assert send(driver, "GET", "/nothing")[0] == send(driver, "GET", "/v2/models/%ff")[0] == 404
    assert send(driver, "POST", f"/v2/models/{name}/infer", {"inputs": [INPUT]})[0] == 200
    assert "Traceback" not in driver.log.read_text()


def held_request(name):
    body = json.dumps({"inputs": [INPUT | {"shape": [4], "data": HOLD.tolist()}]})
    return f"/v2/models/{name}/infer", body


def test_a_caller_that_hangs_up_cancels_its_run(driver, publish, name, puppet):
    publish((slow := puppet()).path)
    with closing(HTTPConnection(driver.status()["http"])) as connection:
        connection.request("POST", *held_request(name))
        run = slow.held()
    with run:
        assert run.recv(1) == b""


def test_stopping_waits_for_requests_and_not_for_connections(start_driver, puppet):
    own = start_driver((slow := puppet()).path, "--http", ANY_PORT, "--listen", ANY_PORT)
    status = own.status()
    with (
        socket.create_connection(tuple(status["http"].split(":"))),
        closing(triton_grpc.InferenceServerClient(status["listen"])) as streaming,
    ):
        streaming.start_stream(lambda result, error: None)
        answer = in_thread(send, own, "POST", *held_request(slow.name))
        with slow.held():
            own.process.terminate()
            eventually(lambda: "stopping" in own.log.read_text())
        assert answer.result()[0] == 200 and own.process.wait(PATIENCE) == 0


def test_tls_and_the_token(start_driver, secrets, folder):
    own = start_driver("--http", ANY_PORT, *secrets)

    def secure(*arguments, **keywords):
        trust = ssl.create_default_context(cafile=folder / "ca")
        return HTTPSConnection(*arguments, context=trust, **keywords)

    for token, status in ("", 401), ("Bearer s3cre", 401), ("Bearer s3cret", 200):
        assert send(own, "GET", "/v2", None, {"Authorization": token}, secure)[0] == status
    with pytest.raises(ConnectionError):
        send(own, "GET", "/v2", None, {"Authorization": "Bearer s3cret"})
    second = cli("serve", "--http", own.status()["http"], "--address", folder / "second")
    assert second.returncode == 1 and "port is in use" in second.stderr


def test_a_stream_answers_in_order_and_outlasts_a_bad_request(driver, publish, update, name):
    publish(models.two_layers(1))
    answers = queue.Queue()
    with closing(triton_grpc.InferenceServerClient(driver.status()["listen"])) as client:
        client.start_stream(lambda result, error: answers.put(result or error))
        for number in range(20):
            x = ZEROS[0] if number == 5 else ZEROS + number
            client.async_stream_infer(name, [tensor("x", x)], request_id=str(number))
        for number in range(20):
            if number == 5:
                assert "input 'x'" in str(answers.get(timeout=PATIENCE))
                continue
            result = answers.get(timeout=PATIENCE)
            assert (result.get_response().id, result.as_numpy("y")[0, 0]) == (
                str(number),
                number + 1,
            )
        update(models.layer_weights(2))
        client.async_stream_infer(name, [tensor("x", ZEROS)])
        assert answers.get(timeout=PATIENCE).get_response().model_version == "2"
