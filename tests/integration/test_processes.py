"""Threads, fork, pickling, and starting the driver on demand."""

import json
import os
import pickle
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from http.client import HTTPConnection

import numpy as np
import psutil
import pytest

import nnburst
from tests.support import onnx_models as models
from tests.support.drivers import PLUGIN, cli, client, finish, is_gone, kill, run_client
from tests.support.puppet import HOLD, vector
from tests.support.waiting import PATIENCE, eventually, in_thread


def test_threads_each_get_their_own_answers(load):
    model = load(models.add(1))

    def call_often(thread):
        for step in range(60):
            x = np.full(1 + step % 7, 1000 * thread + step, np.float32)
            np.testing.assert_array_equal(model.run(x)["y"], x + 1)

    with ThreadPoolExecutor(16) as threads:
        list(threads.map(call_often, range(16)))


def test_a_worker_runs_one_execution_per_core_and_queues_the_rest(load, puppet):
    slow, cores = puppet(), len(os.sched_getaffinity(0))
    model = load(slow.path)
    calls = [in_thread(model.run, HOLD) for _ in range(cores + 1)]
    with ExitStack() as stack:
        for _ in range(cores):
            stack.enter_context(slow.held())
        with pytest.raises(TimeoutError):
            model.run(vector(1), timeout=0.1)
    slow.held().close()
    assert all(call.result()["y"][0] == HOLD[0] + 1 for call in calls)


def test_busy_clients_starve_nobody(start_driver, saved, transport):
    own = start_driver(prefix=["taskset", "-c", str(min(os.sched_getaffinity(0)))])
    path = saved(models.add(1))
    script = """
        call = nnburst.load(sys.argv[1], address=sys.argv[2]).bind((1,))
        call.run()
        print()
        while True:
            call.run()
    """
    with client(script, path, own.address) as first, client(script, path, own.address) as second:
        assert first.stdout.readline() == second.stdout.readline() == "\n"
        with nnburst.load(path, address=own.address, transport=transport) as model:
            assert [model.run([n], timeout=10)["y"] for n in range(50)] == list(range(1, 51))


def test_fork_reconnects_and_frees_nothing_of_the_parents(driver, saved, transport):
    script = """
        model = nnburst.load(sys.argv[1], address=sys.argv[2], transport=sys.argv[3])
        call, frame = model.bind((1,)), nnburst.empty(1)
        call.inputs["x"][...] = frame[...] = 5
        call.run()
        model.run(frame)
        workspaces = call._workspace, model._calling[1].idle[0]
        bursts = [one.link.burst for one in workspaces]
        if os.fork() == 0:
            for use in call.run, call.start, lambda: call.inputs["x"]:
                try:
                    use()
                    sys.exit("an inherited call worked")
                except nnburst.Error as error:
                    assert "fork" in str(error)
            own = nnburst.empty(1)
            own[...] = 1
            print(model.run(own)["y"], model.run(frame)["y"])
            model.close()
            sys.exit()
        assert os.wait()[1] == 0
        call.run()
        print(model.run(frame[:])["y"], call.outputs["y"], model.run([1, 2])["y"])
        assert bursts == [one.link.burst for one in workspaces], "the child broke them"
    """
    path = saved(models.add(1))
    assert run_client(script, path, driver.address, transport) == "[2.] [6.]\n[6.] [6.] [2. 3.]\n"


def test_fork_while_other_threads_call(driver, puppet, transport):
    script = """
        import threading
        model = nnburst.load(sys.argv[1], address=sys.argv[2], transport=sys.argv[3])
        done = threading.Event()
        def keep_calling():
            step = 0
            while not done.is_set():
                step += 1
                assert model.run([step, 0, 0, 0])["y"][0] == step + 1
        def keep_loading():
            while not done.is_set():
                nnburst.load(sys.argv[1], address=sys.argv[2]).close()
        threads = [threading.Thread(target=work) for work in (keep_calling, keep_loading)]
        for thread in threads:
            thread.start()
        try:
            for step in range(15):
                if os.fork() == 0:
                    os._exit(int(model.run([step, 0, 0, 0], timeout=20)["y"][0] != step + 1))
                assert os.wait()[1] == 0
        finally:
            done.set()
    """
    run_client(script, puppet(run_seconds=0.03).path, driver.address, transport)


def test_fork_right_after_the_last_connection_closed(driver):
    script = """
        import signal
        for _ in range(200):
            nnburst.hal.connect(sys.argv[1]).close()
            if os.fork() == 0:
                signal.alarm(20)
                nnburst.hal.connect(sys.argv[1]).device()
                os._exit(0)
            assert os.wait()[1] == 0
    """
    run_client(script, driver.address)


