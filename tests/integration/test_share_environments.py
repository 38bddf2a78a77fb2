"""`share(python=...)`: a worker in an environment that has no nnburst. Nothing is downloaded."""

import collections
import os
import pickle
import shutil
import sys
from functools import partial
from pathlib import Path

import cloudpickle
import numpy as np
import psutil
import pytest

import nnburst
from nnburst import InvalidArgumentError
from tests.support.drivers import ROOT, cli, kill, run_client
from tests.support.environments import bare_environment, empty_environment, site_packages
from tests.support.gates import queued
from tests.support.guest import Guest
from tests.support.needs import need_module
from tests.support.waiting import eventually

GUEST = "tests.support.guest:Guest"
ONLY_THERE = """
class Refusal(KeyError):
    pass

def refuse():
    raise Refusal("no such word")
"""


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    """Its cloudpickle and its nnburst would be of no use to a worker."""
    modules = dict.fromkeys(("cloudpickle", "nnburst", "nnburst_server"), "version = 'its own'")
    return bare_environment(tmp_path_factory.mktemp("other"), only_there=ONLY_THERE, **modules)


@pytest.fixture(scope="module")
def guest(driver, other):
    with nnburst.share(Guest, python=other, batched=["sums"], address=driver.address) as shared:
        yield shared


def test_it_sees_the_packages_of_its_environment_alone(guest, other, driver):
    assert guest.evaluate("sys.prefix, os.environ['VIRTUAL_ENV']") == (str(other),) * 2
    assert guest.evaluate("get('cloudpickle').version") == "its own"
    assert guest.evaluate("get('shutil').which('python')") == f"{other}/bin/python"
    for package in "google.protobuf", "grpc", "ml_dtypes", "onnx", "psutil", "pytest":
        with pytest.raises(ModuleNotFoundError):
            guest.evaluate("get(x)", package)
    assert guest.import_in_child() == (str(other), False)
    maps = Path(f"/proc/{guest.evaluate('os.getpid()')}/maps").read_text()
    assert "_polling.abi3.so" in maps and "_library.abi3.so" in maps


def test_code_and_errors_cross_within_one_version_of_python(guest):
    class Point(collections.namedtuple("Point", "x y")):
        def doubled(self):
            return Point(2 * self.x, 2 * self.y)

    assert guest.evaluate("x(3)", lambda n: np.float32(n + 1)) == 4
    assert guest.evaluate("lambda n: n + 2")(3) == 5
    assert type(doubled := guest.evaluate("x.doubled()", Point(1, 2))) is Point
    assert doubled == (2, 4)
    with pytest.raises(KeyError, match=r"only_there\.Refusal: .*no such word") as raised:
        guest.evaluate("get('only_there').refuse()")
    assert "in refuse" in str(raised.value.__cause__)


def test_streams_and_batches_work_and_tensors_arrive_as_arrays(guest, gate, driver):
    torch = need_module("torch")
    assert list(guest.repeat("word", 3)) == ["word"] * 3
    np.testing.assert_array_equal(
        guest.echo(torch.arange(3.0)), np.arange(3, dtype="f"), strict=True
    )
    calls = [partial(guest.sums, torch.full((rows, 600), 1.0)) for rows in (1, 2, 3)]
    for _ in range(2):
        answers = [(a["sums"].tolist(), a["kinds"]) for a in queued(guest, gate, calls)]
        assert answers == [([600] * rows, ["ndarray"] * rows) for rows in (1, 2, 3)]
    pid = guest.evaluate("os.getpid()")
    [row] = (row for row in driver.status()["models"] if row["worker_pid"] == pid)
    assert max(row["batch_sizes"]) > 1


def test_an_update_with_tensors_reaches_it_as_arrays(share, other, name, driver):
    torch, shared = need_module("torch"), share(Guest, name=name, python=other)
    nnburst.update(name, {"w": torch.ones(2, 3, dtype=torch.half)}, address=driver.address)
    np.testing.assert_array_equal(shared.state["w"], np.ones((2, 3), np.half), strict=True)


def test_it_hears_that_its_caller_has_left(guest, other, driver):
    keywords = {"python": other, "batched": ["sums"], "address": driver.address}
    with nnburst.share(Guest, call_timeout=0.2, **keywords) as hasty:
        with pytest.raises(nnburst.MissedDeadlineError):
            hasty.await_cancelling()
    assert guest.state == {"cancelled": True}


