"""TCP, metrics, logs and progress. Everything listens on loopback."""

import argparse
import json
import socket
import subprocess
from contextlib import closing
from http.client import HTTPConnection

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.utils import InferenceServerException

import nnburst
from nnburst_server.daemon.rpc.network import read_guard
from nnburst_shared.contract import serve_options
from nnburst_shared.proto import hal_pb2, hal_pb2_grpc
from tests.support import onnx_models as models
from tests.support.drivers import NNBURST, cli, kill, of_living
from tests.support.open_inference import infer
from tests.support.puppet import FAIL, vector
from tests.support.waiting import eventually

X = np.array([-1, 2], np.float32)
ANY_PORT = "127.0.0.1:0"


def listener(*words):
    serve_options.add_to(parser := argparse.ArgumentParser())
    return read_guard(parser.parse_args(words))


def test_nothing_listens_by_default(driver):
    sockets = of_living(lambda process: process.net_connections("inet"), driver.processes())
    assert sockets and not any(sockets.values())


def test_tcp_has_the_protocol_alone_and_tells_no_path(start_driver, saved, folder):
    path, other = saved(models.relu(["n"])), saved(models.add(1))
    (broken := folder / "broken.onnx").write_bytes(b"no model")
    own = start_driver(path, broken, "--listen", ANY_PORT)
    address = own.status()["listen"]
    with (
        nnburst.load(other, address=own.address),
        closing(triton.InferenceServerClient(address)) as client,
    ):
        assert infer(client, path.stem, X).tolist() == [0, 2]
        assert "system_shared_memory" not in client.get_server_metadata().extensions
        shared = triton.InferInput("x", [2], "FP32").set_shared_memory("region", 8)
        for attempt, message in [
            (lambda: client.register_system_shared_memory("region", "/key", 8), "UNIMPLEMENTED"),
            (lambda: client.infer(path.stem, [shared]), "no shared memory over TCP"),
            (lambda: infer(client, other.stem, X), "NOT_FOUND"),
            (lambda: infer(client, str(other), X), "NOT_FOUND"),
        ]:
            with pytest.raises(InferenceServerException, match=message):
                attempt()
        index = eventually(
            lambda: "cannot load" in (text := str(client.get_model_repository_index())) and text
        )
        assert str(folder) not in index
    with grpc.insecure_channel(address) as channel, pytest.raises(grpc.RpcError) as caught:
        hal_pb2_grpc.IDriverStub(channel).stop(hal_pb2.Empty())
    assert caught.value.code() == grpc.StatusCode.UNIMPLEMENTED
    second = cli("serve", "--listen", address, "--address", folder / "second")
    assert second.returncode == 1 and "port is in use" in second.stderr


def test_tls_and_the_token_are_both_enforced(start_driver, saved, secrets, folder):
    path = saved(models.relu(["n"]))
    own = start_driver(path, "--listen", ANY_PORT, *secrets)
    address, bearer = own.status()["listen"], {"authorization": "Bearer s3cret"}
    with closing(
        triton.InferenceServerClient(address, ssl=True, root_certificates=str(folder / "ca"))
    ) as client:
        assert infer(client, path.stem, X, headers=bearer).tolist() == [0, 2]
        for headers in None, {"authorization": "Bearer s3cre"}:
            with pytest.raises(InferenceServerException, match="UNAUTHENTICATED"):
                infer(client, path.stem, X, headers=headers)
    with closing(triton.InferenceServerClient(address)) as plain:
        with pytest.raises(InferenceServerException, match="UNAVAILABLE"):
            plain.is_server_live(bearer)
    assert "s3cret" not in own.log.read_text()


@pytest.mark.parametrize("flag", ["--listen", "--http"])
@pytest.mark.parametrize("address", ["0.0.0.0:1", "[::]:1", "192.0.2.1:1"])
def test_beyond_loopback_both_are_needed_or_waived(secrets, flag, address):
    for given in [], secrets[:2], secrets[2:]:
        with pytest.raises(nnburst.InvalidArgumentError, match="--insecure"):
            listener(flag, address, *given)
        assert listener(flag, address, "--insecure", *given)
    assert listener(flag, address, *secrets).token == "s3cret"


