"""No change to a file alters a model that is loaded from it, or escapes the next load."""

import os
import subprocess

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import nnburst
from nnburst import hal
from tests.support import onnx_models as models
from tests.support import tflite_models
from tests.support.drivers import kill, run_client
from tests.support.needs import need, need_module
from tests.support.onnx_models import build, graph, node, value

WIDTH = 256
X = np.ones((1, WIDTH), np.float32)
W = np.arange(WIDTH * WIDTH, dtype=np.float32).reshape(WIDTH, WIDTH) % 7
ENDS = [value("x", X.shape)], [value("y", None)]


def outside(model, path):
    external = {"location": "weights", "size_threshold": 100, "convert_attribute": True}
    return models.save(model, path, save_as_external_data=True, **external)


def plain(operator="Add"):
    return build([node(operator, ["x", "w"], ["y"])], *ENDS, w=W)


def branching(inner=(), **weights):
    """The engine cannot fold the branch into the main graph, since it depends on the input."""
    branch = graph([*inner, node("Add", ["x", "w"], ["z"])], [], [value("z", None)], **weights)
    other = graph([node("Neg", ["x"], ["z"])], [], [value("z", None)])
    nodes = [
        node("ReduceMax", ["x"], ["top"], keepdims=0),
        node("Cast", ["top"], ["any"], to=onnx.TensorProto.BOOL),
        node("If", ["any"], ["y"], then_branch=branch, else_branch=other),
    ]
    return build(nodes, *ENDS)


def constant():
    return node("Constant", [], ["w"], value=onnx.numpy_helper.from_array(W))


def optimised(model, path, **entries):
    (options := ort.SessionOptions()).optimized_model_filepath = str(path)
    options.log_severity_level = 3
    for key, text in entries.items():
        options.add_session_config_entry(f"session.{key}", text)
    ort.InferenceSession(model.SerializeToString(), options)
    return path


def prepacked(path):
    entries = {
        "optimized_model_external_initializers_file_name": "weights",
        "save_external_prepacked_constant_initializers": "1",
    }
    return optimised(plain("MatMul"), path, **entries)


FILES = {
    "inline": lambda path: (models.save(plain(), path), {}),
    "initialiser": lambda path: (outside(plain(), path), {}),
    "attribute": lambda path: (
        outside(build([constant(), node("Add", ["x", "w"], ["y"])], *ENDS), path),
        {},
    ),
    "subgraph": lambda path: (outside(branching(w=W), path), {}),
    "subgraph's attribute": lambda path: (outside(branching([constant()]), path), {}),
    "subgraph, Python module": lambda path: (
        outside(branching(w=W), path),
        {"disabled_optimizers": ["ConstantFolding"]},
    ),
    "prepacked": lambda path: (prepacked(path), {}),
    "buffers used directly": lambda path: (
        outside(plain(), path),
        {"session.use_external_initializer_file_buffers_directly": True},
    ),
    "ORT format": lambda path: (optimised(plain(), path, save_model_format="ORT"), {}),
    "mapped ORT format": lambda path: (
        optimised(plain(), path, save_model_format="ORT"),
        {
            "session.use_memory_mapped_ort_model": True,
            "session.use_ort_model_bytes_directly": True,
            "session.use_ort_model_bytes_for_initializers": True,
        },
    ),
}


def spoil(folder, check):
    """Overwrites every file in place and then truncates it, with a check after each."""
    for path in folder.iterdir():
        with open(path, "r+b") as file:
            file.write(b"\xff" * path.stat().st_size)
    check()
    for path in folder.iterdir():
        os.truncate(path, 0)
    check()


def check_unharmed(driver, name, folder, run, expected):
    worker = driver.worker(name)
    assert not [area for area in worker.memory_maps() if area.path.startswith(str(folder))]
    spoil(folder, lambda: [np.testing.assert_array_equal(run(), expected) for _ in range(4)])
    assert driver.worker(name) == worker


@pytest.mark.parametrize("kind", FILES)
def test_an_onnx_model_is_unharmed(driver, folder, name, kind):
    path, options = FILES[kind](folder / f"{name}.onnx")
    expected = X @ W if kind == "prepacked" else X + W
    options = {"logid": name, **options}  # So that no other test has loaded it.
    with nnburst.load(path, address=driver.address, options=options) as model:
        check_unharmed(driver, name, folder, lambda: model.run(X)["y"], expected)
        kill(driver.worker(name))
        with pytest.raises(nnburst.Error, match="is empty"):
            model.run(X)


@pytest.mark.parametrize("kind", ["subgraph", "mapped ORT format"])
def test_a_name_comes_back_unharmed(driver, folder, publish, name, kind):
    path, options = FILES[kind](folder / "net.onnx")
    publish(path, options=options)
    with nnburst.load(name, address=driver.address) as model:
        spoil(folder, lambda: kill(driver.worker(name)))
        np.testing.assert_array_equal(model.run(X)["y"], X + W)


