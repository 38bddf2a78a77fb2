"""`status` and the metrics say what each model is running, and how many calls wait."""

import ctypes
import json
import re
import socket
import sys
import time

import pytest

import nnburst
from tests.support import onnx_models as models
from tests.support.drivers import cli, kill, run_client
from tests.support.gates import busy, posted_calls
from tests.support.needs import own_shm
from tests.support.objects import Tool
from tests.support.puppet import HOLD, vector
from tests.support.waiting import eventually, in_thread


class Slow(Tool):
    def freeze(self, path):
        """`hold`, with the GIL."""
        with socket.socket(socket.AF_UNIX) as peer:
            peer.connect(path)
            ctypes.PyDLL(None).read(peer.fileno(), ctypes.create_string_buffer(1), 1)

    def rows(self, rows, gate):
        if min(rows) < 0:
            self.hold(gate)
        return rows

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return self.hold(self.kept)


def activity(driver, name):
    """Of all the name's replicas."""
    rows = [row for row in driver.status()["models"] if row["name"] == name]
    methods = [call["method"] for row in rows for call in row["running"]]
    return sorted(methods, key=str), sum(row["waiting"] for row in rows)


@pytest.fixture
def shows(driver, name):
    return lambda *expected: eventually(lambda: activity(driver, name) == expected)


def age(driver, name):
    return driver.model(name)["running"][0]["seconds"]


@pytest.mark.slow
def test_a_method_that_holds_the_gil(share, driver, name, gate, shows):
    slow, known, new = (share(Slow, name=name) for _ in range(3))
    for _ in range(5):  # From now on the native loop takes their calls.
        slow.echo(gate.getsockname()), known.echo(1)
    running = in_thread(slow.freeze, gate.getsockname())
    with gate.accept()[0]:
        answers = [in_thread(proxy.echo, 1) for proxy in (known, new)]
        shows(["freeze"], 2)
        assert 0.4 < age(driver, name) < age(driver, name) < 30
        header, *rows = (
            cli("status", "--address", driver.address).stdout.split("\n\n")[2].splitlines()
        )
        [row] = (re.split("  +", row) for row in rows if row.startswith(f"{name} "))
        shown = dict(zip(header.split(), row, strict=False))
        assert shown["RUNNING"].startswith("freeze:") and shown["WAITING"] == "2"
    assert [answer.result() for answer in (running, *answers)] == [None, 1, 1]
    assert activity(driver, name) == ([], 0)


def test_a_call_that_was_given_up_waits_no_more(share, name, gate, shows):
    slow, hasty = share(Slow, name=name), share(Slow, name=name, call_timeout=0.3)
    with busy(slow, gate):
        with pytest.raises(nnburst.MissedDeadlineError):
            hasty.echo(1)
        shows(["hold"], 0)


def test_concurrent_calls_and_streams(share, driver, name, gate, shows):
    slow = share(Slow, name=name, concurrency=3)
    stream = slow.numbers(10**6)
    assert next(stream) == 0 and activity(driver, name) == (["numbers"], 0)
    with busy(slow, gate), busy(slow, gate):
        shows(["hold", "hold", "numbers"], 0)
        assert driver.model(name)["running"][0]["method"] == "numbers"
        assert "numbers:" in (shown := cli("status", "--address", driver.address).stdout)
        assert "hold*2:" in shown
        stream.close()
        shows(["hold", "hold"], 0)
    shows([], 0)


def test_a_stream_counts_once_while_it_makes_an_item(share, name, gate, shows):
    slow = share(Slow, name=name)
    stream = slow.apply(lambda tool, path: (tool.hold(path) for _ in "a"), gate.getsockname())
    items = in_thread(list, stream)
    with gate.accept()[0]:
        shows(["apply"], 0)
    assert len(items.result()) == 1
    shows([], 0)


def test_a_batch_and_a_call_in_pieces(share, driver, name, gate, shows):
    slow, path = share(Slow, name=name, batched=["rows"], max_batch=4), gate.getsockname()
    for count in 1, 2, 3:
        slow.rows([1] * count, path)
    with busy(slow, gate):
        answers = [in_thread(slow.rows, [-1], path) for _ in range(3)]
        eventually(lambda: posted_calls(slow) == 4)
        shows(["hold"], 3)
    with gate.accept()[0]:
        shows(["rows"] * 3, 0)
    assert [answer.result() for answer in answers] == [[-1]] * 3

    bulk, ages = in_thread(slow.rows, [-1] * 400, path), []
    for _ in range(2):
        with gate.accept()[0]:
            eventually(lambda: age(driver, name) > 0.2 + sum(ages[-1:]))
            shows(["rows"], 0)
            ages.append(age(driver, name))
            if len(ages) == 2:
                nnburst.release(slow)
    assert isinstance(bulk.exception(), nnburst.Error)