def test_secrets_that_cannot_be_used_are_named(secrets, folder):
    for words, message in [
        (secrets, "are for --listen"),
        (["--listen", ANY_PORT, secrets[0]], "go together"),
        (["--listen", ANY_PORT, secrets[0], f"--tls-key={folder}/token"], "as a PEM certificate"),
    ]:
        with pytest.raises(nnburst.InvalidArgumentError, match=message):
            listener(*words)
    for content in b" \n", b"two\nlines", "secret".encode("utf-16"):
        (folder / "token").write_bytes(content)
        with pytest.raises(nnburst.InvalidArgumentError, match="one token of printable ASCII"):
            listener("--listen", ANY_PORT, secrets[2])


@pytest.mark.parametrize("text", ["8001", ":8001", "host", "unix:/x", "a:65536", "http://a:1"])
def test_an_address_is_host_and_port(text):
    with pytest.raises(argparse.ArgumentTypeError, match="HOST:PORT"):
        serve_options.HostAndPort.parse(text)


def test_metrics_count_every_transport(start_driver, load, puppet):
    own, script = start_driver("--metrics", ANY_PORT), puppet(run_seconds=0.02)

    def scrape():
        with closing(HTTPConnection(own.status()["metrics"])) as connection:
            connection.request("GET", "/metrics")
            families = text_string_to_metric_families(connection.getresponse().read().decode())
        samples = (sample for family in families for sample in family.samples)
        return {s.name: s.value for s in samples if s.labels.get("model") == script.name}

    model = load(script.path, on=own)
    for n in range(5):
        model.run(vector(n))
    with pytest.raises(nnburst.GeneralFailureError):
        model.run(FAIL)
    found = scrape()
    assert (found["nnburst_executions_total"], found["nnburst_errors_total"]) == (5, 1)
    assert (
        0 < found["nnburst_queue_seconds_total"] < 5
        and found["nnburst_compute_seconds_total"] >= 0.1
    )
    assert found["nnburst_shared_memory_bytes"] >= 4096 and found["nnburst_batch_size_count"] == 5
    kill(own.worker(script.name))
    model.run(vector(1))
    found = scrape()
    assert (found["nnburst_executions_total"], found["nnburst_restarts_total"]) == (6, 1)


def test_a_metrics_port_in_use_is_named(folder):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        done = cli("serve", "--metrics", address, "--address", folder / "socket")
    assert done.returncode == 1 and f"cannot serve metrics on {address}" in done.stderr


@pytest.mark.parametrize(("level", "seen"), [("debug", {"DEBUG", "INFO"}), ("warning", set())])
def test_log_levels(start_driver, saved, level, seen):
    own = start_driver("--log-level", level)
    nnburst.load(saved(models.relu()), address=own.address).close()
    own.stop()
    assert {line.split()[2] for line in own.log.read_text().splitlines()} == seen


def test_status_names_the_log_of_a_driver_started_on_demand(on_demand, saved):
    path = saved(models.relu())
    with nnburst.load(path):
        log = json.loads(cli("status", "--json").stdout)["log"]
        assert f"log: {log}" in cli("status").stdout
        with open(log) as lines:
            assert f"{path.stem!r} is ready" in lines.read()


def test_watch_shows_the_rate(driver, saved):
    path = saved(models.relu([4]))
    command = [*NNBURST, "status", "--watch", "--address", driver.address]
    with (
        nnburst.load(path, address=driver.address) as model,
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as watch,
    ):
        try:
            rows = (line.split() for line in watch.stdout if line.startswith(("NAME", path.stem)))
            next(rows), next(rows)
            for _ in range(100):
                model.run(vector(1))
            shown = (dict(zip(header, next(rows), strict=False)) for header in rows)
            assert int(next(row for row in shown if row["EXECUTIONS"] != "0")["PER_SECOND"]) > 0
        finally:
            watch.kill()


def test_a_long_preparation_shows_progress(driver, puppet):
    slow = puppet(on_prepare="hold")
    command = [*NNBURST, "run", slow.path, "-", "--address", driver.address]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, text=True, **pipes) as run:
        with slow.held():
            assert run.stderr.readline().startswith(f"preparing {slow.path}: ")
        assert json.loads(run.communicate("[1, 0, 0, 0]")[0])["y"] == [2, 1, 1, 1]
