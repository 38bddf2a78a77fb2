"""Timeouts, stuck workers, Ctrl-C and SIGTERM. `make bench` shows how quick each is."""

import os
import signal
import threading
import time

import numpy as np
import pytest

import nnburst
from nnburst import hal
from tests.support import onnx_models as models
from tests.support.drivers import (
    client,
    entries_of,
    finish,
    is_gone,
    own_shm_entries,
    shm_entries,
    suspended,
)
from tests.support.puppet import FREEZE, HOLD, HOLD_UNCANCELLABLY, vector
from tests.support.waiting import PATIENCE, eventually, in_thread


def assert_times_out(function, *args):
    start = time.monotonic()
    with pytest.raises(nnburst.MissedDeadlineError) as caught:
        function(*args, timeout=0.05)
    assert 0.045 < time.monotonic() - start < 3
    assert isinstance(caught.value, TimeoutError)


def test_timeout_with_a_stopped_worker_or_daemon(load, saved, driver):
    path = saved(models.add(1))
    model = load(path)
    call = model.bind((1,))
    call.run()
    model.run([0])
    worker = driver.worker(path.stem)
    with suspended(worker):
        for _ in range(2):
            assert_times_out(model.run, [1])
            assert_times_out(call.run)
        with suspended(driver.process):
            assert_times_out(model.run, [2])
            assert_times_out(call.run)
            assert_times_out(load, path)
    call.inputs["x"][...] = 20
    call.run()
    assert (model.run([10])["y"], call.outputs["y"]) == (11, 21)
    assert driver.worker(path.stem) == worker
    eventually(lambda: driver.model(path.stem)["bursts"] == 2)


def test_timeout_cancels_the_engine_and_spares_the_worker(load, saved, driver):
    path = saved(models.looping())
    model = load(path)
    worker, call = driver.worker(path.stem), model.bind()
    for _ in range(os.cpu_count() + 1):  # More than there are executors to occupy.
        assert_times_out(model.run, 10**12)
    call.inputs["n"][...] = 10**12
    assert_times_out(call.run)
    call.inputs["n"][...] = 5
    call.run()
    assert model.run(3)["total"] == 3
    assert call.outputs["total"] == 5
    assert driver.worker(path.stem) == worker


def test_late_answer_never_reaches_a_later_call(load, puppet):
    slow = puppet()
    model = load(slow.path)
    call = model.bind()
    call.run()
    call.inputs["x"] = HOLD_UNCANCELLABLY
    with pytest.raises(TimeoutError):
        call.run(timeout=0.5)
    with slow.held():
        call.inputs["x"] = vector(7)
        assert_times_out(call.run)
        call.start()
    call.wait()
    assert call.outputs["y"].tolist() == [8, 1, 1, 1]


def test_burst_does_not_reuse_memory_that_the_worker_still_has(connect, puppet):
    slow = puppet()
    burst = connect().device().prepare_model(slow.path).configure_execution_burst()
    late, y = np.zeros(4, np.float32), np.zeros(4, np.float32)
    with pytest.raises(TimeoutError):
        burst.execute(
            hal.Request([HOLD_UNCANCELLABLY], [late, None]), deadline=hal.deadline_after(0.5)
        )
    with slow.held():
        second = in_thread(burst.execute, hal.Request([vector(7)], [y, None]))
    second.result()
    assert (late.tolist(), y.tolist()) == ([0] * 4, [8, 1, 1, 1])


@pytest.mark.slow
def test_load_that_times_out_leaves_nothing(load, puppet, driver):
    slow = puppet(on_prepare="hold")
    loading = in_thread(load, slow.path, timeout=2)
    with slow.held() as gate:
        assert isinstance(loading.exception(), nnburst.MissedDeadlineError)
        assert gate.recv(1) == b""
    eventually(lambda: not driver.model(slow.name))


def test_hang_timeout_replaces_a_stopped_worker(load, start_driver, saved):
    own, path = start_driver("--hang-timeout=1"), saved(models.add(1))
    model = load(path, on=own)
    worker = own.worker(path.stem)
    with suspended(worker):
        assert_times_out(model.run, [1])
        assert model.run([2])["y"] == 3
        assert is_gone(worker)
    assert "stuck" in own.model(path.stem)["reason"]


@pytest.mark.parametrize("hanging", [HOLD_UNCANCELLABLY, FREEZE], ids=["run", "GIL"])
def test_hang_timeout_ends_a_call_that_always_hangs(start_driver, puppet, hanging):
    with nnburst.load(puppet().path, address=start_driver("--hang-timeout=0.5").address) as model:
        with pytest.raises(nnburst.DeadObjectError, match="twice"):
            model.run(hanging)
        assert model.run(vector(1))["y"][0] == 2


def test_hang_timeout_ends_a_load_that_makes_no_progress(start_driver, puppet):
    own = start_driver("--hang-timeout=0.5")
    with pytest.raises(nnburst.DeadObjectError, match="stuck"):
        nnburst.load(puppet(on_prepare="hold").path, address=own.address)


def test_ctrl_c_interrupts_a_wait(driver, puppet, transport):
    slow = puppet()
    script = """
        model = nnburst.load(sys.argv[1], address=sys.argv[2], transport=sys.argv[3])
        call = model.bind()
        call.inputs["x"][0] = float(sys.argv[4])
        for wait in lambda: model.run(call.inputs["x"].copy()), call.run:
            try:
                wait()
            except KeyboardInterrupt:
                print("interrupted")
        call.inputs["x"][0] = 4
        call.run()
        print(model.run([1, 0, 0, 0])["y"][0], call.outputs["y"][0])
    """
    with client(script, slow.path, driver.address, transport, HOLD[0]) as child:
        for _ in range(2):
            with slow.held() as gate:
                child.send_signal(signal.SIGINT)
                assert gate.recv(1) == b""  # The run was cancelled.
        assert finish(child) == "interrupted\ninterrupted\n2.0 5.0\n"


