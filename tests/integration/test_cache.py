"""Compilation caching."""

import os

import numpy as np
import pytest

import nnburst
from nnburst import hal
from nnburst_server.daemon.catalogue import cache as cache_format
from nnburst_shared.proto import hal_pb2 as pb
from tests.support import graphs, onnx_models

X = np.arange(4, dtype=np.float32)


@pytest.fixture(params=[7, 8])
def device(request, driver):
    with hal.connect(driver.address, request.param) as connection:
        yield connection.device()


@pytest.fixture
def cache(folder):
    return hal.Cache(folder / "model.cache", folder / "data.cache", bytes(range(32)))


def answer(prepared):
    prepared.execute(hal.Request([X], [y := np.empty(4, np.float32)]))
    return y.tolist()


@pytest.mark.parametrize("kind", ["graph", "file"])
def test_another_driver_prepares_from_the_cache_alone(device, cache, saved, start_driver, kind):
    path = saved(onnx_models.add(2, [4]))
    cache.model_path.write_bytes(b"left from before" * 10_000)
    device.prepare_model(graphs.adding(2) if kind == "graph" else path, cache=cache)
    path.unlink()
    assert device.cache_files_needed == (1, 1)
    assert sorted(os.listdir(path.parent)) == ["data.cache", "model.cache"]
    with hal.connect(start_driver().address) as other:
        assert answer(other.device().prepare_model_from_cache(cache)) == [2, 3, 4, 5]


def test_the_compiled_form_is_used_only_by_the_engine_that_made_it(device, cache, start_driver):
    files = pb.Cache(model_cache=[bytes(cache[0])], data_cache=[bytes(cache[1])], token=cache.token)
    entries = []
    for amount in 1, 2:
        device.prepare_model(graphs.adding(amount), cache=cache)
        entries.append(cache_format.read(files, "cpu"))
    compiled = entries[1].compiled
    for swapped, first in (compiled, 2), (bytes(32) + compiled[32:], 1):
        cache_format.save(files, entries[0]._replace(compiled=swapped))
        with hal.connect(start_driver().address) as other:
            assert answer(other.device().prepare_model_from_cache(cache))[0] == first


def test_damage_anywhere_is_refused(device, cache):
    device.prepare_model(graphs.adding(3), cache=cache)
    for path in cache[:2]:
        whole = path.read_bytes()
        flips = [
            whole[:n] + bytes([whole[n] ^ 1]) + whole[n + 1 :] for n in range(0, len(whole), 9)
        ]
        for damaged in *flips, b"", whole[:-1], whole + b"\0":
            path.write_bytes(damaged)
            with pytest.raises(nnburst.GeneralFailureError, match="prepare the model anew"):
                device.prepare_model_from_cache(cache)
        path.write_bytes(whole)
    assert answer(device.prepare_model_from_cache(cache)) == [3, 4, 5, 6]


def test_foreign_files_are_refused(device, driver, cache, folder):
    other = hal.Cache(folder / "other.model", folder / "other.data", bytes(32))
    device.prepare_model(graphs.adding(3), cache=cache)
    device.prepare_model(graphs.adding(4), cache=other)
    os.mkfifo(folder / "pipe")
    for wrong, message in [
        (cache._replace(token=other.token), "another token"),
        (cache._replace(model_path=other.model_path), "another token"),
        (cache._replace(data_path=other.data_path), "another cache's"),
        (cache._replace(model_path=folder / "missing"), "No such file"),
        (cache._replace(model_path=folder / "pipe"), "no cache file"),
    ]:
        with pytest.raises(nnburst.GeneralFailureError, match=message):
            device.prepare_model_from_cache(wrong)
    with hal.connect(driver.address) as connection:
        with pytest.raises(nnburst.GeneralFailureError, match="for the device 'cpu'"):
            connection.device("puppet-gpu").prepare_model_from_cache(cache)


def test_no_fault_of_the_cache_fails_a_preparation(device, cache, folder):
    for wrong in (
        cache._replace(token=b"short"),
        cache._replace(data_path=folder / "no/folder"),
        cache._replace(model_path=folder),
    ):
        assert answer(device.prepare_model(graphs.adding(5), cache=wrong)) == [5, 6, 7, 8]
