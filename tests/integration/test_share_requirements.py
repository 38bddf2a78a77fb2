"""`share(requirements=...)`, other Pythons and NumPy 1. uv downloads what its cache lacks."""

import os
import re
import shutil
import socket
import subprocess
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest

import nnburst
from nnburst import InvalidArgumentError
from tests.support.crossing import assert_same, values
from tests.support.drivers import ROOT, cli, is_gone, kill, of_living
from tests.support.environments import (
    VERSION,
    other_python,
    other_pythons,
    uv,
    uv_cache,
    write_wheel,
)
from tests.support.gates import queued
from tests.support.waiting import PATIENCE, eventually, in_thread

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]
GUEST = "tests.support.guest:Guest"


@pytest.fixture(autouse=True)
def cache(folder, monkeypatch):
    monkeypatch.setenv("UV_CACHE_DIR", uv_cache())
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder))
    return folder / "nnburst/environments"


def made(driver):
    return driver.log.read_text().count("Creating virtual environment")


def test_an_environment_is_made_once_and_again_if_it_is_deleted(
    start_driver, share, folder, cache, monkeypatch
):
    drivers, wanted = [start_driver(), start_driver()], write_wheel(folder, "library", "1.0")
    sharing = [in_thread(share, GUEST, on=d, requirements=wanted, stateful=False) for d in drivers]
    first, second = (future.result() for future in sharing)
    question = "get('library').version, sys.prefix"
    assert first.evaluate(question) == second.evaluate(question)
    assert first.evaluate(question)[1].startswith(str(cache))
    assert sum(map(made, drivers)) == 1

    with monkeypatch.context() as patch:
        patch.setenv("UV_OFFLINE", "uv would refuse to start with this value")
        assert share(GUEST, args=[2], requirements=[f" {wanted}"] * 2).arguments == (2,)

    worker = psutil.Process(first.evaluate("os.getpid()"))
    shutil.rmtree(cache)
    kill(worker)
    assert first.evaluate(question)[0] == "1.0"
    assert sum(map(made, drivers)) == 2

    newer = share(GUEST, on=drivers[0], requirements=[write_wheel(folder, "library", "2.0")])
    assert [each.evaluate(question)[0] for each in (first, newer)] == ["1.0", "2.0"]


def test_a_slow_making_can_time_out_or_be_killed_and_is_no_hang(
    start_driver, share, folder, cache, cleanup
):
    own, wheel = start_driver("--hang-timeout=0.3"), Path(write_wheel(folder, "late", "1.0"))
    server = cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))
    server.settimeout(PATIENCE)
    wanted = [f"late @ http://127.0.0.1:{server.getsockname()[1]}/{wheel.name}"]
    attempt = partial(share, GUEST, on=own, name="late", requirements=wanted)
    with pytest.raises(nnburst.MissedDeadlineError):
        attempt(timeout=2)
    with server.accept()[0]:
        assert own.model("late")["state"] == "loading" and "stuck" not in own.log.read_text()
        assert list(cache.glob("*/bin/python"))
        processes = own.processes()
        assert "uv" in of_living(psutil.Process.name, processes).values()
        own.kill()
        eventually(lambda: all(map(is_gone, processes)))
    own.start()
    late, content = attempt(wait=False), (folder / wheel.name).read_bytes()

    def serve():
        while True:
            with suppress(ConnectionError), server.accept()[0] as peer:
                body = content * peer.recv(65536).startswith(b"GET")
                head = f"HTTP/1.1 200 OK\r\nContent-Length: {len(content)}\r\nConnection: close"
                peer.sendall(f"{head}\r\n\r\n".encode() + body)

    in_thread(serve)
    assert late.evaluate("get('late').version") == "1.0"
    assert made(own) == 2


def test_a_failure_has_the_words_of_uv_and_leaves_nothing(share, cache, folder):
    with pytest.raises(InvalidArgumentError, match=r"(?s)uv cannot make .*unsatisfiable"):
        share(GUEST, requirements=["numpy<1.20"])
    with pytest.raises(InvalidArgumentError, match="Failed to parse"):
        share(GUEST, requirements=[f"numpy; touch {folder}/ran"])
    assert not (folder / "ran").exists()
    assert {path.suffix for path in cache.iterdir()} == {".lock"}


def test_names_keep_their_requirements_when_the_daemon_and_the_cache_are_gone(
    start_driver, folder, cache, cleanup
):
    wanted = write_wheel(folder, "library", "3.0")
    (folder / "tests").symlink_to(ROOT / "tests")
    config = folder / "c.toml"
    config.write_text(f'[models.listed]\nfactory = "{GUEST}"\nrequirements = ["{wanted}"]\n')
    own = start_driver("--config", config)
    arguments = GUEST, "--requirement", wanted, "--address", own.address
    assert cli("publish", "by_command", *arguments, cwd=folder).returncode == 0
    nnburst.publish("by_call", factory=GUEST, requirements=[wanted], address=own.address)
    own.kill()
    shutil.rmtree(cache)
    own.start()
    for name in "listed", "by_command", "by_call":
        shared = cleanup.enter_context(nnburst.share(name=name, address=own.address))
        assert shared.evaluate("get('library').version") == "3.0"
    assert made(own) == 2