def test_each_spelling_finds_one_object_and_another_environment_does_not(
    guest, other, share, monkeypatch
):
    monkeypatch.setenv("HOME", str(other.parent))
    pid = guest.evaluate("os.getpid()")
    for python in os.path.relpath(other), f"~/{other.name}/bin/python3", other / "bin/python":
        assert share(Guest, args=(), python=python, batched=["sums"]).evaluate("os.getpid()") == pid
    assert share(Guest, args=(), batched=["sums"]).evaluate("sys.prefix") == sys.prefix


def test_a_name_has_one_environment(share, other, name):
    share(Guest, name=name, python=other)
    with pytest.raises(InvalidArgumentError, match=r"is shared with python .* and not None"):
        share(Guest, name=name)


def test_own_modules_are_found_and_the_callers_packages_are_not(other, driver, folder):
    (folder / "app.py").write_text(
        "import nnburst, helper\n"
        "from tests.support.guest import Guest\n"
        f"shared = nnburst.share('app:Guest', python={str(other)!r}, address={driver.address!r})\n"
    )
    (folder / "helper.py").write_text("word = 'mine'")
    (target := folder / "target").mkdir()  # As from `pip install --target`.
    (target / "targeted-1.dist-info").mkdir()
    (target / "targeted.py").touch()
    (checkout := folder / "checkout").mkdir()  # As from `pip install --editable`.
    (checkout / "only_there.py").touch()
    source = """
        sys.path[:0] = sys.argv[1:3]
        sys.path.append(sys.argv[3])
        os.environ["PYTHONPATH"] = f"{sys.argv[1]}:{sys.argv[2]}:{sys.argv[4]}"
        import only_there, targeted
        from app import shared
        print(shared.evaluate("get('helper').word, os.environ['PYTHONPATH'] == x", sys.argv[1]))
        print(shared.evaluate("get('only_there').Refusal.__name__"))
        print(shared.evaluate("[*map(get('importlib.util').find_spec, ['targeted', 'hpack'])]"))
        try:
            shared.evaluate("get('app').shared.echo")
        except nnburst.InvalidArgumentError as error:
            print("install nnburst there" in str(error))
    """
    packages = Path(cloudpickle.__file__).parents[1]
    said = run_client(source, folder, target, checkout, packages)
    assert said.splitlines() == ["('mine', True)", "Refusal", "[None, None]", "True"]


def test_it_is_built_there_again_after_an_unloading_a_crash_and_the_daemons_death(
    other, start_driver, share
):
    own = start_driver("--idle-unload=0.3")
    shared = share(GUEST, on=own, name="guest", python=other, stateful=False)
    pickled, seen = pickle.dumps(shared), set()

    def check(proxy):
        prefix, pid = proxy.evaluate("sys.prefix, os.getpid()")
        assert prefix == str(other) and pid not in seen
        seen.add(pid)
        return pid

    kill(psutil.Process(check(shared)))
    check(shared)
    eventually(lambda: own.model("guest")["state"] == "unloaded")
    check(shared)
    own.kill()
    own.start()
    with pickle.loads(pickled) as copy:
        check(copy)


def test_published_and_configured_names_keep_their_environment_and_their_updates(
    other, start_driver, folder, cleanup
):
    (folder / "env").symlink_to(other)
    (folder / "tests").symlink_to(ROOT / "tests")
    (folder / "c.toml").write_text(f'[models.listed]\nfactory = "{GUEST}"\npython = "env"\n')
    own = start_driver("--config", folder / "c.toml")
    arguments = "--factory", GUEST, "--python", "env", "--replicas=2", "--address", own.address
    assert cli("publish", "published", *arguments, cwd=folder).returncode == 0
    state = {"w": np.arange(3.0), "words": np.array(["a"]), "f": lambda: 7}
    nnburst.update("published", state, address=own.address)
    own.kill()
    own.start()
    for name in "listed", "published":
        shared = cleanup.enter_context(nnburst.share(name=name, address=own.address))
        assert shared.evaluate("sys.prefix") == str(other)
    loaded = shared.state
    assert (loaded["w"].tolist(), loaded["words"][0], loaded["f"]()) == ([0, 1, 2], "a", 7)


