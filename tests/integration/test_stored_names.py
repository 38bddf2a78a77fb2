"""Published names and their updates outlive the daemon's death, but not `stop` or `unpublish`."""

import json
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import onnx
import pytest

import nnburst
from nnburst.cli.control import read_status
from nnburst_shared.system.address import default_path
from tests.support import onnx_models
from tests.support.drivers import Driver, cli, of_living
from tests.support.needs import need_module
from tests.support.objects import Weights
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

X = np.zeros(4, np.float32)


def adder(value):
    text = f"""
        <ir_version: 9, opset_import: ["": 17]>
        adder (float[4] x) => (float[4] y) <float[4] w = {{{", ".join([str(value)] * 4)}}}>
        {{ y = Add(x, w) }}
    """
    return onnx.parser.parse_model(text)


@pytest.fixture
def own(folder, monkeypatch, cleanup):
    """Starts drivers whose temporary files lie in `folder / "tmp"`."""
    (folder / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder / "tmp"))
    return lambda *arguments: cleanup.enter_context(Driver(folder, *arguments))


def restart(driver):
    driver.kill()
    driver.start()


def left(folder):
    links = of_living(os.readlink, Path("/dev/shm").glob("nnburst-version-*/.nnburst-names"))
    in_memory = [link.parent for link, names in links.items() if names.startswith(str(folder))]
    return [*(folder / "tmp").glob("nnburst-*"), *folder.glob("*.names"), *in_memory]


def save(kind, folder):
    if kind == "bytes":
        return adder(1).SerializeToString()
    if kind == "pt2":
        torch = need_module("torch")

        class Adder(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.w = torch.nn.Parameter(torch.ones(4))

            def forward(self, x):
                return x + self.w

        torch.export.save(torch.export.export(Adder(), (torch.zeros(4),)), folder / "model.pt2")
        return folder / "model.pt2"
    model = adder(1)
    model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(X + 1, "w"))
    outside = {"save_as_external_data": kind == "external", "size_threshold": 0}
    onnx.save(model, folder / "model.onnx", location="model.data", **outside)
    return folder / "model.onnx"


def added(model):
    return next(iter(model.run(X).values()))[0], model.version


@pytest.mark.parametrize(
    "kind", ["file", "bytes", "external", pytest.param("pt2", marks=pytest.mark.slow)]
)
def test_a_model_and_its_updates_come_back(own, folder, kind, cleanup):
    driver = own()
    nnburst.publish("m", save(kind, folder), address=driver.address, threads=1, idle_unload=99)
    model = cleanup.enter_context(nnburst.load("m", address=driver.address))
    for path in folder.glob("model.*"):
        path.unlink()
    for version in 1, 2, 3:
        restart(driver)
        assert added(model) == (version, version)
        nnburst.update("m", {"w": X + version + 1}, address=driver.address)
    assert driver.model("m")["options"] == {"threads": 1}
    nnburst.unpublish("m", address=driver.address)
    eventually(lambda: not left(folder))
    restart(driver)
    assert not driver.status()["models"]


def test_an_object_and_its_updates_come_back(own, folder, cleanup):
    driver = own()
    nnburst.publish("w", factory=Weights, stateful=False, replicas=2, address=driver.address)
    weights = cleanup.enter_context(nnburst.share(name="w", address=driver.address))
    for step in 1, 2, 3:
        state = {"a": X + step, "b": X + step, "step": step}
        assert nnburst.update("w", state, address=driver.address) == step + 1
        restart(driver)
        assert weights.values() == [step] * 3
    assert len(driver.status()["models"]) == 2 and len(left(folder)) == 3
    assert cli("stop", "--address", driver.address).returncode == 0
    driver.process.wait()
    assert not left(folder)


def test_an_object_is_not_brought_back_from_edited_code(own, folder, monkeypatch):
    (folder / "edited.py").write_text("def build(): return [1]")
    monkeypatch.syspath_prepend(folder)
    nnburst.publish("e", factory="edited:build", address=(driver := own()).address)
    (folder / "edited.py").write_text("def build(): return [22]")
    restart(driver)
    with pytest.raises(nnburst.InvalidArgumentError, match=r"edited\.py' has changed"):
        nnburst.share(name="e", address=driver.address)
    assert nnburst.publish("e", factory="edited:build", address=driver.address) == 2


def test_a_served_file_keeps_its_updates_until_the_file_changes(own, folder):
    onnx_models.save(adder(1), path := folder / "m.onnx")
    (folder / "config.toml").write_text("models.m.path = 'm.onnx'")
    driver = own("--config", folder / "config.toml")
    with nnburst.load("m", address=driver.address) as model:
        nnburst.update("m", {"w": X + 5}, address=driver.address)
        restart(driver)
        driver.process.send_signal(signal.SIGHUP)
        eventually(lambda: "is applied" in driver.log.read_text())
        assert added(model) == (5, 2)
        onnx_models.save(adder(7), path)
        restart(driver)
        assert added(model) == (7, 1)
    assert not left(folder)


def test_a_driver_on_demand_comes_back_with_its_names(on_demand):
    nnburst.publish("m", adder(1).SerializeToString())
    with nnburst.load("m") as model:
        os.kill(read_status(default_path())["pid"], signal.SIGKILL)
        eventually(lambda: not model._resilient.is_connected)
        assert added(model) == (1, 1)


def test_stop_ends_the_names_of_a_dead_driver(own, folder):
    nnburst.publish("m", adder(1).SerializeToString(), address=(driver := own()).address)
    driver.kill()
    with Driver(folder / "tmp"):  # Another driver leaves them alone.
        assert len(left(folder)) == 2
    assert cli("stop", "--address", driver.address).returncode == 0
    assert not left(folder)


@pytest.mark.parametrize("damage", ["later", "cut", "content", "open"])
def test_a_name_that_cannot_be_read_is_logged_and_harms_no_other(own, folder, damage):
    driver = own()
    for name in "ab":
        nnburst.publish(name, adder(1).SerializeToString(), address=driver.address)
    driver.kill()
    path = next(p for p in folder.glob("*.names/*") if json.loads(p.read_text())["name"] == "a")
    record = json.loads(path.read_text())
    if damage == "content":
        shutil.rmtree(record["files_in"])
    elif damage == "open":
        path.parent.chmod(0o777)
    else:
        path.write_text(
            (json.dumps(record | {"format": 2}) + "\n")[: 20 if damage == "cut" else None]
        )
    driver.start()
    assert [row["name"] for row in driver.status()["models"]] == ["b"] * (damage != "open")
    assert "cannot be brought back" in driver.log.read_text() and path.exists()


def test_what_a_cleaner_has_deleted_is_stored_again(own, folder):
    nnburst.publish("m", adder(1).SerializeToString(), address=(driver := own()).address)
    for path in left(folder):
        shutil.rmtree(path, ignore_errors=True)
    eventually(
        lambda: any(
            Path(json.loads(p.read_text())["model"]["path"]).exists()
            for p in folder.glob("*.names/*.json")
        )
    )
    restart(driver)
    with nnburst.load("m", address=driver.address) as model:
        assert added(model) == (1, 1)