def test_child_does_not_keep_its_dead_parents_things(driver, saved):
    path = saved(models.add(1))
    script = """
        call = nnburst.load(sys.argv[1], address=sys.argv[2]).bind((1,))
        call.run()
        if os.fork() == 0:
            print(call._workspace.pools.memory["fixed"].name)
        sys.stdin.read()
    """
    with client(script, path, driver.address) as parent:
        pool = parent.stdout.readline().strip()
        parent.kill()
        eventually(lambda: not driver.model(path.stem) and not os.path.exists(f"/dev/shm/{pool}"))


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_pool(driver, saved, transport, method):
    script = """
        import multiprocessing
        model = nnburst.load(sys.argv[1], address=sys.argv[2], transport=sys.argv[3])
        model.run([0])
        with multiprocessing.get_context(sys.argv[4]).Pool(3) as pool:
            print([int(r["y"][0]) for r in pool.map(model.run, [[n] for n in range(12)])])
            try:
                pool.apply(model.run, ["text"])
            except nnburst.InvalidArgumentError as error:
                print(error.status.name)
    """
    output = run_client(script, saved(models.add(1)), driver.address, transport, method)
    assert output == f"{list(range(1, 13))}\nINVALID_ARGUMENT\n"


def test_pickle_is_a_reference_to_that_very_content(load, saved, driver):
    path = saved(models.add([1] * 9999))
    model = load(path)
    pickled = pickle.dumps(model)
    assert len(pickled) < 2000
    models.save(models.add(2), path)
    with pickle.loads(pickled) as twin:
        assert twin.inputs == model.inputs
        assert twin.run([0] * 9999)["y"][0] == 1
    model.close()
    eventually(lambda: not driver.model(path.stem))
    with pickle.loads(pickled) as twin, pytest.raises(nnburst.Error, match="has changed"):
        twin.run([0] * 9999)


@pytest.mark.slow
def test_gunicorn_with_preload(driver, saved, folder, transport):
    path = saved(models.add(1))
    (folder / "app.py").write_text(
        f"""import os, nnburst
model = nnburst.load({str(path)!r}, address={driver.address!r}, transport={transport!r})
model.run([0])
def app(request, respond):
    respond("200 OK", [])
    return [b"%d" % model.run([int(request["QUERY_STRING"])])["y"][0]]
"""
    )

    def ask(number):
        connection = HTTPConnection(*listener.getsockname(), timeout=PATIENCE)
        connection.request("GET", f"/?{number}")
        answer = int(connection.getresponse().read())
        connection.close()
        return answer

    with socket.create_server(("127.0.0.1", 0)) as listener:
        options = f"--preload -w3 --threads=2 --max-requests=20 -b fd://{listener.fileno()}"
        with subprocess.Popen(
            [sys.executable, "-m", "gunicorn", *options.split(), "--log-level=warning", "app:app"],
            cwd=folder,
            env={**os.environ, "HOME": str(folder), "XDG_RUNTIME_DIR": str(folder)},
            pass_fds=[listener.fileno()],
            stderr=subprocess.PIPE,
        ) as server:
            try:
                with ThreadPoolExecutor(1) as threads:
                    assert list(threads.map(ask, range(100))) == list(range(1, 101))
            finally:
                server.terminate()
            assert server.communicate()[1] == b""
    eventually(lambda: not driver.model(path.stem))


def test_eight_processes_get_one_driver_and_one_load(on_demand, puppet, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(PLUGIN))
    shared = puppet()
    script = """
        print()
        input()
        model = nnburst.load(sys.argv[1])
        for _ in range(10):
            nnburst.load(sys.argv[1]).close()
        print(model.run([1, 0, 0, 0])["y"][0])
        input()
    """
    with ExitStack() as stack:
        children = [stack.enter_context(client(script, shared.path)) for _ in range(8)]
        for child in children:
            child.stdout.readline()
        for child in children:
            print(file=child.stdin, flush=True)
        assert [child.stdout.readline() for child in children] == ["2.0\n"] * 8
        status = json.loads(cli("status", "--json").stdout)
        assert [(row["name"], row["executions"]) for row in status["models"]] == [(shared.name, 8)]
        assert shared.loads == 1
        for child in children:
            print(file=child.stdin, flush=True)
            finish(child)


def test_on_demand_driver_is_started_again_and_stopped(on_demand, saved, folder):
    def daemon():
        return psutil.Process(json.loads(cli("status", "--json").stdout)["pid"])

    assert cli("status").returncode == cli("stop").returncode == 1
    with nnburst.load(saved(models.add(1))) as model:
        first = daemon()
        assert first.ppid() != os.getpid()
        assert "--idle-exit=60" in first.cmdline()
        kill(first)
        assert model.run([1])["y"] == 2
        second = daemon()
    assert cli("stop").returncode == 0
    assert [left.suffix for left in (folder / f"nnburst-{os.geteuid()}").iterdir()] == [".logs"]
    eventually(lambda: is_gone(second))


@pytest.mark.slow
def test_idle_driver_leaves_after_its_last_client(start_driver, saved):
    own = start_driver("--idle-exit=2")
    with nnburst.load(saved(models.add(1)), address=own.address):
        with pytest.raises(subprocess.TimeoutExpired):
            own.process.wait(3)
    assert own.process.wait(PATIENCE) == 0


def test_an_address_starts_nothing(on_demand, folder, saved, monkeypatch):
    monkeypatch.setenv("NNBURST_ADDRESS", f"unix:{folder}/none.sock")
    with pytest.raises(nnburst.DeviceUnavailableError, match=r"none\.sock.*nnburst serve"):
        nnburst.load(saved(models.relu()))
    assert not list(folder.rglob("*.sock"))
