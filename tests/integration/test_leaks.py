"""Nothing is left behind, and nothing that lives is touched."""

import operator
import os
import subprocess
from multiprocessing.shared_memory import SharedMemory

import numpy as np
import psutil
import pytest

import nnburst
from nnburst import hal
from tests.support import onnx_models as models
from tests.support.drivers import (
    NNBURST,
    client,
    entries_of,
    mapped_pools,
    of_living,
    run_client,
    shm_entries,
)
from tests.support.needs import own_shm
from tests.support.onnx_models import build, node, value
from tests.support.puppet import HOLD
from tests.support.waiting import eventually


def test_killed_clients_things_are_reclaimed_and_anothers_are_not(load, driver, puppet, transport):
    shared, private = puppet(), puppet()
    survivor = load(shared.path).bind()
    script = """
        models = [nnburst.load(p, address=sys.argv[1], transport=sys.argv[2]) for p in sys.argv[4:]]
        frame = nnburst.empty(4)
        frame[...] = 0
        models[0].run(frame)
        frame[0] = float(sys.argv[3])
        models[1].run(frame)
    """
    with client(script, driver.address, transport, HOLD[0], private.path, shared.path) as victim:
        with shared.held() as gate:
            entries = entries_of(victim)
            assert len(entries) >= 4
            victim.kill()
            assert gate.recv(1) == b""
    worker = driver.worker(shared.name)
    eventually(lambda: not entries & (shm_entries() | mapped_pools(worker)))
    eventually(lambda: not driver.model(private.name) and not driver.model(shared.name)["bursts"])
    survivor.run()
    assert survivor.outputs["y"].tolist() == [1] * 4


def test_next_start_sweeps_what_a_killed_daemon_left(saved, folder):
    # With a /dev/shm of its own, where no other driver sweeps first.
    script = """
        from tests.support.drivers import Driver, client, shm_entries, suspended
        live, victim = Driver(sys.argv[2]), Driver(sys.argv[3], start=False)
        with live, nnburst.load(sys.argv[1], address=live.address) as model:
            model.run([1])
            live.await_rest()
            with suspended(live.process):
                before = shm_entries()
                victim.start()
                holder = "m = nnburst.load(sys.argv[1], address=sys.argv[2]); "
                holder += "m.run([1]); print(); input()"
                with client(holder, sys.argv[1], victim.address) as child:
                    child.stdout.readline()
                    victim.kill()
                left = shm_entries() - before
                assert left and os.path.exists(victim.path)
                victim.start()
                assert not left & shm_entries()
                victim.stop()
                assert shm_entries() == before
            print(model.run([1, 2])["y"])
        print(os.listdir("/dev/shm"))
    """
    for name in "ab":
        (folder / name).mkdir()
    arguments = saved(models.add(1)), folder / "a", folder / "b"
    assert run_client(script, *arguments, prefix=own_shm("64m")) == "[2. 3.]\n[]\n"


def test_daemon_killed_while_it_starts_blocks_no_restart(start_driver):
    own = start_driver(start=False)
    with subprocess.Popen([*NNBURST, "serve", "--address", own.address]) as starting:
        eventually(lambda: os.path.exists(f"{own.path}.lock"))
        starting.kill()
    own.start()
    assert own.status()["pid"] == own.process.pid


@pytest.mark.slow
def test_allocate_run_free_returns_to_the_baseline(load, saved, driver):
    path = saved(models.add(1))
    model = load(path)
    model.run(np.zeros(100_000, np.float32))
    processes = psutil.Process(), driver.worker(path.stem)

    def footprint():
        counts = [process.num_fds() for process in processes]
        return entries_of(processes[0]), *counts, *map(mapped_pools, processes)

    baseline = footprint()
    for cycle in range(2000):
        frame = nnburst.empty(100_000 if cycle % 2 else 10)
        frame[...] = cycle
        assert model.run(frame)["y"][-1] == cycle + 1
        if cycle % 100 == 0:
            with model.bind((5,)) as call:
                call.run()
    del frame, call
    eventually(lambda: all(map(operator.le, footprint(), baseline)))


def test_models_that_are_dropped_leave_no_descriptors(driver, saved, transport):
    path, process = saved(models.add(1)), psutil.Process()
    with nnburst.load(path, address=driver.address):
        baseline = process.num_fds()
        for _ in range(30):
            nnburst.load(path, address=driver.address, transport=transport).run([1])
        eventually(lambda: process.num_fds() <= baseline + 2)


def test_failed_calls_over_grpc_leave_no_descriptors_in_the_daemon(start_driver, saved):
    path = saved(models.counting())
    own = start_driver(path)
    daemon = own.processes()[0]
    for _ in range(3):
        with nnburst.load(path, address=own.address, transport="grpc") as model:
            assert len(model.run(np.array(900))["range"]) == 900  # It does not fit at first.
        eventually(lambda: not any("nnburst-mailbox" in m.path for m in daemon.memory_maps()))


