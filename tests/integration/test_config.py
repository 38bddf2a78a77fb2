"""`serve` with names, options and a config file."""

import pickle
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import nnburst
from tests.support import onnx_models as models
from tests.support import sequence_models
from tests.support.drivers import ROOT, Driver, cli, kill
from tests.support.waiting import eventually, in_thread

GREETER = """
import os
class Greeter:
    def __init__(self, word, mark="."):
        self.word, self.mark, self.count = word, mark, 0
    def greet(self, names):
        self.count += 1
        return [f"{self.word} {name}{self.mark}" for name in names]
    def directory(self):
        return os.getcwd()
"""


@pytest.fixture
def configured(folder, cleanup):
    """Starts a driver from a file beside one.onnx, two.onnx and greeter.py."""
    for number, stem in enumerate(["one", "two"], 1):
        models.save(models.add(number), folder / f"{stem}.onnx")
    (folder / "greeter.py").write_text(GREETER)

    def start(text, *arguments):
        (folder / "serve.toml").write_text(text)
        return cleanup.enter_context(Driver(folder, "--config", folder / "serve.toml", *arguments))

    return start


@pytest.fixture
def hang_up(folder):
    """Has a driver read a new file, and returns what it logs."""

    def hang_up(driver, text=None):
        if text is not None:
            (folder / "serve.toml").write_text(text)
        before = len(driver.log.read_text())
        driver.process.send_signal(signal.SIGHUP)
        ends = "is applied", "nothing is changed"
        eventually(lambda: any(end in driver.log.read_text()[before:] for end in ends))
        return driver.log.read_text()[before:]

    return hang_up


def added(driver, name):
    with nnburst.load(name, address=driver.address) as model:
        return model.run([0])["y"][0]


def test_names_and_options_on_the_command_line(start_driver, folder):
    plain = models.save(models.add(1), folder / "lr=0.1.onnx")
    own = start_driver(plain, f"named={plain}", "--max-batch", "4", "--device", "cpu")
    assert added(own, "named") == added(own, "lr=0.1") == 1
    assert [row["options"] for row in own.status()["models"]] == [{"max_batch": 4}] * 2
    for words, message in [
        ([f"a={plain}", f"a={plain}"], "two models would be served as 'a'"),
        ([plain, "--device", "gpu"], "no device 'gpu'"),
        (["--max-batch", "4"], "--max-batch is for served models"),
        (["--config", folder / "missing.toml"], "missing.toml"),
    ]:
        assert message in cli("serve", *words, "--address", folder / "other").stderr


def test_a_file_with_flags_models_and_an_object(configured, folder):
    models.save(sequence_models.running_sum(), folder / "sum.onnx")
    own = configured(
        """
        feature-level = 7
        max_batch = 2
        http = "127.0.0.1:0"
        [models.one]
        path = "one.onnx"
        threads = 1
        timeout = 60
        options = { "session.use_env_allocators" = "0" }
        [models."running.sum"]
        path = "./sum.onnx"
        max_batch = 8
        state = { next_total = "total" }
        [models.greeter]
        factory = "greeter:Greeter"
        args = ["Hello"]
        kwargs = { mark = "!" }
        batched = ["greet"]
        replicas = 2
        """,
        "--feature-level=6",
    )
    assert own.status()["feature_level"] == 6 and own.status()["http"]
    assert own.model("one")["options"] == {
        "threads": 1,
        "max_batch": 2,
        "options": {"session.use_env_allocators": "0"},
    }
    with nnburst.load("running.sum", address=own.address) as stream:
        assert [stream.run([[1, 1, 1]])["y"][0, 0] for _ in range(2)] == [1, 2]
    same = {"args": ["Hello"], "kwargs": {"mark": "!"}, "batched": ["greet"], "replicas": 2}
    with (
        nnburst.share(name="greeter", address=own.address) as greeter,
        pickle.loads(pickle.dumps(greeter)) as copy,
        nnburst.share("greeter:Greeter", name="greeter", address=own.address, **same) as by_factory,
    ):
        for proxy in greeter, copy, by_factory:
            assert proxy.greet(["you"]) == ["Hello you!"] and proxy.directory() == str(folder)
        assert [row["name"] for row in own.status()["models"]].count("greeter") == 2
    with pytest.raises(nnburst.InvalidArgumentError, match=r"share\(name='greeter'\)"):
        nnburst.load("greeter", address=own.address)
    with pytest.raises(nnburst.InvalidArgumentError, match="get it with load"):
        nnburst.share(name="one", address=own.address)


