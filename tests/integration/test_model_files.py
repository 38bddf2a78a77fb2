"""What a path means, when a file counts as changed, and what reading it costs."""

import os
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import psutil
import pytest

import nnburst
from nnburst import hal
from nnburst_shared.proto import hal_pb2 as pb
from nnburst_shared.system import memfd
from tests.support import onnx_models as models
from tests.support.bare import BareClient
from tests.support.drivers import client, finish, kill
from tests.support.needs import own_shm
from tests.support.waiting import eventually


def with_external_weights(folder, count):
    return models.save(
        models.add(np.ones(count)),
        Path(folder, "model.onnx"),
        save_as_external_data=True,
        location="weights",
        size_threshold=0,
    )


@pytest.mark.parametrize("count", [4, 200_000], ids=["small", "large"])
@pytest.mark.parametrize("place", [None, "/dev/shm"], ids=["disk", "tmpfs"])
@pytest.mark.parametrize("part", ["weights", "model"])
def test_a_write_through_a_mapping_is_a_change(driver, cleanup, count, place, part):
    folder = cleanup.enter_context(tempfile.TemporaryDirectory(dir=place))
    if part == "weights":
        path = with_external_weights(folder, count)
        weights = np.memmap(Path(folder, "weights"), np.float32, "r+")
    else:
        path = models.save(models.add(np.ones(count)), Path(folder, "model.onnx"))
        offset = path.read_bytes().index(np.ones(4, np.float32).tobytes())
        weights = np.memmap(path, np.float32, "r+", offset, (count,))
    x, loaded = np.zeros(count, np.float32), []
    for value in range(2, 5):
        weights[0] = weights[0] * 0 + value  # After the first, its page is already dirty.
        written = max(file.stat().st_ctime for file in Path(folder).iterdir())
        eventually(lambda t=written: time.time() > t + 0.06)
        loaded.append(cleanup.enter_context(nnburst.load(path, address=driver.address)))
    assert [model.run(x)["y"][0] for model in loaded] == [2, 3, 4]


@pytest.mark.parametrize("prefix", ["/proc/self/fd", "/dev/fd", "/proc/thread-self/fd"])
def test_a_descriptors_path_is_the_callers(driver, saved, folder, cleanup, prefix):
    def load(path):
        return cleanup.enter_context(nnburst.load(path, address=driver.address))

    def opened(descriptor):
        cleanup.callback(os.close, descriptor)
        return f"{prefix}/{descriptor}"

    path, deleted = saved(models.add(1)), saved(models.add(2))
    (folder / "link").symlink_to(by_name := opened(os.open(path, os.O_RDONLY)))
    gone = opened(os.open(deleted, os.O_RDONLY))
    deleted.unlink()
    os.write(in_memory := memfd.create("model"), models.add(3).SerializeToString())
    reading, writing = os.pipe()
    os.write(writing, models.add(4).SerializeToString())
    os.close(writing)
    beside = f"{opened(os.open(folder, os.O_RDONLY))}/{with_external_weights(folder, 1).name}"
    paths = by_name, folder / "link", gone, opened(in_memory), opened(reading), beside
    loaded = list(map(load, paths))
    assert [model.run([0])["y"] for model in loaded] == [1, 1, 2, 3, 4, 1]
    kill(driver.worker(path.stem))
    assert loaded[0].run([1])["y"] == 2
    with pytest.raises(nnburst.InvalidArgumentError, match="cannot read"):
        load(f"{prefix}/9999")


def test_other_paths_are_the_callers_too(driver, saved, folder, monkeypatch):
    monkeypatch.chdir(folder)
    path = saved(models.add(1))
    with hal.connect(driver.address) as connection:
        connection.device().prepare_model(
            f"/proc/self/cwd/{path.name}",
            cache=hal.Cache("/proc/self/cwd/a", "/proc/self/cwd/b", bytes(32)),
            options={"optimized_model_filepath": "optimised"},
        )
    assert {"a", "b", "optimised"} < set(os.listdir(folder))
    with BareClient(driver.address) as bare:
        model = pb.Model(file=pb.ModelFile(path=b"/dev/fd/2"))
        reply = bare.device.prepareModel(pb.PrepareModelRequest(device=bare.cpu, id=1, model=model))
        assert "/proc/self" in reply.status.message


def test_serve_takes_a_descriptors_path(start_driver, saved):
    prefix = ["sh", "-c", 'exec "$@" 9<"$0"', saved(models.add(1))]
    own = start_driver("/dev/fd/9", prefix=prefix)
    with nnburst.load("9", address=own.address) as model:
        assert model.run([1])["y"] == 2


def test_a_client_with_other_mounts_gets_its_own_file(driver, saved, folder):
    own_shm("1m")
    ours, drivers = saved(models.add(100)), saved(models.add([1]))
    mount = 'mount --bind "$0" "$1" && shift && exec "$@"'
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, ours, drivers]
    script = 'print(nnburst.load(sys.argv[1], address=sys.argv[2]).run([0])["y"])'
    with client(script, drivers, driver.address, prefix=prefix) as child:
        assert finish(child) == "[100.]\n"


def peak_bytes(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024


def test_many_clients_cost_one_reading_and_one_copy_of_the_weights(start_driver, saved):
    own, count = start_driver(), 16 << 20
    model = models.add(np.ones(count))
    model.graph.doc_string = "It has the word location, so the daemon must parse it."
    path = saved(model)
    size, daemon = path.stat().st_size, psutil.Process(own.process.pid)
    own.await_rest()
    read, peak = daemon.io_counters().read_chars, peak_bytes(daemon)

    def load(_):
        return nnburst.load(path, address=own.address)

    with ExitStack() as stack, ThreadPoolExecutor(8) as threads:
        for loaded in threads.map(load, range(8)):
            stack.enter_context(loaded)
        worker = own.worker(path.stem)
        resident = [process.memory_info().rss for process in (daemon, worker)]
        for loaded in threads.map(load, range(200)):
            loaded.close()
        assert peak_bytes(daemon) - peak < size / 2
        assert daemon.memory_info().rss - resident[0] < 8e6
        assert worker.memory_info().rss - resident[1] < 8e6
        assert worker.memory_full_info().uss < 1.5 * size
        kind = subprocess.check_output(["stat", "-fc%T", path], text=True).strip()
        if kind != "tmpfs":  # There a file's times prove nothing, so each load reads it.
            assert daemon.io_counters().read_chars - read < 1.5 * size
