"""Workers are forked from the template, and do not depend on it."""

import os

import numpy as np
import psutil
import pytest

import nnburst
from tests.support import onnx_models as models
from tests.support.drivers import PLUGIN, is_gone, kill, suspended
from tests.support.onnx_models import build, node, value
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow


@pytest.fixture
def load_new(saved, cleanup):
    """Loads a model that needs a worker of its own, and returns it with that worker."""

    def load_new(driver, model=None):
        path = saved(model or models.add(1))
        loaded = cleanup.enter_context(nnburst.load(path, address=driver.address))
        assert model or loaded.run([1])["y"] == 2
        return loaded, driver.worker(path.stem)

    return load_new


def is_forked(worker):
    return worker.cmdline()[0] == "nnburst_server.worker"


def test_workers_share_memory_and_hold_nothing_of_one_another(start_driver, load_new):
    own = start_driver()
    workers = [load_new(own)[1] for _ in range(4)]
    for worker in workers:
        assert is_forked(worker) and worker.ppid() == own.process.pid
        assert os.getpgid(worker.pid) == worker.pid
        memory = worker.memory_full_info()
        assert memory.uss < memory.rss / 3
    eventually(lambda: len({worker.num_fds() for worker in workers}) == 1)
    [template] = own.templates()
    assert (template.num_threads(), template.num_fds()) == (1, 4)
    assert "onnxruntime" not in str(psutil.Process(own.process.pid).memory_maps())


def test_an_empty_driver_keeps_no_worker(start_driver):
    own = start_driver()
    eventually(lambda: own.processes()[1:] == own.templates())


def test_the_templates_death_harms_no_worker(start_driver, load_new):
    own = start_driver()
    model, worker = load_new(own)
    for _ in range(2):
        [template] = own.templates()
        kill(template)
        eventually(lambda t=template: not t.is_running())
        assert model.run([2])["y"] == 3 and not is_gone(worker)
        assert is_forked(load_new(own)[1])
    everything = own.processes()
    own.kill()
    eventually(lambda: all(map(is_gone, everything)))


def test_a_stopped_template_is_replaced(start_driver, load_new):
    own = start_driver()
    model, worker = load_new(own)
    with suspended(own.templates()[0]):
        kill(worker)
        assert model.run([2])["y"] == 3
    assert "is replaced" in own.log.read_text()
    assert any(is_forked(load_new(own)[1]) for _ in range(3))


def test_workers_are_executed_if_a_library_starts_a_thread(start_driver, load_new, folder):
    (folder / "sitecustomize.py").write_text(
        "import threading\nthreading.Thread(target=threading.Event().wait, daemon=True).start()"
    )
    own = start_driver(prefix=["env", f"PYTHONPATH={folder}:{PLUGIN}"])
    model, worker = load_new(own)
    assert not is_forked(worker) and not own.templates()
    assert own.log.read_text().count("workers cannot be forked") == 1
    own.await_rest()
    kill(worker)
    assert model.run([2])["y"] == 3


def test_a_spare_waits_if_a_backend_is_slow_to_import(start_driver, load_new, folder):
    (folder / "slow.py").write_text(
        "import time\nfrom nnburst_puppet import *\nwhile time.process_time() < 0.2: pass"
    )
    (installed := folder / "slow-1.dist-info").mkdir()
    (installed / "METADATA").write_text("Name: slow\nVersion: 1\n")
    entries = next(PLUGIN.glob("*/entry_points.txt")).read_text()
    (installed / "entry_points.txt").write_text(entries.replace("nnburst_puppet", "slow"))
    own = start_driver(prefix=["env", f"PYTHONPATH={folder}:{PLUGIN}"])
    load_new(own)
    [spare] = eventually(own.spares)
    assert load_new(own)[1] == spare


def test_forked_workers_draw_different_random_numbers(start_driver, load_new):
    own = start_driver()
    noise = build([node("RandomUniformLike", ["x"], ["y"])], [value("x", [8])], [value("y", [8])])
    first, second = (load_new(own, noise)[0].run(np.zeros(8, np.float32))["y"] for _ in range(2))
    assert first.tolist() != second.tolist()


def test_what_an_object_leaves_behind_is_collected(start_driver):
    class Abandoner:
        def leave_a_process(self):
            import subprocess

            return int(subprocess.check_output(["sh", "-c", "true & echo $!"]))

    own = start_driver()
    with nnburst.share(Abandoner, address=own.address) as shared:
        pid = shared.leave_a_process()
        eventually(lambda: not psutil.pid_exists(pid))
