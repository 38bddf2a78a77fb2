"""The client inside programs that patch, fork or exit around it."""

import pytest

from tests.support import onnx_models as models
from tests.support.drivers import client, finish, run_client, shm_entries
from tests.support.puppet import HOLD

PATCHES = {
    "gevent": "import gevent.monkey, gevent as green; gevent.monkey.patch_all()",
    "gevent without threads": "import gevent.monkey, gevent as green; "
    "gevent.monkey.patch_all(thread=False)",
    "eventlet": "import warnings; warnings.simplefilter('ignore'); import logging; "
    "logging.disable(); import eventlet as green; green.monkey_patch()",
}


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("library", PATCHES)
@pytest.mark.parametrize("transport", ["channel", "grpc"])
def test_other_green_threads_run_during_a_call(driver, puppet, library, when, transport):
    """Only another green thread lets the puppet go on, so a call that blocks them never ends."""
    script = f"""
        {PATCHES[library] if when == "before" else ""}
        model = nnburst.load(sys.argv[1], address=sys.argv[2], transport=sys.argv[3])
        call = model.bind()
        model.run([1, 0, 0, 0]), call.run()
        {PATCHES[library] if when == "after" else ""}
        call.inputs["x"] = hold = [{HOLD[0]}, 0, 0, 0]
        for wait in [
            lambda: model.run(hold),
            lambda: model.run(hold, timeout=60),
            call.run,
            lambda: (call.start(), call.wait()),
            lambda: nnburst.load(sys.argv[4], address=sys.argv[2]),
        ]:
            green.spawn(lambda: (green.sleep(0.01), print("ran")))
            wait()
        answers = {{}}
        def ask(n):
            answers[n] = int(model.run([n, 0, 0, 0], timeout=60)["y"][0])
        for n in range(8):
            green.spawn(ask, n)
        while len(answers) < 8:
            green.sleep(0.01)
        print(answers == {{n: n + 1 for n in range(8)}})
    """
    slow, loading = puppet(), puppet(on_prepare="hold")
    with client(script, slow.path, driver.address, transport, loading.path) as child:
        for gate in [slow] * 4 + [loading]:
            with gate.held():
                assert child.stdout.readline() == "ran\n"
        assert finish(child) == "True\n"


@pytest.mark.parametrize("loads", ["before", "in the handler"])
def test_an_exit_handler_that_was_registered_first(driver, saved, transport, loads):
    script = """
        import atexit
        def load():
            return nnburst.load(sys.argv[1], address=sys.argv[2], transport=sys.argv[3])
        def at_exit():
            own = model or load()
            frame, call = nnburst.empty(1), own.bind((1,))
            frame[...] = call.inputs["x"][...] = 2
            call.run(timeout=20)
            print(own.run(frame)["y"], own.run(kept)["y"], call.outputs["y"])
            print(call._workspace.pools.memory["fixed"].name.rpartition("-")[0])
            globals()["still_open"] = call
        atexit.register(at_exit)
        model, kept = None, [1]
        if sys.argv[4] == "before":
            model, kept = load(), nnburst.empty(1)
            kept[...] = 1
            model.run(kept)
    """
    said = run_client(script, saved(models.add(1)), driver.address, transport, loads)
    answers, owner = said.splitlines()
    assert answers == "[3.] [2.] [3.]"
    assert not [name for name in shm_entries() if name.startswith(owner)]


@pytest.mark.parametrize("waits_in", ["load", "run", "execute"])
def test_forks_do_not_start_another_threads_call_again(driver, puppet, waits_in):
    slow = puppet(on_prepare="hold" if waits_in == "load" else None)
    script = f"""
        import threading
        def work():
            hold = np.float32([{0 if waits_in == "load" else HOLD[0]}, 0, 0, 0])
            if sys.argv[3] == "execute":
                prepared = nnburst.hal.connect(sys.argv[2]).device().prepare_model(sys.argv[1])
                prepared.execute(nnburst.hal.Request([hold], [y := hold * 0, None]))
            else:
                y = nnburst.load(sys.argv[1], address=sys.argv[2], transport="grpc").run(hold)["y"]
            print(y[1])
        threading.Thread(target=work).start()
        input()
        for _ in range(10):
            if os.fork() == 0:
                nnburst.hal.connect(sys.argv[2]).device()
                os._exit(0)
            assert os.wait()[1] == 0
        print("forked")
    """
    with client(script, slow.path, driver.address, waits_in) as child:
        with slow.held():  # Just once: a call that started again would wait here for ever.
            print(file=child.stdin, flush=True)
            assert child.stdout.readline() == "forked\n"
        assert finish(child) == "1.0\n"
    assert slow.loads == 1


def test_a_python_without_the_optional_names(on_demand, folder, monkeypatch, saved):
    """conda-forge builds against an old C library. `make check-package` runs the real one."""
    (folder / "sitecustomize.py").write_text(
        "import fcntl, os, re\n"
        "for module in os, fcntl:\n"
        "    for name in dir(module):\n"
        "        if re.match('memfd|MFD_|RWF_|pidfd|copy_file_range|F_.*SEAL', name):\n"
        "            delattr(module, name)\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(folder))
    script = """
        assert not hasattr(os, "memfd_create")
        print(nnburst.load(open(sys.argv[1], "rb").read()).run([1])["y"])
    """
    assert run_client(script, saved(models.add(1))) == "[2.]\n"
