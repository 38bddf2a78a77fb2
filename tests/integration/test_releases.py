"""A client and a driver of different releases."""

import json
import os
import re
import shlex
from contextlib import closing

import pytest

import nnburst
from nnburst import hal
from nnburst.hal import _http2
from nnburst.hal._rpc import Rpc
from nnburst_shared.proto import hal_pb2 as pb
from tests.support import onnx_models as models
from tests.support.bare import BareClient
from tests.support.drivers import Driver, cli, client, finish
from tests.support.waiting import PATIENCE, eventually

OURS, OTHER = nnburst.__version__, "9.8.7"


@pytest.fixture
def other_release(folder):
    """The prefix of a command whose processes are of another release."""
    (site := folder / "site").mkdir()
    patch = f"import nnburst_shared\nnnburst_shared.__version__ = {OTHER!r}\n"
    (site / "sitecustomize.py").write_text(patch)
    return "env", f"PYTHONPATH={site}{os.pathsep}{os.environ.get('PYTHONPATH', '')}"


@pytest.fixture
def no_user_agent(monkeypatch):
    headers = _http2._headers
    encoded = _http2.hpack.Encoder().encode([("user-agent", "nnburst", True)], huffman=False)
    monkeypatch.setattr(_http2, "_headers", lambda method: headers(method).removesuffix(encoded))


def naming(client_release, driver_release):
    return f"client is nnburst {re.escape(client_release)}, .* nnburst {re.escape(driver_release)};"


def test_the_error_names_both_and_its_advice_stops_the_driver(folder, other_release, saved):
    path = saved(models.add(1))
    with Driver(folder, prefix=other_release) as driver:
        for attempt in (
            lambda: nnburst.load(path, address=driver.address),
            lambda: nnburst.share(dict, address=driver.address),
            lambda: nnburst.unpublish("name", address=driver.address),
        ):
            with pytest.raises(nnburst.DeviceUnavailableError, match=naming(OURS, OTHER)) as caught:
                attempt()
        eventually(lambda: driver.status()["clients"] == 0)
        assert cli("status", "--address", driver.address).stdout.startswith(f"nnburst {OTHER},")
        advice = shlex.split(str(caught.value).split("`")[1])
        assert cli(*advice[1:]).returncode == 0
        assert driver.process.wait(PATIENCE) == 0


def test_a_client_without_the_python_package_is_served(folder, other_release, saved):
    with Driver(folder, prefix=other_release) as driver, BareClient(driver.address) as bare:
        assert bare.prepare(saved(models.add(1)))


def test_on_demand_each_release_has_its_own_driver(on_demand, other_release, saved):
    script = """
        from nnburst.cli.control import read_status
        from nnburst_shared.system.address import default_path
        model = nnburst.load(sys.argv[1])
        print(read_status(default_path())["version"], model.run([1])["y"], default_path())
    """
    path = saved(models.add(1))
    with nnburst.load(path) as model:
        before = json.loads(cli("status", "--json").stdout)
        with client(script, path, prefix=other_release) as other:
            release, answer, address = finish(other).split()
        assert cli("stop", "--address", address).returncode == 0
        assert (release, answer) == (OTHER, "[2.]")
        assert model.run([2])["y"] == 3
        after = json.loads(cli("status", "--json").stdout)
        assert (after["pid"], after["version"]) == (before["pid"], OURS)


def test_a_python_client_that_compares_no_releases_is_told(driver, no_user_agent):
    for _ in range(20):
        with (
            hal.connect(driver.address) as connection,
            pytest.raises(nnburst.DeviceUnavailableError, match=naming("0.2.0 or earlier", OURS)),
        ):
            connection.device()


def test_a_grpc_client_needs_no_user_agent(driver, no_user_agent):
    with closing(Rpc(driver.path)) as rpc:
        opened = rpc.call("IDriver/openSession", pb.OpenSessionRequest(), pb.OpenSessionReply, None)
        cpu = pb.DeviceRef(session=opened.session, name="cpu")
        assert rpc.call("IDevice/getInterfaceVersion", cpu, pb.InterfaceVersionReply, None).version
        rpc.call("IDriver/closeSession", pb.SessionRef(session=cpu.session), pb.StatusReply, None)