def test_an_upgrade_in_the_environment_brings_a_new_object(share, folder):
    environment = bare_environment(folder / "env", library="def build(): return ['first']")
    first = share("library:build", python=environment)
    (site_packages(environment) / "library.py").write_text("def build(): return ['second']")
    assert (first[0], share("library:build", python=environment)[0]) == ("first", "second")


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"python": "no/such"}, f"'{os.getcwd()}/no/such', which does not exist"),
        ({"python": ROOT}, "has no bin/python"),
        ({"python": __file__}, "is not executable"),
        ({"python": shutil.which("true")}, "is no working Python"),
        ({"python": 3.12}, "python is the path of"),
        ({"python": ""}, "python is the path of"),
        ({"requirements": 5}, "requirements is a list"),
        ({"requirements": {"torch": "2"}}, "requirements is a list"),
        *(
            ({"requirements": [text]}, "is no requirement")
            for text in ("", "--no-deps", "-r x", "a\n-e .", "./here", "a b", "requirements.txt")
        ),
    ],
    ids=lambda value: value if isinstance(value, str) and "/" not in value else "",
)
def test_a_bad_path_or_requirement_is_refused(share, keywords, words):
    with pytest.raises(InvalidArgumentError, match=words):
        share(GUEST, **keywords)


@pytest.mark.parametrize("keywords", [{"python": sys.executable}, {"requirements": []}], ids=str)
def test_a_name_alone_takes_no_environment(keywords):
    with pytest.raises(InvalidArgumentError, match="needs a factory"):
        nnburst.share(name="any", **keywords)


def test_an_environment_needs_numpy(share, folder):
    environment = empty_environment(folder / "env")
    with pytest.raises(InvalidArgumentError, match=r"cannot import NumPy .* install it there"):
        share(GUEST, python=environment)
    (site_packages(environment) / "numpy.py").write_text("__version__ = '1.24.4'")
    with pytest.raises(InvalidArgumentError, match=r"has NumPy 1\.24\.4"):
        share(GUEST, python=environment)


def test_requirements_need_uv(driver, folder):
    source = """
        sys.path.insert(0, sys.argv[2])
        os.environ |= {"PATH": sys.argv[2], "XDG_CACHE_HOME": sys.argv[2]}
        try:
            nnburst.share("collections:Counter", requirements="six", address=sys.argv[1])
        except nnburst.InvalidArgumentError as error:
            print(error)
    """
    (folder / "uv.py").write_text("raise ModuleNotFoundError('uv')")
    assert "pip install 'nnburst[uv]'" in run_client(source, driver.address, folder)


@pytest.mark.slow
def test_a_caller_without_torch_gets_arrays_and_one_that_has_it_gets_tensors(start_driver, folder):
    need_module("torch")
    source = """
        from tests.support.guest import Guest
        from tests.support.gates import queued
        import socket

        class Model(Guest):
            def halves(self, rows):
                import torch
                rows = torch.as_tensor(rows) / 2
                return rows, rows.bfloat16()

            def pieces(self):
                yield from (self.halves(np.full(2000, n, "f"))[0] for n in range(3))

        settings = {"name": "halves", "batched": ["halves"], "keep": 60}
        model = nnburst.share(Model, address=sys.argv[1], **settings)
        sys.modules["torch"] = None
        with socket.socket(socket.AF_UNIX) as gate:
            gate.bind(sys.argv[2])
            gate.listen()
            calls = [lambda n=n: model.halves(np.full((n, 900), n, "f")) for n in (1, 2, 3)]
            answers = [*queued(model, gate, calls), *queued(model, gate, calls)]
        pieces = list(model.pieces())
        for n, (single, brain) in zip((1, 2, 3, 1, 2, 3), answers):
            assert (single.dtype.name, brain.dtype.name) == ("float32", "bfloat16")
            assert single.shape == brain.shape == (n, 900) and (single == n / 2).all()
            assert (brain == single).all() and single.flags.writeable
        assert [set(piece) for piece in pieces] == [{0}, {0.5}, {1}]
        shape, (best, at) = model.evaluate("(t := get('torch').tensor([1, 5])).shape, t.topk(1)")
        assert (shape, best.tolist(), at.tolist()) == ((2,), [5], [1])
        assert model.evaluate("get('torch').ones(0, 2, dtype=bool)").shape == (0, 2)
    """
    lazy = """
        model = nnburst.share(name="halves", address=sys.argv[1])
        print("torch" in sys.modules, type(model.halves([2.0])[0]).__name__)
    """
    run_client(source, (own := start_driver()).address, folder / "gate")
    assert max(own.model("halves")["batch_sizes"]) > 1
    assert run_client(lazy, own.address) == "False Tensor\n"
