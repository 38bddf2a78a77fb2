"""Names whose content changes under running clients."""

import json
import pickle
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import nnburst
from nnburst import hal
from nnburst.hal._rpc import Rpc
from tests.support import onnx_models as models
from tests.support import sequence_models
from tests.support.drivers import cli, is_gone, kill, run_client, suspended
from tests.support.puppet import HOLD, vector
from tests.support.waiting import PATIENCE, eventually, in_thread
from tests.support.ways import WAYS, caller

ZEROS = np.zeros((1, 4), np.float32)


def answer(model, x=ZEROS):
    [number] = set(model.run(x)["y"].flat)
    return number


def rows(driver, name):
    return [row for row in driver.status()["models"] if row["name"].split()[0] == name]


@pytest.mark.parametrize("way", WAYS)
def test_the_very_next_call_gets_each_change(publish, update, load, name, way):
    assert publish(models.two_layers(1)) == 1
    call = caller(way, load(name), ZEROS.shape)
    for number in range(2, 8):
        for _ in range(5):  # So that the call takes its short way.
            assert set(call(ZEROS).flat) == {number - 1}
        change = publish if number % 3 == 0 else update
        content = models.two_layers if number % 3 == 0 else models.layer_weights
        assert change(content(number)) == number


def test_a_model_and_a_bound_call_say_which_version_answered(publish, update, load, name, saved):
    publish(models.two_layers(1))
    model, by_path = load(name), load(models.two_layers(1))
    call = model.bind(ZEROS.shape)
    assert (model.version, call.version, by_path.version) == (1, None, None)
    for number in range(2, 6):
        for _ in range(5):
            call.run()
            assert answer(model) == model.version == call.version == number - 1
        update(models.layer_weights(number)) if number % 2 else publish(models.two_layers(number))
        assert model.version == call.version == number - 1
    assert in_thread(lambda: (answer(model), model.version)).result() == (5, 5)
    assert model.version == 4


@pytest.mark.slow
@pytest.mark.parametrize("keywords", [{}, {"max_batch": 8}])
def test_no_call_fails_or_mixes_under_changes_and_kills(
    start_driver, publish, update, load, name, keywords
):
    own, published, is_over = start_driver(), [1], threading.Event()
    publish(models.two_layers(1), own, **keywords)

    def call_all_the_time(number):
        model = load(name, own, **({"threads": 1} if number == 0 else {}))
        while not is_over.is_set():
            at_least = published[-1]
            found = answer(model, np.zeros((1 + number % 2, 4), np.float32))
            assert at_least <= found == model.version

    with ThreadPoolExecutor(4) as threads:
        callers = [threads.submit(call_all_the_time, number) for number in range(4)]
        try:
            for number in range(2, 30):
                if number % 4:
                    update(models.layer_weights(number), own)
                else:
                    publish(models.two_layers(number), own, **keywords)
                published.append(number)
                if number == 14:
                    kill(own.worker(name))
        finally:
            is_over.set()
        for finished in callers:
            finished.result()


def test_a_running_call_finishes_on_the_old_version(publish, load, name, puppet, driver):
    publish((old := puppet()).path)
    model = load(name)
    running = in_thread(lambda: (model.run(HOLD)["y"][0], model.version))
    with old.held():
        for _ in range(3):
            publish(puppet().path)
        assert model.run(vector(1))["y"][0] == 2 and model.version == 4
        eventually(lambda: sorted(row["version"] for row in rows(driver, name)) == [1, 4])
    assert running.result() == (HOLD[0] + 1, 1)
    eventually(lambda: len(rows(driver, name)) == 1)
    assert driver.model(name)["executions"] == 2


