"""A caller gets the object that its own call of the factory would build now."""

import os
import pickle
import shutil
import signal
import subprocess
import sys
import sysconfig
import textwrap
import venv
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import psutil
import pytest

import nnburst
from tests.support import onnx_models as models
from tests.support.drivers import client, kill, run_client
from tests.support.waiting import eventually, in_thread


class Holder:
    def __init__(self, value):
        self.value, self.pid = value, os.getpid()

    def get(self):
        return self.value

    def apply(self, function, *args):
        return function(*args)


def holding(read):
    return lambda: Holder(read())


def crash(proxy):
    kill(psutil.Process(proxy.pid))


@pytest.fixture
def script(driver, folder):
    """Runs a script, whose objects live on in this process, and returns what it prints."""
    kept = []

    def run(source, *, name="script.py", python=sys.executable, **keywords):
        head = f"""
            import atexit, os, pickle, sys, nnburst
            def share(*given, **keywords):
                proxy = nnburst.share(*given, address={driver.address!r}, **keywords)
                print("proxy", pickle.dumps(proxy).hex(), flush=True)
                input()
                return proxy
        """
        (path := folder / name).parent.mkdir(exist_ok=True)
        path.write_text(textwrap.dedent(head) + textwrap.dedent(source))
        pipes, lines = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE), []
        with subprocess.Popen([python, path], text=True, **pipes, **keywords) as child:
            for line in child.stdout:
                if line.startswith("proxy "):
                    kept.append(pickle.loads(bytes.fromhex(line[6:])))
                    dir(kept[-1])
                    print(file=child.stdin, flush=True)
                else:
                    lines.append(line.strip())
        assert child.returncode == 0
        return lines

    yield run
    for proxy in kept:
        nnburst.release(proxy)


READS_OF_A_VARIABLE = {
    "get": lambda: os.environ.get("VARIANT"),
    "bytes": lambda: (found := os.getenvb(b"VARIANT")) and found.decode(),
    "expandvars": lambda: os.path.expandvars("$VARIANT").replace("$VARIANT", "") or None,
    "all": lambda: {name.lower(): value for name, value in os.environ.items()}.get("variant"),
}


@pytest.mark.parametrize("way", READS_OF_A_VARIABLE)
def test_variable_that_the_building_read(share, monkeypatch, way):
    found = [share(factory := holding(READS_OF_A_VARIABLE[way]))]
    for variant in "aba":
        monkeypatch.setenv("VARIANT", variant)
        monkeypatch.setenv("SHLVL", str(len(found)))
        found.append(share(factory))
    assert [proxy.value for proxy in found] == [None, *"aba"]
    assert found[1].pid == found[3].pid


def test_unread_variable_makes_no_copy_but_a_native_one_does(share, monkeypatch):
    def build():
        os.environ.setdefault("SET_ON_IMPORT", "yes")
        subprocess.run(["true"], env=os.environ, check=True)
        return Holder(None)

    pids = []
    for name in "WORKER_ID", "RANK", "SET_ON_IMPORT", "CUDA_VISIBLE_DEVICES":
        monkeypatch.setenv(name, "yes")
        pids.append(share(build).pid)
    assert pids[0] == pids[1] == pids[2] != pids[3]


@pytest.mark.parametrize("variable", ["VARIANT", "CUDA_VISIBLE_DEVICES"])
def test_name_with_another_value_is_refused(share, monkeypatch, variable):
    monkeypatch.setenv(variable, "first secret")
    first = share(factory := holding(READS_OF_A_VARIABLE["get"]), name=variable)
    monkeypatch.setenv(variable, "second secret")
    with pytest.raises(nnburst.InvalidArgumentError, match=f"variable '{variable}'") as refusal:
        share(factory, name=variable)
    assert "secret" not in str(refusal.value)
    monkeypatch.setenv(variable, "first secret")
    assert share(factory, name=variable).pid == first.pid


@pytest.mark.parametrize("first", ["fine", "fails"])
def test_callers_that_come_during_the_building(driver, folder, first):
    os.mkfifo(pipe := folder / "pipe")
    source = """
        def build(folder):
            if not os.path.exists(f"{folder}/has begun"):
                open(f"{folder}/has begun", "w").close()
                open(f"{folder}/pipe").read()
            assert os.environ["VARIANT"] != "fails"
            return [os.environ["VARIANT"], os.getpid()]
        import os
        os.environ["VARIANT"] = sys.argv[3]
        try:
            kept = nnburst.share(build, args=[sys.argv[2]], address=sys.argv[1])
            print(*kept, flush=True)
        except nnburst.InvalidArgumentError:
            print("fails", flush=True)
        sys.stdin.read()
    """
    with ExitStack() as stack:
        children = []
        for variant in first, "other", "other":
            children.append(stack.enter_context(client(source, driver.address, folder, variant)))
            eventually((folder / "has begun").exists)
        pids = {child.pid for child in children}
        eventually(lambda: any(set(m["client_pids"]) == pids for m in driver.status()["models"]))
        pipe.write_text("")
        found = [child.stdout.readline().split() for child in children]
    assert [words[0] for words in found] == [first, "other", "other"] and found[1] == found[2]