def test_a_model_given_as_bytes_is_unharmed(driver, folder):
    content = outside(branching(w=W), folder / "net.onnx").read_bytes()
    options = {"session.model_external_initializers_file_folder_path": folder}
    with nnburst.load(content, address=driver.address, options=options) as model:
        spoil(folder, lambda: np.testing.assert_array_equal(model.run(X)["y"], X + W))


def test_weights_in_options_are_unharmed(driver, folder, saved):
    path = saved(plain())
    (inner := folder / "mapped").mkdir()
    (mapped := np.memmap(inner / "w", np.float32, "w+", shape=W.shape))[...] = 2 * W
    options = {"add_initializer": {"w": mapped}}
    with nnburst.load(path, address=driver.address, options=options) as model:
        check_unharmed(driver, path.stem, inner, lambda: model.run(X)["y"], X + 2 * W)
        kill(driver.worker(path.stem))
        np.testing.assert_array_equal(model.run(X)["y"], X + 2 * W)


def test_a_model_from_the_cache_is_unharmed(start_driver, folder):
    own, cache = start_driver(), hal.Cache(folder / "model", folder / "data", bytes(32))
    with hal.connect(own.address) as connection:
        connection.device().prepare_model(plain().SerializeToString(), cache=cache).close()
    other = start_driver()
    with hal.connect(other.address) as connection:
        prepared = connection.device().prepare_model_from_cache(cache)
        [row] = other.status()["models"]

        def run():
            prepared.execute(hal.Request([X], [y := np.empty_like(W)]))
            return y

        check_unharmed(other, row["name"], folder, run, X + W)


def test_a_litert_model_is_unharmed(driver, folder, name):
    need_module("ai_edge_litert")
    tensors = [{"name": "x", "shape": X.shape}, W, {"name": "y", "shape": W.shape}]
    content = tflite_models.chain(tensors, [("ADD", [0, 1], [2])], [0], [2])
    (folder / f"{name}.tflite").write_bytes(content)
    with nnburst.load(folder / f"{name}.tflite", address=driver.address) as model:
        check_unharmed(driver, name, folder, lambda: model.run(X)["y"], X + W)


@pytest.mark.slow
def test_a_pytorch_model_is_unharmed(driver, folder, name):
    torch = need_module("torch")
    layer = torch.nn.Linear(WIDTH, WIDTH, bias=False)
    layer.weight.data = torch.tensor(W.T.copy())
    torch.export.save(torch.export.export(layer, (torch.tensor(X),)), folder / f"{name}.pt2")
    with nnburst.load(folder / f"{name}.pt2", address=driver.address) as model:
        check_unharmed(driver, name, folder, lambda: model.run(X)["output"], X @ W)


@pytest.mark.parametrize("upper", ["tmpfs", "disk", "volatile disk"])
def test_a_write_through_a_mapping_is_a_change_on_overlayfs(folder, upper):
    """Where the file's times can be trusted, an unchanged file is still not read again."""
    mounts = f"""
        cd "$0" && mkdir -p lower top merged
        {"mount -t tmpfs tmpfs top" if upper == "tmpfs" else ""}
        mkdir -p top/upper top/work
        layers=lowerdir=lower,upperdir=top/upper,workdir=top/work
        {"layers=$layers,volatile" if "volatile" in upper else ""}
        mount -t overlay overlay -o "$layers" merged && cd - >/dev/null && exec "$@"
    """
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", mounts]
    (trial := folder / "trial").mkdir()
    need(not subprocess.run([*prefix, trial, "true"], capture_output=True).returncode, "overlayfs")
    script = """
        import psutil, time
        from pathlib import Path
        from tests.support import onnx_models as models
        from tests.support.drivers import Driver
        from tests.support.waiting import eventually

        x, path = np.zeros(500_000, np.float32), Path(sys.argv[1], "merged", "model.onnx")
        offset = models.save(models.add(x + 1), path).read_bytes().index((x[:4] + 1).tobytes())
        weights = np.memmap(path, np.float32, "r+", offset, x.shape)
        with Driver(sys.argv[1]) as driver:
            for number in range(2, 5):
                weights[0] = weights[0] * 0 + number  # After the first, its page is already dirty.
                eventually(lambda: time.time() > path.stat().st_ctime + 0.06)
                print((model := nnburst.load(path, address=driver.address)).run(x)["y"][0])
            before = (daemon := psutil.Process(driver.process.pid)).io_counters().read_chars
            nnburst.load(path, address=driver.address).close()
            print(daemon.io_counters().read_chars - before > x.nbytes)
    """
    *answers, is_read_again = run_client(script, folder, prefix=[*prefix, folder]).split()
    assert answers == ["2.0", "3.0", "4.0"]
    kind = subprocess.check_output(["stat", "-fc%T", folder], text=True).strip()
    assert is_read_again == str("tmpfs" in (upper, kind))