def test_a_version_that_fails_leaves_the_old_one(publish, load, name, puppet, folder, driver):
    publish(models.two_layers(1))
    model, stuck = load(name), puppet(on_prepare="hold")
    (folder / "broken.onnx").write_bytes(b"no model")
    for source, keywords, error, message in [
        (folder / "broken.onnx", {}, nnburst.InvalidArgumentError, "broken.onnx"),
        (folder / "missing.onnx", {}, nnburst.InvalidArgumentError, "No such file"),
        (models.relu(), {"state": {"a": "b"}}, nnburst.InvalidArgumentError, "'a'"),
        (models.relu(), {"device": "none"}, nnburst.InvalidArgumentError, "no device"),
        (models.relu(), {"idle_unload": 0}, nnburst.InvalidArgumentError, "idle_unload"),
        (models.relu(), {"transport": "grpc"}, nnburst.InvalidArgumentError, "transport"),
        (puppet(on_prepare="crash").path, {}, nnburst.DeadObjectError, "SIGSEGV"),
        (stuck.path, {"timeout": 0.5}, nnburst.MissedDeadlineError, "not ready"),
    ]:
        with pytest.raises(error, match=message):
            publish(source, **keywords)
        assert answer(model) == model.version == len(rows(driver, name)) == 1
    assert publish(models.two_layers(2)) == answer(model) == 2


@pytest.mark.parametrize("way", WAYS)
def test_another_interface(publish, load, name, way):
    publish(first := models.two_layers(1))
    model = load(name)
    call, wide = caller(way, model, ZEROS.shape), np.zeros((1, 6), np.float32)
    call(ZEROS)
    publish(models.two_layers(2, width=6))
    if way in ("run", "run_async"):
        assert call(wide).tolist() == [[2] * 12]
    for _ in range(2):
        with pytest.raises(nnburst.InvalidArgumentError, match=r"bind the call again|\(n, 6\)"):
            call(ZEROS)
    assert caller(way, model, wide.shape)(wide).tolist() == [[2] * 12]
    assert model.inputs[0].shape == (-1, 6)
    publish(first)
    assert call(ZEROS).tolist() == [[1] * 8]


def test_inputs_that_fit_both_interfaces_get_the_new_outputs(publish, load, name):
    publish(models.add(1))
    model = load(name)
    assert model.run([1.0])["y"].dtype == np.float32
    publish(models.unary("Neg", ["n"], "float64"))
    assert model.run([0.1], outputs=iter(["y"]))["y"].tolist() == [-0.1]


@pytest.mark.parametrize("is_served", [False, True])
@pytest.mark.parametrize("has_external_weights", [False, True])
def test_a_version_outlives_its_files(
    start_driver, publish, update, load, name, folder, is_served, has_external_weights
):
    external = {"save_as_external_data": has_external_weights, "size_threshold": 0, "location": "w"}
    (temporary := folder / "temporary").mkdir()
    path = models.save(models.two_layers(1), folder / "model.onnx", **external)
    own = start_driver(*[f"{name}={path}"] * is_served, prefix=["env", f"TMPDIR={temporary}"])
    if not is_served:
        publish(path, own)
    model = load(name, own)
    for file in path, folder / "w":
        file.write_bytes(b"overwritten in place")
    for number in 1, 2, 3:
        if number == 2:
            shutil.rmtree(temporary, ignore_errors=True)  # The daemon may be removing a version.
            temporary.mkdir(exist_ok=True)
        kill(own.worker(name))
        assert answer(model) == answer(load(name, own)) == number
        for weight, values in models.layer_weights(number + 1).items():
            update({weight: values}, own)
    kill(own.worker(name))
    assert answer(model) == 4
    # One more folder keeps the name for the next daemon.
    eventually(lambda: len(list(temporary.glob("nnburst-version-*"))) == 1 + has_external_weights)
    own.kill()
    if not is_served:  # A served file that has changed takes its name back.
        own.start()
        assert answer(model) == 4
        own.kill()
    shutil.rmtree(f"{own.path}.names")
    start_driver(prefix=["env", f"TMPDIR={temporary}"])
    assert not list(temporary.glob("nnburst-version-*"))