def test_the_worker_has_exactly_the_callers_variables(share, start_driver, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "the starter's")
    own = start_driver()
    monkeypatch.delenv("HF_TOKEN")
    monkeypatch.setenv("PYTHONPATH", "/the/callers")
    theirs = share(Holder, args=[0], on=own).apply(lambda: dict(os.environ))
    assert "HF_TOKEN" not in theirs and theirs["PYTHONPATH"] == "/the/callers"
    assert theirs.keys() - os.environ.keys() <= {"PYTHONUNBUFFERED", "NNBURST_POLLING", "LC_CTYPE"}


def _latest(folder):
    return int(max(folder.glob("*.step")).stem)


def _run_onnx(path):
    import onnxruntime

    return int(onnxruntime.InferenceSession(path).run(None, {"x": np.zeros(1, "f")})[0][0])


def _save_onnx(folder, number):
    (folder / "deep").mkdir(exist_ok=True)
    (folder / "deep/net.onnx").write_bytes(models.add(number).SerializeToString())


def _switch_link(folder, number):
    (folder / str(number)).write_text(str(number))
    (folder / "next").symlink_to(str(number))
    (folder / "next").replace(folder / "current")


def _save_large(folder, number):
    np.save(folder / "large.npy", np.full(5 << 20, number, np.int32))
    os.utime(folder / "large.npy", (0, 0))


FILES = {
    "python": (lambda f, n: (f / "n").write_text(str(n)), lambda f: int((f / "n").read_text())),
    "large": (_save_large, lambda f: int(np.load(f / "large.npy", mmap_mode="r")[0])),
    "native": (_save_onnx, lambda f: _run_onnx(f"{f}/deep/net.onnx")),
    "link": (_switch_link, lambda f: int((f / "current").read_text())),
    "listing": (lambda f, n: (f / f"{n}.step").touch(), _latest),
    "absent": (
        lambda f, n: n > 1 and (f / "tuned").write_text(str(n)),
        lambda f: int((f / "tuned").read_text()) if (f / "tuned").exists() else 1,
    ),
}


@pytest.mark.parametrize("way", FILES)
def test_file_that_the_building_read(share, folder, way):
    save, read = FILES[way]
    save(folder, 1)
    old = share(factory := holding(lambda: read(folder)))
    assert share(factory).pid == old.pid
    save(folder, 2)
    new = share(factory)
    assert (old.value, new.value, share(factory).pid) == (1, 2, new.pid)


def test_the_building_cannot_tell_that_it_is_watched(share, folder):
    def build():
        kept = type("Kept", (), {"stat": os.stat})()
        (folder / "one").write_text("1")
        shutil.copytree(folder, folder / "copy", symlinks=True, ignore=lambda *_: ["copy"])
        shutil.rmtree(folder / "copy")
        with pytest.raises(TypeError):
            os.environ[1]
        return Holder((kept.stat(folder / "one").st_size, os.stat(0) == os.fstat(0)))

    proxy = share(build)
    assert (proxy.value, share(build).pid) == ((1, True), proxy.pid)


def test_files_that_make_no_second_copy(share, folder):
    import sqlite3

    def build(log, unread):
        with open(log, "a") as file:
            print("built", file=file)
        holder = Holder((folder / "weights").read_text() + (folder / "checkpoint").read_text())
        holder.lines, holder.database = log.read_text(), sqlite3.connect(folder / "database")
        return holder

    paths = [folder / name for name in ("log", "unread", "weights", "checkpoint")]
    [path.write_text("1") for path in paths]
    first = share(build, args=paths[:2], stateful=False)
    first.apply(Path.write_text, folder / "checkpoint", "2")
    [path.write_text("other") for path in paths[:2]]
    (folder / "weights").write_text("1")
    with sqlite3.connect(folder / "database") as database:
        database.execute("create table t (x)")
    assert share(build, args=paths[:2], stateful=False).pid == first.pid
    crash(first)
    assert first.get() == "12"