def test_a_hang_up_changes_only_what_differs(configured, hang_up, folder, cleanup):
    def table(name, stem, more=""):
        return f'[models.{name}]\npath = "{stem}.onnx"\n{more}\n'

    models.save(models.two_layers(1), folder / "layers.onnx")
    kept = table("kept", "layers")
    own = configured(kept + table("changed", "one") + table("gone", "two"))
    nnburst.update("kept", models.layer_weights(5), address=own.address)
    nnburst.publish("published", models.add(9).SerializeToString(), address=own.address)
    worker, follower = own.worker("kept"), nnburst.load("changed", address=own.address)
    cleanup.enter_context(follower)
    (folder / "layers.onnx").unlink()

    text = "threads = 1\n" + kept + table("changed", "two", "max_batch = 2") + table("new", "one")
    assert "threads has changed, which needs a restart" in hang_up(own, text)
    assert (follower.run([0])["y"][0], follower.version) == (2, 2)
    assert (added(own, "new"), added(own, "published")) == (1, 9)
    eventually(lambda: not own.model("gone"))
    assert (own.worker("kept"), own.model("kept")["version"]) == (worker, 2)

    models.save(models.add(3), folder / "two.onnx")
    (folder / "one.onnx").write_bytes(b"no model")
    assert "'new' is not changed" in hang_up(own)
    assert (follower.run([0])["y"][0], added(own, "new")) == (3, 1)

    hang_up(own, "idle_unload = 0.2\n" + kept)
    eventually(lambda: own.model("kept")["state"] == "unloaded")
    with nnburst.load("kept", address=own.address) as model:
        assert model.run(np.zeros((1, 4), np.float32))["y"][0, 0] == 5


def test_a_bad_file_changes_nothing(configured, hang_up):
    own = configured('[models.a]\npath = "one.onnx"')
    for fault in "[models", "[models.b]", '[models.b]\npath = "no.onnx"', 'device = "none"':
        assert "nothing is changed" in hang_up(own, f'[models.a]\npath = "two.onnx"\n{fault}')
        assert added(own, "a") == 1
    hang_up(own, '[models.a]\npath = "two.onnx"')
    assert added(own, "a") == 2


def test_an_object_is_built_again_only_if_its_table_changes(configured, hang_up, cleanup):
    table = '[models.g]\nfactory = "greeter:Greeter"\nstateful = true\nargs = ["{}"]\n'
    own = configured(table.format("Hi"))
    greeter = cleanup.enter_context(nnburst.share(name="g", address=own.address))
    greeter.greet([])
    hang_up(own, table.format("Hi") + "call_timeout = 50")
    assert (greeter.greet(["a"]), greeter.count) == (["Hi a."], 2)
    for change in lambda: hang_up(own, table.format("Bye")), lambda: kill(own.worker("g")):
        change()
        with pytest.raises(nnburst.StateLostError):
            greeter.greet(["a"])
        assert (greeter.greet(["a"]), greeter.count) == (["Bye a."], 1)


def test_a_proxy_follows_the_settings_of_its_name(configured, hang_up, cleanup, folder):
    shutil.copy(ROOT / "tests/support/objects.py", folder)
    table = '[models.t]\nfactory = "objects:Tool"\n'
    own = configured(table + "replicas = 2\nstateful = false")
    tool = cleanup.enter_context(nnburst.share(name="t", address=own.address))

    def pids():
        with ThreadPoolExecutor(4) as threads:
            return set(threads.map(tool.apply, [lambda t: time.sleep(0.02) or t.pid] * 12))

    for replicas in 1, 3, 2, 1:
        hang_up(own, f"{table}replicas = {replicas}\nstateful = false")
        eventually(lambda replicas=replicas: len(pids()) == replicas)
    hang_up(own, table)
    assert tool.add() == 1
    kill(own.worker("t"))
    with pytest.raises(nnburst.StateLostError):
        tool.add()
    hang_up(own, table + "call_timeout = 0.2")
    eventually(lambda: in_thread(tool.apply, lambda _: time.sleep(0.4)).exception())
    hang_up(own, table)
    eventually(lambda: not in_thread(tool.apply, lambda _: time.sleep(0.4)).exception())


def test_a_model_that_loads_too_slowly_is_not_served(configured, puppet):
    slow = puppet(on_prepare="hold")
    own = configured(f'[models.slow]\npath = "{slow.path}"\ntimeout = 0.5')
    eventually(lambda: "'slow' is not served" in own.log.read_text() and not own.model("slow"))


def test_a_fault_stops_the_start_before_anything_is_made(folder):
    (folder / "bad.toml").write_text('address = "d.sock"\n[models.a]\npath = "nowhere.onnx"')
    result = cli("serve", "--config", "bad.toml", cwd=folder)
    assert result.returncode == 1 and [path.name for path in folder.iterdir()] == ["bad.toml"]
    assert f"'bad.toml': models.a: cannot read '{folder}/nowhere.onnx'" in result.stderr