def test_a_follower_follows_over_a_restart_a_pickle_and_a_fork(start_driver, publish, load, name):
    publish(models.two_layers(1), own := start_driver())
    pickled = pickle.dumps(model := load(name, own))
    own.stop()
    own.start()
    with pytest.raises(nnburst.InvalidArgumentError, match="neither a file nor a served model"):
        answer(model)
    publish(models.two_layers(7), own)
    with pickle.loads(pickled) as copy:
        assert answer(model) == answer(copy) == 7 and copy.version == 1
    script = """
        name, address = sys.argv[1:]
        model, x = nnburst.load(name, address=address), np.zeros((1, 4), np.float32)
        model.run(x)
        if not os.fork():
            nnburst.update(name, {"first": np.full(4, 8, np.float32)}, address=address)
            os._exit(int(model.run(x)["y"][0, 0]))
        print(os.waitstatus_to_exitcode(os.wait()[1]), model.run(x)["y"][0, 0])
    """
    assert run_client(script, name, own.address) == "8 8.0\n"


def test_a_follower_has_the_options_of_its_name_unless_it_gives_its_own(
    publish, load, name, driver
):
    publish(models.two_layers(1), max_batch=8, threads=1)
    followers = load(name), load(name, max_batch=1)
    assert [row["options"] for row in rows(driver, name)] == [
        {"threads": 1, "max_batch": 8},
        {"threads": 1},
    ]
    publish(models.two_layers(2), max_batch=4)
    assert list(map(answer, followers)) == [2, 2]
    eventually(lambda: [row["options"] for row in rows(driver, name)] == [{"max_batch": 4}, {}])


def test_a_model_by_path_keeps_its_content(publish, update, load, name, saved):
    publish(path := saved(models.two_layers(1)))
    by_path = load(path)
    update(models.layer_weights(2))
    assert answer(by_path) == 1
    publish(models.save(models.two_layers(3), path))
    assert (answer(by_path), answer(load(name))) == (1, 3)


def test_the_same_again_changes_nothing(publish, name, saved, driver):
    publish(path := saved(models.relu()))
    worker = driver.worker(name)
    assert publish(path) == publish(path.read_bytes()) == 1 and driver.worker(name) == worker
    assert publish(path, max_batch=1, threads=1) == 2


def test_state_survives_an_update_and_its_loss_at_a_publish_is_told(publish, update, load, name):
    def scaled_sum(factor):
        model = sequence_models.running_sum()
        for step in model.graph.node:
            step.input[:] = ["scaled" if given == "x" else given for given in step.input]
        model.graph.node.insert(0, models.node("Mul", ["x", "factor"], ["scaled"]))
        model.graph.initializer.append(models.numpy_helper.from_array(np.float32(factor), "factor"))
        return model

    x, state = np.ones((1, 3), np.float32), {"next_total": "total"}
    publish(scaled_sum(1), state=state)
    streams = load(name), load(name, threads=1)
    for stream in streams:
        assert [answer(stream, x) for _ in range(5)] == [1, 2, 3, 4, 5]
    update({"factor": np.float32(10)})
    update({"factor": np.float32(100)})
    assert [answer(stream, x) for stream in streams * 2] == [105, 105, 205, 205]
    publish(scaled_sum(2), state=state)
    with pytest.raises(nnburst.StateLostError, match="published anew"):
        answer(streams[0], x)
    assert answer(streams[0], x) == 2


def test_unpublishing(start_driver, publish, load, name):
    publish(models.two_layers(1), own := start_driver())
    model = load(name, own)
    answer(model)
    nnburst.unpublish(name, address=own.address)
    for attempt in answer, answer, lambda _: nnburst.unpublish(name, address=own.address):
        with pytest.raises(nnburst.InvalidArgumentError, match=name):
            attempt(model)
    eventually(lambda: not own.status()["models"])
    assert publish(models.two_layers(5), own) == 1 and answer(model) == 5


