"""`update` of a model that takes new weights where it is, as a .pt2 model on a GPU does."""

import numpy as np
import pytest

import nnburst
from tests.support.drivers import kill
from tests.support.puppet import HOLD_UNCANCELLABLY, vector
from tests.support.waiting import in_thread


def weights(**values):
    return {name: np.float32([value]) for name, value in values.items()}


def answer(model):
    return model.run(vector(10), outputs=["y"])["y"][0], model.version


@pytest.fixture
def own(start_driver):
    return start_driver()


@pytest.fixture
def scaling(puppet, own, name):
    nnburst.publish(name, (model := puppet(scales=True)).path, address=own.address)
    return model


def test_no_answer_mixes_two_versions(scaling, own, name, load, update):
    stop, models = [], [load(name, own), load(name, own), load(name, own, threads=1)]

    def act(model):
        seen = set()
        while not stop:
            found, version = answer(model)
            assert found == (11 * version if version > 1 else 10)
            seen.add(version)
        return seen

    actors = [in_thread(act, model) for model in models]
    try:
        for version in range(2, 30):
            assert update(weights(first=version, second=version), own) == version
            assert answer(models[0]) == (11 * version, version)
    finally:
        stop.append(True)
    assert all(len(actor.result()) > 1 for actor in actors)
    rows = own.status()["models"]
    assert [(row["name"], row["version"]) for row in rows] == [(name, 29)] * 2
    assert scaling.loads == 2


def test_who_has_loaded_the_file_keeps_its_weights(scaling, own, name, load, update):
    direct, follower = load(scaling.path, own), load(name, own)
    for version in 2, 3:
        update(weights(second=version), own)
        assert (answer(direct), answer(follower)) == ((10, None), (10 + version, version))


def test_a_later_load_of_the_file_gets_the_file(scaling, own, name, load, update):
    update(weights(second=5), own)
    assert (answer(load(scaling.path, own)), answer(load(name, own))) == ((10, None), (15, 2))


def test_a_refusal_changes_nothing(scaling, own, name, load, update):
    with pytest.raises(nnburst.InvalidArgumentError, match="no weight 'third'"):
        update(weights(first=2, third=3), own)
    assert answer(model := load(name, own)) == (10, 1)
    assert (update(weights(first=2), own), answer(model)) == (2, (20, 2))


@pytest.mark.parametrize("victim", ["worker", "daemon"])
def test_all_updates_outlive_a_crash(scaling, own, name, load, update, victim):
    model = load(name, own)
    for change in {"first": 2, "second": 1}, {"first": 3}, {"first": 4}:
        update(weights(**change), own)
    if victim == "worker":
        kill(own.worker(name))
    else:
        own.kill()
        own.start()
    assert answer(model) == (41, 4)
    assert (update(weights(first=5, second=2), own), answer(model)) == (5, (52, 5))


def test_a_running_call_ends_on_its_own_version(scaling, own, name, load, update):
    model = load(name, own)
    running = in_thread(
        lambda: (model.run(HOLD_UNCANCELLABLY, outputs=["y"])["y"][1], model.version)
    )
    with scaling.held():
        updating = in_thread(update, weights(second=7), own)
    assert running.result() == (0, 1)
    assert (updating.result(), answer(model)) == (2, (17, 2))