def test_memory_levels_off_over_thousands_of_shapes(start_driver, saved):
    """The processes are new, since the kernel may fill an old heap's holes with huge pages."""
    layers = [node("Sin", [f"t{n}"], [f"t{n + 1}"]) for n in range(30)]
    path = saved(build(layers, [value("t0", ["a", "b"])], [value("t30", ["a", "b"])]))
    script = """
        import psutil
        shapes = [(a, b) for a in range(1, 81) for b in range(1, 81)]
        np.random.default_rng(0).shuffle(shapes)
        model = nnburst.load(sys.argv[1], address=sys.argv[2])
        for part in shapes[:1500], shapes[1500:]:
            for shape in part:
                model.run(np.zeros(shape, np.float32))
            print(*(psutil.Process(pid).memory_info().rss for pid in (None, int(sys.argv[3]))))
    """
    own = start_driver(path)
    output = run_client(script, path, own.address, own.worker(path.stem).pid)
    early, late = np.loadtxt(output.splitlines())
    assert (late - early < 3e6).all(), output


def test_arrays_stay_valid_after_close_and_exit_is_quiet(driver, saved, transport):
    script = """
        import gc
        model = nnburst.load(sys.argv[1], address=sys.argv[2], transport=sys.argv[3])
        call, frame = model.bind((2,)), nnburst.empty(2)
        frame[...] = call.inputs["x"][...] = 1
        call.run()
        kept = [call.inputs["x"], call.outputs["y"], model.run(frame)["y"], frame[1:]]
        model.close()
        del model, call, frame
        gc.collect()
        print([array.tolist() for array in kept])
        still_open = nnburst.load(sys.argv[1], address=sys.argv[2]).bind((2,))
        still_open.run()
        print(still_open._workspace.pools.memory["fixed"].name.rpartition("-")[0])
    """
    arrays, owner = run_client(script, saved(models.add(1)), driver.address, transport).splitlines()
    assert arrays == "[[1.0, 1.0], [2.0, 2.0], [2.0, 2.0], [1.0]]"
    assert not [name for name in shm_entries() if name.startswith(owner)]


def test_process_that_only_attached_leaves_the_segment(start_driver, saved, cleanup):
    own, segment = start_driver(), SharedMemory(create=True, size=512)
    cleanup.callback(segment.unlink)
    cleanup.callback(segment.close)
    with hal.connect(own.address) as connection:
        prepared = connection.device().prepare_model(saved(models.relu()))
        arguments = [hal.Argument(0, 0, 256)], [hal.Argument(0, 256, 256)]
        prepared.execute(hal.Request(*arguments, [hal.Memory(segment)]))
    assert "resource_tracker" not in str(of_living(psutil.Process.cmdline, own.processes()))
    own.stop()
    assert os.path.exists(f"/dev/shm/{segment.name}")
    assert "leaked" not in own.log.read_text()


def test_full_shm_is_an_error_with_the_bytes_needed_and_free(saved, folder, transport):
    script = """
        import re
        from multiprocessing.shared_memory import SharedMemory
        from tests.support.drivers import Driver
        with Driver(sys.argv[1]) as driver:
            add, count = (
                nnburst.load(path, address=driver.address, transport=sys.argv[2])
                for path in sys.argv[3:]
            )
            sparse = SharedMemory(create=True, size=80 << 20)
            for too_much in (
                lambda: nnburst.empty(80 << 20, "uint8"),
                lambda: add.run(np.zeros(10 << 20, np.float32)),
                lambda: add.bind((10 << 20,)),
                lambda: count.run(10 << 20),
                lambda: nnburst.hal.Memory(sparse),
            ):
                try:
                    too_much()
                    sys.exit("it fitted")
                except nnburst.ResourceExhaustedError as error:
                    needed, free = map(int, re.findall(r"(\\d+) bytes", str(error)))
                    assert needed >= 80 << 20 > 64 << 20 >= free and "--shm-size" in str(error)
            sparse.unlink()
            print(add.run(np.ones(6 << 20, np.float32))["y"][-1], count.run(2)["range"])
    """
    arguments = folder, transport, saved(models.add(1)), saved(models.counting())
    assert run_client(script, *arguments, prefix=own_shm("64m")) == "2.0 [0 1]\n"


def test_another_shm_is_reported_on_connecting(load, start_driver):
    with pytest.raises(nnburst.DeviceUnavailableError, match=r"another /dev/shm.*--ipc=host"):
        load(models.relu(), on=start_driver(prefix=own_shm("8m")))


def test_released_worker_becomes_the_spare(start_driver, saved):
    own, path = start_driver(), saved(models.add(1))
    with nnburst.load(path, address=own.address):
        worker = own.worker(path.stem)
    eventually(lambda: own.spares() == [worker])
    with nnburst.load(path := saved(models.add(2)), address=own.address) as model:
        assert model.run([1])["y"] == 3
        assert own.worker(path.stem) == worker