def test_a_published_name_keeps_a_driver_alive(start_driver, publish, name):
    own = start_driver("--idle-exit", "1")
    publish(models.relu(), own)
    other = start_driver("--idle-exit", "2")  # It is this test's clock.
    other.process.wait(30)
    assert own.process.poll() is None
    nnburst.unpublish(name, address=own.address)
    assert own.process.wait(30) == 0


def test_old_versions_leave_nothing_behind(start_driver, publish, update, load, name):
    own = start_driver()
    daemon = psutil.Process(own.process.pid)
    publish(models.two_layers(0), own)
    busy, idle = load(name, own), load(name, own)

    def descriptors_after(changes):
        for number in range(changes):
            publish(models.two_layers(number), own)
            update(models.layer_weights(number), own)
            answer(busy)
        eventually(lambda: len(own.status()["models"]) == 1)
        own.await_rest()
        return daemon.num_fds()

    before = descriptors_after(2)
    descriptors_after(15)
    eventually(lambda: daemon.num_fds() <= before)
    assert answer(idle) == 14


def test_a_prepared_model_that_follows_gets_updates_and_dies_at_a_publish(
    publish, update, connect, name
):
    publish(models.two_layers(1))
    device, y = connect().device(), np.zeros((1, 8), np.float32)
    following = device.prepare_model(hal.FollowedName(name))
    fixed, request = device.prepare_model(hal.ServedName(name)), hal.Request([ZEROS], [y])
    update(models.layer_weights(2))
    following.execute(request)
    assert y[0, 0] == 2 and following.version == 1
    publish(models.two_layers(3))
    with pytest.raises(nnburst.DeadObjectError, match="prepare it again"):
        following.execute(request)
    fixed.execute(request)
    assert y[0, 0] == 1


@pytest.mark.parametrize("bad", ["", "a/b", "a\nb", "x" * 256, 3, None])
def test_bad_names(driver, bad):
    with pytest.raises(nnburst.InvalidArgumentError, match="name"):
        nnburst.publish(bad, models.relu().SerializeToString(), address=driver.address)


def test_the_commands(driver, saved, folder, name):
    at = "--address", driver.address
    path, flags = saved(models.two_layers(1)), ["--max-batch", "4", "--options", '{"logid": "a"}']
    assert cli("publish", name, path, *flags, *at).stdout == f"{name} is at version 1\n"
    assert driver.model(name)["options"] == {"max_batch": 4, "options": {"logid": "a"}}
    ran = cli("run", name, "-", *at, input=json.dumps(ZEROS.tolist()))
    assert json.loads(ran.stdout) == {"y": [[1] * 8]}
    worker = driver.worker(name)
    failed = cli("publish", name, folder / "missing.onnx", *at)
    assert failed.returncode == 1 and "missing.onnx" in failed.stderr and not is_gone(worker)
    assert cli("unpublish", name, *at).returncode == 0
    assert name in cli("unpublish", name, *at).stderr


def change_in_time(how, name, driver, path, timeout):
    """Makes the next version, whose answer is 2."""
    if how == "update":
        return nnburst.update(
            name, models.layer_weights(2), address=driver.address, timeout=timeout
        )
    if how == "publish":
        return nnburst.publish(name, path, address=driver.address, timeout=timeout)
    done = cli("publish", name, path, "--timeout", timeout, "--address", driver.address)
    if done.returncode:
        raise nnburst.MissedDeadlineError(done.stderr)
    return int(done.stdout.split()[-1])


@pytest.mark.parametrize("transport", ["channel"])
@pytest.mark.parametrize("how", ["publish", "update", "command"])
def test_a_change_that_times_out_on_a_stopped_worker_changes_nothing(
    publish, load, name, driver, saved, how
):
    publish(models.two_layers(1))
    model, worker, second = load(name), driver.worker(name), saved(models.two_layers(2))
    assert [answer(model) for _ in range(4)] == [1] * 4
    with suspended(worker), pytest.raises(nnburst.MissedDeadlineError):
        change_in_time(how, name, driver, second, 0.5)
    assert answer(model) == model.version == answer(load(name)) == 1
    assert driver.worker(name) == worker
    assert change_in_time(how, name, driver, second, PATIENCE) == answer(model) == 2


