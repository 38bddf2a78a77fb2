"""`keep`, the end of an object, and one object for callers in different directories."""

import asyncio
import atexit
import os
import shutil
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing
from functools import partial
from pathlib import Path

import onnxruntime
import psutil
import pytest

import nnburst
from tests.support import onnx_models
from tests.support.drivers import ROOT, client, is_gone
from tests.support.gates import queued
from tests.support.objects import Tool
from tests.support.waiting import PATIENCE, eventually


def test_an_object_outlives_its_last_client_for_that_long(share, driver, name):
    with share(name=name, keep=2) as tool:
        worker, _ = psutil.Process(tool.pid), tool.add()
    eventually(lambda: not driver.model(name)["client_pids"])
    with share(name=name) as tool:  # The longest wish counts.
        assert (tool.pid, tool.add()) == (worker.pid, 2)
    eventually(lambda: not driver.model(name)["client_pids"])
    assert not is_gone(worker)
    eventually(lambda: is_gone(worker) and not driver.model(name))


def test_a_file_outlives_a_client_that_is_killed(driver, saved):
    path = saved(onnx_models.relu())
    script = (
        "model = nnburst.load(sys.argv[1], address=sys.argv[2], keep=2); print(flush=True); input()"
    )
    with client(script, path, driver.address) as child:
        child.stdout.readline()
        child.kill()
    name = Path(path).stem
    eventually(lambda: not driver.model(name)["client_pids"])
    assert driver.model(name)["state"] == "ready"
    eventually(lambda: not driver.model(name))


def test_it_keeps_an_idle_driver_alive(share, start_driver):
    driver = start_driver("--idle-exit", "1")
    nnburst.release(share(on=driver, keep=3))
    with pytest.raises(subprocess.TimeoutExpired):
        driver.process.wait(2)
    assert driver.process.wait(10) == 0


def test_a_tool_finds_its_object_again_from_another_directory(on_demand, folder):
    script = "import nnburst; print(nnburst.share('tests.support.objects:Tool', keep=60).add())"
    (folder / "other").mkdir()
    run = partial(subprocess.check_output, env=os.environ | {"PYTHONPATH": str(ROOT)}, text=True)
    counts = [run([sys.executable, "-c", script], cwd=at) for at in (folder, folder / "other")]
    assert counts == ["1\n", "2\n"]


def test_a_building_goes_on_for_the_next_run(share, driver, gate, name):
    factory = partial(lambda path: (tool := Tool(), tool.hold(path))[0], gate.getsockname())
    early = share(factory, name=name, keep=5, wait=False)
    with gate.accept()[0]:
        nnburst.release(early)
        worker = eventually(lambda: not (row := driver.model(name))["client_pids"] and row)
    assert share(factory, name=name).pid == worker["worker_pid"]


@pytest.mark.parametrize("keep", [-1, float("nan"), "600", True, None])
def test_a_bad_keep_is_refused(share, driver, keep):
    for attempt in share, partial(nnburst.load, "a.onnx", address=driver.address):
        with pytest.raises(nnburst.InvalidArgumentError, match="keep is a number of seconds"):
            attempt(keep=keep)


class Ledger(Tool):
    """It saves its work only as it is destroyed, and first waits at the gate."""

    def __init__(self, folder, gate=None):
        super().__init__()
        self.gate, self.database = gate, sqlite3.connect(folder / "ledger")  # Tied to its thread.
        self.database.execute("create table entries (entry)")
        self.database.execute("insert into entries values (7)")
        atexit.register((folder / "at exit").touch)
        sys.kept_open = open(folder / "buffered", "w")  # noqa: SIM115
        sys.kept_open.write("flushed")

    def __del__(self):
        if self.gate:
            self.hold(self.gate)
        self.database.commit()


def check_saved(folder):
    with closing(sqlite3.connect(folder / "ledger")) as database:
        assert database.execute("select * from entries").fetchall() == [(7,)]
    assert (folder / "at exit").exists() and (folder / "buffered").read_text() == "flushed"


def test_a_slow_destructor_finishes_and_holds_up_nobody(share, start_driver, folder, gate):
    driver = start_driver()
    with share(Ledger, on=driver, args=[folder, gate.getsockname()]) as ledger:
        worker = psutil.Process(ledger.pid)
    with gate.accept()[0]:
        with nnburst.load(ROOT / "examples/digits.onnx", address=driver.address):
            assert driver.model("digits")["worker_pid"] != worker.pid
        driver.process.terminate()
        with pytest.raises(subprocess.TimeoutExpired):
            driver.process.wait(1.1)
    assert driver.process.wait(PATIENCE) == 0
    check_saved(folder)