def test_callers_that_wait_for_any_replica(share, name, gate, shows):
    slow = share(Slow, name=name, replicas=2)
    with busy(slow, gate), busy(slow, gate):
        answers = [in_thread(slow.echo, number) for number in range(3)]
        shows(["hold", "hold"], 3)
    assert [answer.result() for answer in answers] == [0, 1, 2]


def test_a_file_in_python(load, driver, puppet):
    slow = puppet()
    running = in_thread(load(slow.path).run, HOLD)
    with slow.held():
        assert activity(driver, slow.name) == ([None], 0)
        assert 0 < age(driver, slow.name) < age(driver, slow.name) < 30
    running.result()
    load(slow.path).run(vector(1))
    assert activity(driver, slow.name) == ([], 0)


def test_a_file_in_the_native_loop(start_driver, saved, cleanup):
    own, path = start_driver("--threads", "1"), saved(models.looping())
    first, second = (cleanup.enter_context(nnburst.load(path, address=own.address)) for _ in "ab")
    worker = own.worker(path.stem)
    for _ in range(10):
        first.run(1), second.run(1)
    began = time.monotonic()
    in_thread(first.run, 10**12)
    eventually(lambda: activity(own, path.stem) == ([None], 0))
    in_thread(second.run, 1)
    eventually(lambda: activity(own, path.stem) == ([None], 1))
    assert 0 < age(own, path.stem) < time.monotonic() - began
    first.close(), second.close()
    kill(worker)


def test_metrics_and_odd_text(start_driver, share, gate):
    own, name, odd = start_driver("--metrics", "127.0.0.1:0"), 'a"b\\\n', 'x"}\n\x1b[2J'
    (slow := share(Slow, on=own, name=name)).keep(gate.getsockname())
    in_thread(getattr, slow, odd)
    with gate.accept()[0]:
        in_thread(slow.echo, 1)
        eventually(lambda: activity(own, name) == ([odd], 1))
        found = own.metrics()
        table = cli("status", "--address", own.address).stdout
    labels = {"model": name, "device": "cpu"}
    [waiting], [calls] = found["nnburst_waiting_calls"], found["nnburst_running_calls"]
    assert (waiting.labels, waiting.value) == (labels, 1)
    assert (calls.labels, calls.value) == (labels | {"method": odd}, 1)
    assert 0 < found["nnburst_running_seconds"][0].value < 30
    assert 'x"}\\n\\x1b[2J:' in table and "\x1b" not in table


@pytest.mark.slow
def test_all_drivers(folder):
    # With a /dev/shm of its own, so that it finds no other test's drivers.
    script = """
        import json
        from tests.support.waiting import in_thread
        from tests.support.drivers import Driver, cli, suspended
        assert cli("status", "--all").stdout == "no drivers\\n"
        assert "--address" in cli("status", "--all", "--address", "x").stderr
        os.environ["XDG_RUNTIME_DIR"] = sys.argv[1]
        os.environ.pop("NNBURST_ADDRESS", None)
        with Driver(sys.argv[2]) as stuck, Driver(sys.argv[3]) as dead:
            words = nnburst.share("collections:Counter")
            try:
                with suspended(stuck.process):
                    dead.kill()
                    elsewhere = os.environ | {"XDG_RUNTIME_DIR": sys.argv[2]}
                    table = in_thread(cli, "status", "--all", env=elsewhere)
                    found = cli("status", "--all", "--json", env=elsewhere).stdout
                    print(json.dumps([json.loads(found), table.result().stdout]))
                print(cli("status", "--all", "--json").stdout.count('"pid"'))
            finally:
                cli("stop")
    """
    for name in "abc":
        (folder / name).mkdir()
    said = run_client(script, *(folder / name for name in "abc"), prefix=own_shm("64m"))
    (found, table), count = map(json.loads, said.splitlines())
    on_demand, stuck = found["drivers"]
    assert on_demand["address"].startswith(f"unix:{folder}/a/nnburst-") and count == 2
    assert [model["name"] for model in on_demand["models"]] == ["collections:Counter"]
    assert on_demand["environment"] == sys.prefix
    assert stuck["address"] == f"unix:{folder}/b/driver.sock" and "suspended" in stuck["error"]
    assert "collections:Counter" in table and "is it suspended?" in table
