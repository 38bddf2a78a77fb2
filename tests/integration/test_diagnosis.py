"""What an operator is told about a model, and about its crash."""

import json
import os
import re

import pytest

import nnburst
from nnburst_server.daemon.supervision import process_memory
from tests.support import onnx_models as models
from tests.support import sequence_models
from tests.support.drivers import cli, client, kill
from tests.support.puppet import CRASH, vector
from tests.support.waiting import eventually, in_thread


def test_status_has_the_version_options_memory_and_clients(publish, load, name, driver):
    publish(models.add(1))
    publish(models.add(2), max_batch=4)
    load(name).run([1])
    script = "model = nnburst.load(sys.argv[1], address=sys.argv[2]); print(); sys.stdin.read()"
    with client(script, name, driver.address) as other:
        other.stdout.readline()
        row, shown = driver.model(name), cli("status", "--address", driver.address).stdout
    assert (row["version"], row["options"]) == (2, {"max_batch": 4})
    assert row["client_pids"] == sorted([os.getpid(), other.pid])
    assert 10e6 < row["memory_bytes"] <= driver.worker(name).memory_info().rss
    pids = ",".join(map(str, row["client_pids"]))
    assert re.search(rf"{name} +ready +cpu +\d+ +2 +\d+ MB +{pids} .*s/.* max_batch=4", shown)


@pytest.mark.parametrize("engine", ["in C", "in Python"])
def test_every_call_is_in_the_histograms(start_driver, load, saved, puppet, engine):
    own = start_driver("--metrics", "127.0.0.1:0")
    path = saved(models.add(1)) if engine == "in C" else puppet(run_seconds=0.002).path
    model = load(path, own)
    for _ in range(100):
        model.run(vector(1))
    row = own.model(path.stem)
    for phase in "queue", "compute":
        assert 0 < row[f"{phase}_p50_seconds"] <= row[f"{phase}_p99_seconds"]
    assert engine == "in C" or row["compute_p50_seconds"] >= 0.002 * 7 / 8
    families = own.metrics()
    for phase in "queue", "compute":
        *buckets, count, total = families[f"nnburst_{phase}_latency_seconds"]
        assert count.value == buckets[-1].value == 100 and total.value > 0
        median = next(float(bucket.labels["le"]) for bucket in buckets if bucket.value >= 50)
        assert row[f"{phase}_p50_seconds"] <= median


def test_a_crash_is_logged_with_its_call_and_traceback(start_driver, load, puppet):
    own, crashing = start_driver(), puppet()
    with pytest.raises(nnburst.DeadObjectError):
        load(crashing.path, own).run(CRASH)
    call = rf"SIGSEGV.*a call of client \d+ \(pid {os.getpid()}\) with 'x' \(4,\)"
    eventually(lambda: re.search(f"'{crashing.name}' failed: .*{call}", own.log.read_text()))
    assert re.search(r'nnburst_puppet.py", line \d+ in segfault', own.log.read_text())


def test_a_kill_during_a_run_in_c_is_logged_with_its_shapes(start_driver, load, saved):
    own = start_driver()
    model, worker = load(path := saved(models.looping()), own), own.worker(path.stem)
    for _ in range(10):
        model.run(1)
    began = sum(worker.cpu_times()[:2])
    running = in_thread(model.run, 10**12)
    eventually(lambda: sum(worker.cpu_times()[:2]) > began + 0.2)
    kill(worker)
    eventually(lambda: re.search(r"died of SIGKILL.* with 'n' \(\)", own.log.read_text()))
    model.close()
    assert running.exception()


def test_a_kill_for_lack_of_memory_is_called_that(start_driver, load, saved, folder):
    # No test may exhaust the machine, so the driver reads the kernel's count from this file.
    (count := folder / "vmstat").write_text("oom_kill 3\n")
    (folder / "sitecustomize.py").write_text(
        f"import sys\nif 'nnburst_server' in sys.orig_argv:\n"
        f"    import {process_memory.__name__} as found; found._KERNEL_COUNTS = {str(count)!r}"
    )
    own = start_driver(prefix=["env", f"PYTHONPATH={folder}"])
    model = load(path := saved(models.add(1)), own)
    for kills, reason in (3, "died of SIGKILL"), (4, "killed for lack of memory"):
        (folder / "new").write_text(f"pgfault 9\noom_kill {kills}\n")
        (folder / "new").replace(count)
        kill(own.worker(path.stem))
        assert model.run([1])["y"] == 2 and reason in own.model(path.stem)["reason"]
        assert reason in own.log.read_text()


def test_inspect(driver, saved, publish, name):
    def inspect(*words):
        result = cli("inspect", *words, "--address", driver.address)
        return result.stdout + result.stderr

    shown = inspect(saved(models.two_layers(1)))
    assert re.search(r"INPUT.*\nx +float32 +\(n, 4\)\n\nOUTPUT.*\ny +float32 +\(n, 8\)", shown)
    assert "state: none" in shown and "can batch: yes" in shown
    assert re.search("can batch: no: .*'x'", inspect(saved(models.relu())))
    mixing = saved(models.unary("Softmax", ["n", 4], axis=0))
    assert re.search("can batch: no: .*Softmax", inspect(mixing))
    publish(sequence_models.running_sum(), state={"next_*": "*"})
    assert "state: next_total -> total" in inspect(name)
    found = json.loads(inspect(name, "--json"))
    assert (found["version"], found["can_batch"], found["inputs"][0]["shape"]) == (1, True, [-1, 3])
    assert inspect("missing.onnx").startswith("nnburst: 'missing.onnx' is neither a file")
