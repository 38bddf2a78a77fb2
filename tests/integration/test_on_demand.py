"""A driver that was started on demand serves later clients as well as its first."""

import json
import os
import resource
import shutil
from pathlib import Path

import psutil
import pytest

import nnburst
from nnburst_shared.system.address import default_path
from tests.support import onnx_models as models
from tests.support.drivers import cli, client, finish, is_gone, kill
from tests.support.waiting import eventually


def status():
    return json.loads(cli("status", "--json").stdout)


@pytest.mark.parametrize("hard", [False, True], ids=["soft limit", "hard limit"])
def test_it_takes_the_users_limits_and_not_its_first_clients(on_demand, saved, hard):
    script = """
        import resource
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        for kind, limit in (resource.RLIMIT_NOFILE, 128), (resource.RLIMIT_FSIZE, 1 << 30):
            hard = limit if sys.argv[2] == "True" else resource.getrlimit(kind)[1]
            resource.setrlimit(kind, (limit, hard))
        model = nnburst.load(sys.argv[1])
        print(model.run([1])["y"])
        input()
        print(model.bind((1,)).run(), model.run([2])["y"])
    """
    path = saved(models.add(1))
    with client(script, path, hard) as first:
        assert first.stdout.readline() == "[2.]\n"
        started = psutil.Process(status()["pid"])
        assert set(started.cpu_affinity()) == os.sched_getaffinity(0)
        with nnburst.load(path) as model:
            calls = [model.bind((1,)) for _ in range(150)]
            for call in calls:
                call.run()
            found = status()
            daemon = psutil.Process(found["pid"])
            for process in daemon, psutil.Process(found["models"][0]["worker_pid"]):
                assert set(process.cpu_affinity()) == os.sched_getaffinity(0)
                for kind in resource.RLIMIT_NOFILE, resource.RLIMIT_FSIZE:
                    assert process.rlimit(kind)[0] % 2**64 >= resource.getrlimit(kind)[0] % 2**64
            assert hard or daemon == started
            print(file=first.stdin, flush=True)
            assert finish(first) == "None [3.]\n"
            if daemon != started:  # Without the right to raise a hard limit, it has made way.
                eventually(lambda: is_gone(started))
            assert status()["pid"] == daemon.pid


@pytest.mark.slow
@pytest.mark.parametrize("deleted", ["socket", "folder"])
def test_a_cleaner_deletes_its_files(on_demand, saved, deleted):
    path, socket = saved(models.add(1)), Path(default_path())
    with nnburst.load(path) as model:
        daemon = psutil.Process(status()["pid"])
        for _ in range(2):
            socket.unlink() if deleted == "socket" else shutil.rmtree(socket.parent)
            with model.bind((1,)) as call:
                call.run()
            if deleted == "folder":
                eventually(lambda: Path(f"{socket}.logs/driver.log").exists())
            with nnburst.load(path) as later:
                assert later.run([1])["y"] == 2
            assert status()["pid"] == daemon.pid
        kill(daemon)
        assert model.run([2])["y"] == 3
    assert cli("stop").returncode == 0
    assert os.listdir(socket.parent) == [f"{socket.name}.logs"]


def test_it_outlives_its_first_clients_terminal(on_demand, saved):
    script = """
        import pty
        child, terminal = pty.fork()
        if not child:
            nnburst.load(sys.argv[1]).run([1])
            print("loaded")
            input()
        os.read(terminal, 100)
        print("loaded")
        input()
        os.write(terminal, b"\\x03")
        os.read(terminal, 100)
        os.close(terminal)
        os.waitpid(child, 0)
    """
    with client(script, path := saved(models.add(1))) as first:
        assert first.stdout.readline() == "loaded\n"
        daemon = psutil.Process(status()["pid"])
        assert daemon.terminal() is None
        first.stdin.write("\n")
        assert finish(first) == ""
    with nnburst.load(path) as model:
        assert (model.run([1])["y"], status()["pid"]) == (2, daemon.pid)
