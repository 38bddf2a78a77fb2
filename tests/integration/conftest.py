"""Every test that takes `transport`, or a fixture built on it, runs over all three."""

import itertools
import os
import socket
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import onnx
import pytest
import trustme

import nnburst
from nnburst import hal
from tests.support import onnx_models
from tests.support.drivers import Driver, cli
from tests.support.objects import Tool
from tests.support.puppet import Puppet
from tests.support.waiting import PATIENCE

_numbers = itertools.count()
_FIXTURES_WITH_PROCESSES = {"on_demand", "share", "start_driver"}
_HELPERS_WITH_PROCESSES = {"cli", "client", "run_client"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A sweep that starts processes for each case is slow. `make test` runs one of its cases."""
    sampled = set()
    for item in items:
        fixtures = _FIXTURES_WITH_PROCESSES.intersection(item.fixturenames)
        helpers = _HELPERS_WITH_PROCESSES.intersection(item.function.__code__.co_names)
        if hasattr(item, "callspec") and (fixtures or helpers):
            is_typical = item.callspec.params.get("transport", "channel") == "channel"
            if is_typical and item.function not in sampled:
                sampled.add(item.function)
            else:
                item.add_marker(pytest.mark.slow)


@pytest.fixture(params=["grpc", "channel", "channel-without-extension"])
def transport(request, monkeypatch):
    if request.param == "channel-without-extension":
        monkeypatch.setenv("NNBURST_POLLING", "0")
    return request.param.partition("-")[0]


@pytest.fixture
def cleanup():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def folder(cleanup):
    """Unlike tmp_path, short enough for sockets."""
    return Path(cleanup.enter_context(tempfile.TemporaryDirectory()))


@pytest.fixture(scope="session")
def driver():
    """Shared among tests. One that harms a daemon uses `start_driver`."""
    with tempfile.TemporaryDirectory() as folder, Driver(folder) as shared:
        yield shared


@pytest.fixture
def start_driver(cleanup):
    def start(*arguments, **keywords):
        folder = cleanup.enter_context(tempfile.TemporaryDirectory())
        return cleanup.enter_context(Driver(folder, *arguments, **keywords))

    return start


@pytest.fixture
def on_demand(folder, monkeypatch):
    """Gives this test a default address of its own, and stops the driver there afterwards."""
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(folder))
    monkeypatch.delenv("NNBURST_ADDRESS", raising=False)
    yield
    cli("stop")


@pytest.fixture
def secrets(folder):
    authority = trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(folder / "ca")
    issued.cert_chain_pems[0].write_to_path(folder / "cert")
    issued.private_key_pem.write_to_path(folder / "key")
    (folder / "token").write_bytes("s3cret\r\n".encode("utf-8-sig"))
    return [f"--tls-cert={folder}/cert", f"--tls-key={folder}/key", f"--token-file={folder}/token"]


@pytest.fixture
def saved(folder):
    """Saves a model under a name, and with a content, that no other test shares."""

    def save(model):
        model.doc_string = name = f"model{next(_numbers)}"
        return onnx_models.save(model, folder / f"{name}.onnx")

    return save


@pytest.fixture
def puppet(folder, cleanup):
    def make(**script):
        return cleanup.enter_context(closing(Puppet(folder, f"puppet{next(_numbers)}", **script)))

    return make


@pytest.fixture
def load(driver, transport, saved, cleanup):
    def load(model, on=driver, **keywords):
        source = saved(model) if isinstance(model, onnx.ModelProto) else model
        loaded = nnburst.load(source, address=on.address, transport=transport, **keywords)
        return cleanup.enter_context(loaded)

    return load


@pytest.fixture
def name():
    """One that no other test publishes."""
    return f"name{next(_numbers)}"


@pytest.fixture
def publish(driver, name, saved):
    def publish(model, on=driver, **keywords):
        source = saved(model) if isinstance(model, onnx.ModelProto) else model
        return nnburst.publish(name, source, address=on.address, **keywords)

    yield publish
    with suppress(nnburst.InvalidArgumentError):
        nnburst.unpublish(name, address=driver.address)


@pytest.fixture
def update(driver, name):
    return lambda weights, on=driver: nnburst.update(name, weights, address=on.address)


@pytest.fixture
def together(driver, cleanup):
    """Runs `client(model, number)` in 8 threads, until calls share a batch. Says if they did."""

    def run(path, client, rounds=50, **keywords):
        # With all cores for one execution, one batch runs at a time.
        keywords = {"max_batch": 8, "threads": os.cpu_count(), "address": driver.address} | keywords
        loaded = [cleanup.enter_context(nnburst.load(path, **keywords)) for _ in range(8)]
        for _ in range(rounds):
            with ThreadPoolExecutor(8) as threads:
                list(threads.map(client, loaded, range(8)))
            rows = [row for row in driver.status()["models"] if row["name"] == Path(path).stem]
            if any(size > 1 for row in rows for size in row["batch_sizes"]):
                return True
        return False

    return run


@pytest.fixture
def connect(driver, transport, cleanup):
    def connect(on=driver, **keywords):
        return cleanup.enter_context(hal.connect(on.address, transport=transport, **keywords))

    return connect


@pytest.fixture
def share(driver, cleanup):
    """By default it shares a Tool that no other test has."""

    def share(factory=None, on=driver, **keywords):
        if factory is None and "name" not in keywords:
            keywords.setdefault("args", [next(_numbers)])
        shared = nnburst.share(factory or Tool, address=on.address, **keywords)
        return cleanup.enter_context(shared)

    return share


@pytest.fixture
def gate(folder, cleanup):
    """Where `Tool.hold` connects."""
    listener = cleanup.enter_context(socket.socket(socket.AF_UNIX))
    listener.bind(str(folder / "gate"))
    listener.listen()
    listener.settimeout(PATIENCE)
    return listener