def check_crossing(share, gate, name, driver, **environment):
    """Returns the object."""
    settings = {"batched": ["sums"], "pad": {"rows": 0}}
    guest = share(GUEST, name=name, args=values(), **settings, **environment)
    assert_same(guest.arguments, values())
    assert_same(map(guest.echo, values()), values())
    assert_same(next(guest.repeat(values(), 1)), values())
    nnburst.update(
        name, {str(n): value for n, value in enumerate(values())}, address=driver.address
    )
    assert_same(guest.state.values(), values())
    assert guest.evaluate("x is np.add", np.add)
    for expression, kind in {
        "np.ones(2).sum(3)": np.exceptions.AxisError,
        "np.ones(2) + np.array(['a'])": TypeError,
        "np.linalg.inv(np.zeros((2, 2)))": np.linalg.LinAlgError,
        "open('/no/such')": FileNotFoundError,
        "get('re').compile('(')": re.error,
    }.items():
        with pytest.raises(kind) as raised:
            guest.evaluate(expression)
        assert "cannot unpickle" not in str(raised.value)
    calls = [partial(guest.sums, np.ones((rows, 4 + rows))) for rows in (1, 2, 3)]
    for _ in range(2):
        assert [a["sums"].tolist() for a in queued(guest, gate, calls)] == [[5], [6] * 2, [7] * 3]
    assert max(driver.model(name)["batch_sizes"]) > 1
    return guest


def python_for_numpy_1():
    return sys.executable if VERSION in ("3.11", "3.12") else other_python("3.12")


def test_values_cross_to_numpy_1_and_its_own_protobuf(share, gate, name, driver):
    wanted = ["numpy==1.26.0", "protobuf==3.20.3", "cloudpickle==2.2.1"]
    guest = check_crossing(
        share, gate, name, driver, python=python_for_numpy_1(), requirements=wanted
    )
    modules = "numpy", "google.protobuf", "cloudpickle"
    assert guest.evaluate("[get(m).__version__ for m in x]", modules) == [
        "1.26.0",
        "3.20.3",
        "2.2.1",
    ]
    strings = guest.echo(np.array([["a", "ü"]], "T"))
    assert (strings.dtype, strings.tolist()) == (object, [["a", "ü"]])


def test_values_cross_from_a_caller_with_numpy_1(driver, folder):
    """That caller has nnburst on its path, and only what the client needs beside it."""
    old = folder / "old"
    assert uv("venv", "--python", python_for_numpy_1(), old).returncode == 0
    needed = "numpy<2", "cloudpickle", "hpack", "hyperframe", "protobuf", "uv"
    assert uv("pip", "install", "--quiet", "--python", old, *needed).stderr == ""
    source = f"""
import nnburst, numpy as np
from tests.support.crossing import assert_same, values
guest = nnburst.share({GUEST!r}, args=values(), requirements="numpy>=2", address={driver.address!r})
assert_same(guest.arguments, values())
assert_same(map(guest.echo, values()), values())
print(np.__version__[0], guest.evaluate("np.__version__[0], np.array(['a'], 'T')"))
"""
    path = os.pathsep.join(str(ROOT / part) for part in ("client", "server", "shared"))
    command, variables = [old / "bin/python", "-c", source], os.environ | {"PYTHONPATH": path}
    ran = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    assert ran.stdout == "1 ('2', array(['a'], dtype=object))\n", ran.stderr


@pytest.mark.parametrize("version", other_pythons() or ["3.14"])
def test_data_crosses_to_another_python_and_code_is_refused(share, gate, name, driver, version):
    environment = {"python": other_python(version), "requirements": []}
    guest = check_crossing(share, gate, name, driver, **environment)
    assert guest.evaluate("'%d.%d' % sys.version_info[:2]") == version
    strings = np.array(["a", None], np.dtypes.StringDType(na_object=None))
    assert_same([guest.echo(strings)], [strings])

    class Local:
        pass

    def refused(what, source, target):
        words = f"the {what}.* by value, and code of Python {source} cannot run in {target}"
        return pytest.raises(nnburst.Error, match=words)

    for value, what in (lambda: 1, "function .*<lambda>"), (Local(), "class .*Local"):
        with refused(what, VERSION, version):
            guest.echo([value])
    with refused("code of values", VERSION, version):
        guest.echo(values.__code__)
    with refused("function <lambda>", version, VERSION):
        guest.evaluate("lambda: 1")
    with refused("class Made", version, VERSION):
        guest.evaluate("type('Made', (), {'__module__': '__main__'})()")
    with refused("function .*<lambda>", VERSION, version):
        nnburst.update(name, {"f": lambda: 1}, address=driver.address)
    with refused("function .*<lambda>", VERSION, version):
        share(lambda: [1], **environment)
    with refused("class .*Local", VERSION, version):
        share(GUEST, args=[Local()], **environment)
    assert guest.echo(5) == 5 and driver.model(name)["restarts"] == 0


def test_two_versions_of_transformers_side_by_side(share):
    proxies = {}
    for version in "4.44.2", "5.0.0":
        wanted = [f"transformers=={version}"]
        proxies[version] = share("transformers:BertConfig", requirements=wanted, wait=False)
    for version, config in proxies.items():
        assert config.to_dict()["transformers_version"] == version