@pytest.mark.slow
@pytest.mark.parametrize("polling", ["1", "0"])
def test_interrupt_at_any_instruction_leaves_calls_right(driver, saved, monkeypatch, polling):
    monkeypatch.setenv("NNBURST_POLLING", polling)
    script = """
        import random, signal
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        call = nnburst.load(sys.argv[1], address=sys.argv[2]).bind((1,))
        x, y = call.inputs["x"], call.outputs["y"]
        call.run()
        random.seed(0)
        for step in range(3000):
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 2e-4))
                while True:
                    call.run()
            except KeyboardInterrupt:
                x[0] = step
                call.run(timeout=20)
                assert y[0] == step + 1
    """
    with client(script, saved(models.add(1)), driver.address) as child:
        finish(child)


def test_closing_ends_a_running_call(load, puppet):
    slow = puppet()
    model = load(slow.path)
    running = in_thread(model.run, HOLD_UNCANCELLABLY)
    with slow.held():
        model.close()
        assert "closed" in str(running.exception())


def test_sigterm_lets_running_calls_finish_and_leaves_nothing(load, start_driver, puppet):
    before = own_shm_entries()
    own, slow = start_driver(), puppet()
    model = load(slow.path, on=own)
    running = in_thread(model.run, HOLD)
    with slow.held():
        processes = own.processes()
        entries = own_shm_entries(own.process) - before
        owners = tuple(name[: len("nnburst-") + 16] for name in entries_of(own.process))
        own.process.terminate()
        eventually(lambda: not os.path.exists(own.path))
        assert own.process.poll() is None
    np.testing.assert_array_equal(running.result()["y"], HOLD + 1)
    model.close()
    assert own.process.wait() == 0
    assert all(map(is_gone, processes))
    assert sorted(os.listdir(own.log.parent)) == [own.log.name, "driver.sock.logs"]
    assert not [name for name in shm_entries() if name in entries or name.startswith(owners)]
    assert "Traceback" not in own.log.read_text()


def test_second_signal_does_not_wait(load, start_driver, puppet):
    own, slow = start_driver(), puppet()
    running = in_thread(load(slow.path, on=own).run, HOLD_UNCANCELLABLY)
    with slow.held():
        own.process.terminate()
        eventually(lambda: not os.path.exists(own.path))
        own.process.send_signal(signal.SIGINT)
        assert own.process.wait() == 0
    assert isinstance(running.exception(), nnburst.DeadObjectError)


@pytest.mark.slow
def test_idle_processes_block_instead_of_polling(start_driver, saved, transport):
    """The processes are this test's own, since shared ones clean up after earlier tests."""
    # The product is large enough for the engine to use its threads, which like to spin.
    ends = [models.value("x", [64, 512])], [models.value("y", [64, 512])]
    weights = np.ones((512, 512), np.float32)
    product = models.build([models.node("MatMul", ["x", "w"], ["y"])], *ends, w=weights)
    script = """
        import time
        from tests.support.drivers import cpu_seconds
        where = {"address": sys.argv[1], "transport": sys.argv[2]}
        threaded = nnburst.load(sys.argv[3], threads=2, **where)
        model, x = nnburst.load(sys.argv[4], **where), np.ones((64, 512), np.float32)
        threaded.run(x)
        print("loaded")
        pids = [os.getpid(), *map(int, input().split())]
        for _ in range(3):
            for _ in range(1000):
                assert model.run([2])["y"] == 3
            assert (threaded.run(x)["y"] == 512).all()
            before = list(map(cpu_seconds, pids))
            time.sleep(1)  # Idleness is what is measured.
            print(*np.subtract(list(map(cpu_seconds, pids)), before))
    """
    own, paths = start_driver(), (saved(product), saved(models.add(1)))
    with client(script, own.address, transport, *paths) as child:
        assert child.stdout.readline() == "loaded\n", finish(child)
        own.await_rest()
        processes = own.process, *own.templates(), *(own.worker(path.stem) for path in paths)
        print(*(process.pid for process in processes), file=child.stdin, flush=True)
        used = np.loadtxt(finish(child).splitlines())
    # Polling shows in every pause. A virtual machine's stalls count as CPU time too, but in few.
    assert used.min(axis=0).sum() < 0.03, used


def test_a_call_that_is_held_among_quick_ones_holds_up_no_other(load, saved, start_driver):
    """Quick calls share one executor, and this model's are quick until n is large."""
    model = load(saved(models.looping()), on=start_driver("--threads=2"), threads=1)
    held, has_timed_out = model.bind(), threading.Event()

    def call_quickly():
        count = 0
        while not has_timed_out.is_set():
            assert next(iter(model.run(0, timeout=1).values())) == 0
            count += 1
        return count

    others = [in_thread(call_quickly) for _ in range(3)]
    try:
        for _ in range(500):
            held.run()
        held.inputs["n"] = 10**12
        with pytest.raises(nnburst.MissedDeadlineError):
            held.run(timeout=2)
    finally:
        has_timed_out.set()
    assert all(other.result(PATIENCE) for other in others)
