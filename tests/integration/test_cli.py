import json
import subprocess
import sys

import numpy as np
import pytest

from tests.support import onnx_models as models
from tests.support.drivers import ROOT, cli
from tests.support.onnx_models import build, node, value
from tests.support.open_inference import strict_loads

A, B = np.float32([1, 2]), np.float32([10, 20])


@pytest.fixture
def run(driver, folder):
    inputs = [value("a", ["n"]), value("b=c", ["n"])]
    model = build([node("Add", ["a", "b=c"], ["file"])], inputs, [value("file", ["n"])])
    models.save(model, folder / "sum.onnx")
    np.save(folder / "a.npy", A)
    np.save(folder / "b=.npy", B)
    np.savez(folder / "both.npz", **{"a": A, "b=c": B})
    (folder / "a.json").write_text("[1, 2.0]")
    both = '{"a": [1, 2],\r\n "b=c": [1e1, 20]}\r\n'
    for encoding in "utf-8", "utf-8-sig", "utf-16":
        (folder / f"{encoding}.json").write_text(both, encoding)

    def run(*arguments, **keywords):
        return cli("run", *arguments, "--address", driver.address, cwd=folder, **keywords)

    return run


@pytest.mark.parametrize(
    "inputs",
    [
        "a=a.npy b=c=b=.npy",
        "both.npz",
        "a=a.json b=c=both.npz",
        "utf-8.json",
        "utf-8-sig.json",
        "utf-16.json",
        "a=- b=c=b=.npy",
    ],
)
def test_run_reads_npy_npz_and_json(run, inputs):
    assert json.loads(run("sum.onnx", *inputs.split(), input="[1, 2]").stdout) == {"file": [11, 22]}


@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_run_reads_and_writes_nan_and_the_infinities(run, folder, dtype):
    models.save(models.unary("Neg", ["n", 2], dtype), folder / "neg.onnx")
    printed = run(
        "neg.onnx", "-", input='[[null, "NaN"], ["Infinity", -Infinity], [NaN, 1]]'
    ).stdout
    assert strict_loads(printed) == {"y": [["NaN", "NaN"], ["-Infinity", "Infinity"], ["NaN", -1]]}


def test_run_leaves_a_string_that_spells_nan(run, folder):
    models.save(models.unary("Identity", ["n"], object), folder / "text.onnx")
    assert strict_loads(run("text.onnx", "-", input='["NaN"]').stdout) == {"y": ["NaN"]}
    assert "expects strings" in run("text.onnx", "-", input="[null]").stderr


def test_run_saves_npz_and_needs_no_name_for_one_input(run, folder):
    assert run("sum.onnx", "-o", "out.npz", "both.npz").returncode == 0
    with np.load(folder / "out.npz") as outputs:
        assert outputs["file"].tolist() == [11, 22]
    models.save(models.unary("Identity", ["n"], object), folder / "text.onnx")
    assert run("text.onnx", "-", "-o", "out.npz", input='["é", "b"]').returncode == 0
    with np.load(folder / "out.npz") as outputs:
        assert outputs["y"].tolist() == ["é", "b"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("none.onnx", "'none.onnx' is neither a file nor a served model"),
        ("a.npy", "a.npy' as an ONNX model"),
        ("sum.onnx a=a.npy", "missing input 'b=c'"),
        ("sum.onnx a.npy", "say which input 'a.npy' is"),
        ("sum.onnx z=a.npy", "no input 'z'"),
        ("sum.onnx a=none.npy", "cannot read 'none.npy': No such file"),
        ("sum.onnx a=sum.onnx", "cannot read 'sum.onnx' as .npy, .npz or JSON"),
        ("sum.onnx a=a.npy both.npz", "'a' is given twice"),
        ("sum.onnx both.npz -o none/out.npz", "cannot write 'none/out.npz'"),
    ],
)
def test_run_names_what_is_wrong(run, arguments, message):
    result = run(*arguments.split())
    assert result.returncode == 1
    assert message in result.stderr
    assert "Traceback" not in result.stderr


def test_serve_status_and_stop(start_driver, folder):
    path = models.save(models.add(1), folder / "plus\x1bone.onnx")
    own = start_driver(path)
    at = "--address", own.address
    worker = own.worker(path.stem)
    assert json.loads(cli("run", path.stem, "-", *at, input="[1]").stdout) == {"y": [2]}
    status = json.loads(cli("status", "--json", *at).stdout)
    assert status["pid"] == own.process.pid
    [cpu] = [device for device in status["devices"] if device["name"] == "cpu"]
    assert cpu["type"] == "CPU"
    assert cpu["capabilities"]["threads"] >= 1
    [row] = status["models"]
    assert (row["name"], row["state"]) == (path.stem, "ready")
    assert (row["worker_pid"], row["executions"]) == (worker.pid, 1)
    assert row["placement"] == {"cpu": 1}
    assert "plus\\x1bone  ready" in cli("status", *at).stdout
    assert "\x1b" not in own.log.read_text()
    assert cli("stop", *at).returncode == own.process.wait() == 0
    assert "no driver answers" in cli("status", *at).stderr


def test_serve_names_a_missing_model(folder):
    result = cli("serve", "typo.onnx", "--address", folder / "s")
    assert (result.returncode, list(folder.iterdir())) == (1, [])
    assert "typo.onnx': No such file" in result.stderr


def test_demo_and_bench():
    command = [sys.executable, "examples/demo.py"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    for digit in 2, 4, 7, 9:
        assert f"smudged {digit}; the model reads {digit}" in result.stdout
    for row in "in-process", "channel, call.run()", "grpc, model.run()":
        assert f"\n{row}" in result.stdout
