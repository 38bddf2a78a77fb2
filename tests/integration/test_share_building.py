"""`share`: which object a caller gets, and how it is built."""

import operator
import os
import subprocess
import sys
import textwrap
from contextlib import ExitStack

import numpy as np
import psutil
import pytest

import nnburst
from tests.support.drivers import ROOT, client, finish, is_gone, run_client
from tests.support.objects import Tool
from tests.support.waiting import eventually

SCRIPT = """
import multiprocessing, os, sys, nnburst

WORDS = {"one", "two", "three", "four"}

class Refusal(Exception):
    pass

class Checker:
    def check(self, word):
        if word not in WORDS:
            raise Refusal(word)
        return os.getpid(), VERSION

def use(_=None):
    global checker
    checker = nnburst.share(Checker, address=sys.argv[1], name=sys.argv[2] or None)
    try:
        checker.check("five")
    except Refusal:
        return checker.check("one")

if __name__ == "__main__":
    found = use()
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.map(use, [0]) == [found]
    print(*found, flush=True)
    sys.stdin.read()
"""


@pytest.mark.parametrize("name", ["", "checker"])
def test_a_scripts_class_is_one_object_until_it_is_edited(driver, folder, name):
    def start(stack):
        command = [sys.executable, folder / "script.py", driver.address, name]
        pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
        return stack.enter_context(subprocess.Popen(command, text=True, **pipes))

    with ExitStack() as stack:
        found = []
        for version in "1", "2":
            (folder / "script.py").write_text(SCRIPT.replace("VERSION", version))
            children = [start(stack) for _ in range(2)]
            [line] = {child.stdout.readline() for child in children}
            found.append(line.split())
    assert [version for _, version in found] == ["1", "2"]


def test_many_processes_at_once_get_one_object_and_import_nothing_of_it(driver):
    script = """
        print()
        input()
        tool = nnburst.share("tests.support.objects:Tool", args=["crowd"], address=sys.argv[1])
        print(tool.pid, tool.add(), "sqlite3" in sys.modules)
        sys.stdin.read()
    """
    with ExitStack() as stack:
        children = [stack.enter_context(client(script, driver.address)) for _ in range(4)]
        [child.stdout.readline() for child in children]
        [print(file=child.stdin, flush=True) for child in children]
        pids, counts, imported = zip(*(c.stdout.readline().split() for c in children), strict=True)
        assert (len(set(pids)), sorted(counts), set(imported)) == (1, [*"1234"], {"False"})
        worker = psutil.Process(int(pids[0]))
        [finish(child) for child in children[1:]]
        assert worker.is_running()
    eventually(lambda: is_gone(worker))


def test_equal_arguments_or_names_mean_one_object(share):
    def pid(**keywords):
        return share(Tool, **keywords).pid

    assert pid(args=[np.ones(9)]) == pid(args=(np.ones(9),)) != pid(args=[np.zeros(9)])
    assert pid(name="left") == pid(name="left") != pid(name="right")
    for other in {"args": ["other"]}, {"stateful": True}:
        with pytest.raises(nnburst.InvalidArgumentError, match="'left' is shared with"):
            pid(name="left", **other)


def test_closure_over_an_object(share):
    table = {"a": np.arange(3)}
    shared = share(lambda: table)
    shared["b"] = 2
    assert (shared["a"].tolist(), "b" in shared, list(shared)) == ([0, 1, 2], True, ["a", "b"])
    assert "b" not in table and not callable(shared)


@pytest.fixture
def project(folder, monkeypatch):
    """Makes a folder with a module and a file of data, and goes there."""

    def make(name, factor):
        (root := folder / name).mkdir(exist_ok=True)
        source = """
            import helper
            def make():
                amount = int(open("amount.txt").read())
                return lambda x: x * helper.FACTOR + amount
        """
        (root / "scaling.py").write_text(textwrap.dedent(source))
        (root / "helper.py").write_text(f"FACTOR = {factor}")
        (root / "amount.txt").write_text(str(len(name)))
        monkeypatch.chdir(root)
        monkeypatch.setattr(sys, "path", ["", *sys.path])
        monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)

    return make


@pytest.mark.parametrize("name", [None, "scaling"])
def test_edited_module_gives_new_clients_a_new_object(share, project, name):
    shared = []
    for factor in 2, 2, 3, 3:
        project("a", factor)
        shared.append(share("scaling:make", name=name, args=[]))
    assert [scale(10) for scale in shared] == [21, 21, 31, 31]
    assert len({s.__nnburst_target__.handle.callers[0].shared.spec.digest for s in shared}) == 2


def test_each_directory_has_its_own_modules_and_files(share, project):
    found = []
    for name, factor in ("a", 2), ("bb", 5):
        project(name, factor)
        found.append(share("scaling:make")(10))
    assert found == [21, 52]


def test_module_that_no_path_leads_to(driver, folder):
    (folder / "odd.py").write_text("class Odd:\n    answer = 42")
    script = """
        from importlib.util import module_from_spec, spec_from_file_location
        spec = spec_from_file_location("made.up.name", sys.argv[2])
        spec.loader.exec_module(sys.modules.setdefault(spec.name, module_from_spec(spec)))
        print(nnburst.share("made.up.name:Odd", address=sys.argv[1]).answer)
    """
    assert run_client(script, driver.address, folder / "odd.py") == "42\n"


def test_factory_that_raises_gives_its_traceback(share):
    def broken():
        raise KeyError("the weights")

    with pytest.raises(nnburst.InvalidArgumentError, match=r"(?s)the weights.*in broken"):
        share(broken)
    with pytest.raises(nnburst.InvalidArgumentError, match="No module named 'no_such'"):
        share("no_such:Thing")
    with pytest.raises(nnburst.InvalidArgumentError, match="lambda: the_object"):
        share(operator.itemgetter(0))
    with pytest.raises(nnburst.DeadObjectError, match="status 3"):
        share(os._exit, args=[3])
    with pytest.raises(nnburst.MissedDeadlineError):
        share("time:sleep", args=[999], timeout=0.2)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"factory": "no colon"}, "module:name"),
        ({"factory": 3}, "lambda: the_object"),
        ({"args": "text"}, "args is a list"),
        ({"args": [(n for n in ())]}, "cannot pickle 'generator'"),
        ({"batched": ["count"]}, "'count', which is no method"),
        ({"max_batch": 4}, "needs the methods"),
        ({"replicas": 0}, "replicas must be"),
        ({"threads": -1}, "threads must be"),
        ({"call_timeout": "1"}, "timeout must be"),
    ],
)
def test_bad_settings_are_named(share, keywords, message):
    with pytest.raises(nnburst.InvalidArgumentError, match=message):
        share(**keywords)


def test_threads_reach_the_libraries(share):
    assert share(threads=1).apply(lambda _: os.environ["OMP_NUM_THREADS"]) == "1"


def test_the_daemon_imports_nothing_of_it_and_offers_it_to_no_other_host(start_driver, share):
    import tritonclient.grpc as triton

    own = start_driver(ROOT / "examples/digits.onnx", "--listen=127.0.0.1:0")
    share(on=own, name="private").query()
    assert "sqlite" not in str(psutil.Process(own.process.pid).memory_maps())
    with triton.InferenceServerClient(own.status()["listen"]) as remote:
        assert not remote.is_model_ready("private")
        with pytest.raises(triton.InferenceServerException, match="no model 'private'"):
            remote.infer("private", [])