def test_a_driver_that_stops_destroys_its_objects(start_driver, folder):
    driver = start_driver()
    nnburst.publish("ledger", factory=Ledger, args=[folder], address=driver.address)
    assert driver.stop() == 0
    check_saved(folder)


@pytest.mark.parametrize("ending", ["release", "stop"])
def test_an_endless_destructor_is_ended(share, start_driver, ending):
    driver = start_driver("--hang-timeout=1")
    tool = share(on=driver)
    tool.apply(lambda _: atexit.register(threading.Event().wait) and None)
    worker = psutil.Process(tool.pid)
    if ending == "stop":
        assert driver.stop() == 0
    nnburst.release(tool)
    eventually(lambda: is_gone(worker))
    assert ending == "stop" or "clean-up had not ended after 1 s" in driver.log.read_text()


class Reader(Tool):
    def __init__(self, build=None, label=None):
        super().__init__(build and build())

    def read(self, paths):
        self.batches.append(len(paths))
        return [Path(path).read_text() for path in paths]

    def read_lazily(self, path):
        yield 0
        yield Path(path).read_text()

    async def read_later(self, path):
        return Path(path).read_text()


@pytest.fixture
def share_in(share, folder, monkeypatch):
    """Both directories have `text`, with their own names in it. Only "b" has `extra`."""
    for index, name in enumerate("ab"):
        (folder / name).mkdir()
        (folder / name / "text").write_text(name)
        (model := onnx_models.relu()).doc_string = name
        onnx_models.save(model, folder / name / "model.onnx")
        (folder / name / ("extra" if index else "first")).write_text("")

    def share_in(name, build=None, **keywords):
        monkeypatch.chdir(folder / name)
        return share(Reader, args=[build, folder.name], **keywords)

    return share_in


BUILDINGS = {
    "open": lambda: Path("text").read_text(),
    "asks": lambda: os.path.basename(os.getcwd()),
    "resolves": lambda: Path("out").resolve().parent.name,
    "lists": lambda: sorted(os.listdir()),
    "looks in vain": lambda: os.path.exists("ex" + "tra"[:3]),
    "writes": lambda: Path("log").write_text("") or os.readlink("/proc/self/cwd")[-1],
    "runs a program": lambda: subprocess.getoutput("cat text"),
    "native": lambda: onnxruntime.InferenceSession("model.onnx").get_modelmeta().description,
}


@pytest.mark.parametrize("building", BUILDINGS)
def test_a_directory_that_mattered_gives_another_object(share_in, building):
    build = BUILDINGS[building]
    for name in "aba":
        assert share_in(name, build).label == build()
    assert share_in("a", build).pid == share_in("a", build).pid != share_in("b", build).pid


def test_a_name_that_is_in_neither_directory_does_not_matter(share_in):
    build = partial(os.path.exists, "owner/model")
    assert share_in("a", build).pid == share_in("b", build).pid


@pytest.mark.parametrize("concurrency", [1, 2])
def test_a_relative_path_in_a_call_is_the_callers(share_in, concurrency, folder, monkeypatch):
    a, b = (share_in(name, concurrency=concurrency) for name in "ab")
    assert a.pid == b.pid

    def check(call, expected):
        try:
            assert call() == expected
        except nnburst.InvalidArgumentError as error:
            assert concurrency > 1 and "pass an absolute path" in str(error)

    for reader, name in (b, "b"), (a, "a"), (b, "b"), (a, "b"), (b, "a"):
        monkeypatch.chdir(folder / name)
        check(partial(reader.read, ["text"]), [name])
        check(lambda reader=reader: list(reader.read_lazily("text")), [0, name])
        check(lambda reader=reader: asyncio.run(reader.read_later("text")), name)
    assert b.read([folder / "b/text"]) == ["b"]


def test_paths_of_two_directories_never_share_a_batch(share_in, gate, folder):
    a, b = (share_in(name, batched=["read"]) for name in "ab")

    def read_in(name, reader):
        os.chdir(folder / name)
        return reader.read(["text"])

    read_in("a", a), read_in("b", b)
    calls = [partial(read_in, *caller) for caller in [("a", a), ("b", b)] * 2]
    assert queued(a, gate, calls, also_of=[b]) == [["a"], ["b"]] * 2
    assert a.batches == [1, 1, 2, 2]


def test_the_first_callers_directory_may_go(share_in, folder):
    a, b = (share_in(name, stateful=False) for name in "ab")
    worker = psutil.Process(b.pid)
    os.chdir(folder / "a")
    assert a.read(["text"]) == ["a"]
    shutil.rmtree(folder / "a")
    with pytest.raises(FileNotFoundError):
        a.read(["text"])
    os.chdir(folder / "b")
    worker.kill()
    assert b.read(["text"]) == ["b"]
    os.chdir(folder)
    with pytest.raises(FileNotFoundError):
        a.read(["text"])