@pytest.mark.parametrize("victim", ["worker", "daemon"])
def test_after_a_crash_the_same_data_or_an_error(share, start_driver, folder, monkeypatch, victim):
    (path := folder / "weights").write_text("old")
    monkeypatch.setenv("VARIANT", " a")
    factory, own = holding(lambda: path.read_text() + os.environ["VARIANT"]), start_driver()
    proxy = share(factory, on=own, stateful=False)
    pickled = pickle.dumps(proxy)
    path.write_text("new")
    monkeypatch.setenv("VARIANT", " b")
    assert pickle.loads(pickled).get() == "old a"
    if victim == "worker":
        crash(proxy)
    else:
        own.process.kill()
        own.process.wait()
        own.start()
    for _ in range(2):
        with pytest.raises(nnburst.Error, match="weights' has changed"):
            proxy.get()
    with pytest.raises(nnburst.InvalidArgumentError, match="'VARIANT' has changed"):
        pickle.loads(pickled).get()
    assert share(factory, on=own, stateful=False).get() == "new b"
    path.write_text("old")
    assert proxy.get() == "old a"


def test_a_crashed_replica_never_brings_other_data(share, folder):
    (path := folder / "weights").write_text("old")
    proxy = share(holding(path.read_text), replicas=2, stateful=False)
    path.write_text("new")
    crash(proxy)
    calls = [in_thread(lambda: {proxy.get() for _ in range(300)}) for _ in range(3)]
    assert [call.result() for call in calls] == [{"old"}] * 3
    crash(proxy)
    with pytest.raises(nnburst.InvalidArgumentError, match="has changed"):
        proxy.get()


def test_module_that_a_call_imported_is_not_swapped_by_a_crash(share, folder, monkeypatch):
    monkeypatch.syspath_prepend(folder)
    (folder / "imported_late.py").write_text("NUMBER = 1")
    proxy = share(Holder, args=[folder], stateful=False)
    assert proxy.apply(lambda: __import__("imported_late").NUMBER) == 1
    (folder / "imported_late.py").write_text("NUMBER = 2")
    crash(proxy)
    with pytest.raises(nnburst.Error, match="imported_late"):
        proxy.get()


EDITED = """
    import numpy as np
    SCALE, TABLE = {constant}, np.full(2, {array})
    class Model:
        offset = {attribute}
        def __init__(self):
            self.pid = os.getpid()
        def run(self, x={default}, *, y={keyword}):
            return SCALE + self.offset + x + y + int(TABLE[0])
    model = share(Model, name={name!r})
    print(model.run(), model.pid)
"""


def test_each_edit_brings_a_named_object_anew(script, folder):
    values = dict.fromkeys(("constant", "array", "attribute", "default", "keyword"), 0)
    found = script(EDITED.format(name=folder.name, **values))
    elsewhere = "\n    # A comment." + EDITED.format(name=folder.name, **values)
    assert script(elsewhere, name="other/twin.py", cwd=folder) == found
    for total, edited in enumerate(values, 1):
        values[edited] = 1
        assert script(EDITED.format(name=folder.name, **values))[0].split()[0] == str(total)


def test_name_compares_arrays_and_objects_but_not_a_closure(share):
    from argparse import Namespace

    for number, kind in enumerate((lambda n: np.full(5000, n), lambda n: Namespace(size=n))):
        pid = share(Holder, args=[kind(1)], name=f"kind {number}").pid
        assert share(Holder, args=[kind(1)], name=f"kind {number}").pid == pid
        with pytest.raises(nnburst.InvalidArgumentError, match="the arguments"):
            share(Holder, args=[kind(2)], name=f"kind {number}")
    made = [share((lambda own: lambda: own)(Holder(n)), name="made") for n in (1, 2)]
    assert [proxy.value for proxy in made] == [1, 1]


@pytest.mark.parametrize("name", [None, "which model"])
def test_the_callers_own_modules_count(script, folder, name):
    for place, number in ("a", 1), ("b", 2), ("c", 1):
        (folder / place).mkdir()
        (folder / place / "statistics.py").write_text(f"NUMBER = {number}")
    (folder / "statistics.py").write_text("NUMBER = 'on the search path'")
    (folder / "model.py").write_text("import statistics\ndef make(): return [statistics.NUMBER]")
    source = """
        sys.path.insert(0, {place!r})
        import statistics
        del sys.path[0]
        print(share("model:make", name={name!r})[0])
    """
    found = [script(source.format(place=str(folder / place), name=name)) for place in "abc"]
    assert found == [["1"], ["2"], ["1"]]