@pytest.mark.parametrize("transport", ["channel"])
def test_one_followers_stopped_worker_holds_the_whole_change_up(publish, load, name, driver):
    publish(models.two_layers(1))
    plain, own, apart = load(name), driver.worker(name), load(name, threads=1)
    [other] = {row["worker_pid"] for row in rows(driver, name)} - {own.pid}
    with suspended(psutil.Process(other)), pytest.raises(nnburst.MissedDeadlineError):
        publish(models.two_layers(2), timeout=0.5)
    assert answer(plain) == answer(apart) == 1
    assert publish(models.two_layers(2)) == answer(plain) == answer(apart) == 2


@pytest.mark.parametrize("transport", ["channel"])
def test_an_interrupted_unpublish_leaves_the_name(publish, load, name, driver):
    publish(models.two_layers(1))
    assert answer(model := load(name)) == 1
    script = """
        import signal
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        try:
            nnburst.unpublish(sys.argv[1], address=sys.argv[2])
        except KeyboardInterrupt:
            print("interrupted")
    """
    with suspended(driver.worker(name)):
        assert run_client(script, name, driver.address) == "interrupted\n"
    assert answer(model) == answer(load(name)) == 1


@pytest.mark.parametrize("transport", ["channel"])
@pytest.mark.parametrize("how", ["publish", "update"])
def test_the_outcome_is_true_wherever_the_client_stops_waiting(
    publish, load, name, driver, saved, monkeypatch, how
):
    """The client gives up long before the driver would, at later and later points of a change."""
    second, outcomes, seconds = saved(models.two_layers(2)), [], 0.0
    while outcomes.count(2) < 3:
        version = publish(models.two_layers(1))
        assert answer(model := load(name)) == 1
        with monkeypatch.context() as patched:
            patched.setattr("nnburst.hal._session._GRACE_NS", int((seconds - PATIENCE) * 1e9))
            try:
                version = change_in_time(how, name, driver, second, PATIENCE)
                outcomes.append(2)
            except nnburst.MissedDeadlineError:
                outcomes.append(1)
        assert answer(model) == outcomes[-1]
        assert publish(models.two_layers(3)) == version + 1  # It takes its turn after the change.
        seconds = 1.2 * seconds + 0.0005
    assert 1 in outcomes


@pytest.mark.parametrize("transport", ["channel"])
@pytest.mark.parametrize("how", ["publish", "update"])
def test_a_switch_whose_reply_is_late_returns(publish, load, name, driver, saved, monkeypatch, how):
    publish(models.two_layers(1))
    model, call = load(name), Rpc.call

    def lose_the_reply(rpc, method, *arguments):
        reply = call(rpc, method, *arguments)
        if method == f"IDriver/{how}":
            raise nnburst.MissedDeadlineError("late")
        return reply

    monkeypatch.setattr(Rpc, "call", lose_the_reply)
    assert change_in_time(how, name, driver, saved(models.two_layers(2)), PATIENCE) == 2
    assert answer(model) == 2


def test_a_reload_that_times_out_on_a_stopped_worker_changes_nothing(start_driver, saved, folder):
    def configure(number, timeout):
        path = saved(models.two_layers(number))
        (folder / "serve.toml").write_text(f'[models.net]\npath = "{path}"\ntimeout = {timeout}')

    configure(1, PATIENCE)
    own = start_driver("--config", folder / "serve.toml")
    with nnburst.load("net", address=own.address) as model:
        assert answer(model) == 1
        configure(2, 0.5)
        with suspended(own.worker("net")):
            own.process.send_signal(signal.SIGHUP)
            eventually(lambda: "'net' is not changed" in own.log.read_text())
        assert answer(model) == model.version == 1
        configure(2, PATIENCE)
        own.process.send_signal(signal.SIGHUP)
        eventually(lambda: answer(model) == 2)