def test_the_worker_has_the_callers_python_and_packages(script, folder):
    venv.create(folder / "env", symlinks=True)
    [packages] = folder.glob("env/lib/*/site-packages")
    (packages / "rest.pth").write_text(
        f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})"
    )
    (packages / "numpy").mkdir()
    for entry in Path(np.__file__).parent.iterdir():
        (packages / "numpy" / entry.name).symlink_to(entry)
    source = """
        import numpy
        def places():
            import numpy
            return [sys.prefix, numpy.__file__]
        print(list(share(places)) == places(), sys.prefix)
    """
    assert script(source) == [f"True {sys.prefix}"]
    assert script(source, python=folder / "env/bin/python") == [f"True {folder / 'env'}"]


def test_a_scripts_code_is_sent_as_it_is_at_each_call(script):
    source = """
        import dataclasses
        FACTOR, NOTES, BUILT = 2, [], []
        class Scaler:
            def apply(self, x):
                return x * FACTOR + len(NOTES)
        @dataclasses.dataclass
        class Point:
            x: int
            unit = "m"
        def note():
            NOTES.append(1)
        def bump():
            global FACTOR
            FACTOR += 10
        def factor():
            return FACTOR
        class Runner:
            def __init__(self):
                BUILT.append(1)
            def scale(self, scaler, *first):
                [function() for function in first]
                return scaler.apply(1)
            def run(self, *functions):
                return [function() for function in functions][-1]
            def echo(self, point):
                return isinstance(point, Point), point.unit, point
            def builds(self, other):
                return len(BUILT), type(other) is Runner
        runner = share(Runner)
        assert runner.scale(Scaler()) == 2
        FACTOR = 3
        assert runner.scale(Scaler()) == 3
        assert runner.scale(Scaler(), note, bump) == 14
        assert runner.run(bump, factor) == 13
        assert runner.scale(Scaler()) == 3 == Scaler().apply(1)
        for Point.unit in "m", "km", "m":
            assert runner.echo(Point(1)) == (True, Point.unit, Point(1))
        assert runner.builds(Runner.__new__(Runner)) == (1, True)
    """
    script(source)


@pytest.mark.parametrize("start", ["fork", "spawn", "forkserver"])
def test_method_gives_a_scripts_function_to_a_pool(driver, start):
    source = """
        import dataclasses, multiprocessing, pickle
        OFFSET = None
        @dataclasses.dataclass
        class Result:
            value: int
        def prepare(offset):
            global OFFSET
            OFFSET = offset
        def square(x):
            return Result(x * x + OFFSET)
        def negate(x):
            return -x
        class Mapper:
            def __init__(self, start):
                self.pool = multiprocessing.get_context(start).Pool(1, prepare, [100])
            def squares(self):
                return [result.value for result in self.pool.map(square, [1, 2])]
            def map(self, function):
                return pickle.loads(pickle.dumps(Result(self.pool.map(function, [1, 2]))))
        mapper = nnburst.share(Mapper, args=[sys.argv[2]], address=sys.argv[1], call_timeout=60)
        print(mapper.squares(), mapper.map(negate) == Result([-1, -2]))
    """
    assert run_client(source, driver.address, start) == "[101, 104] True\n"


def test_building_goes_on_for_a_retry(share, folder):
    os.mkfifo(pipe := folder / "pipe")

    def build():
        with open(folder / "builds", "a") as log:
            print(os.getpid(), file=log)
        return Holder(pipe.read_text())

    with pytest.raises(nnburst.MissedDeadlineError):
        share(build, timeout=0.3)
    pipe.write_text("done")
    proxy = share(build)
    assert (proxy.value, (folder / "builds").read_text()) == ("done", f"{proxy.pid}\n")
    worker = psutil.Process(proxy.pid)
    nnburst.release(proxy)
    eventually(lambda: not worker.is_running())


def test_config_object_keeps_its_code_until_a_reload(start_driver, folder):
    (module := folder / "served.py").write_text("import os\ndef make(): return [1, os.getpid()]")
    (config := folder / "config.toml").write_text(
        '[models.it]\nfactory = "served:make"\nstateful = false'
    )
    own = start_driver("--config", config)
    with nnburst.share(name="it", address=own.address) as proxy:
        worker = psutil.Process(proxy[1])
        module.write_text(module.read_text().replace("1", "2"))
        kill(worker)
        with pytest.raises(nnburst.Error, match="py' has changed"):
            proxy[0]
        own.process.send_signal(signal.SIGHUP)
        eventually(lambda: any(model["state"] == "ready" for model in own.status()["models"]))
        assert proxy[0] == 2
