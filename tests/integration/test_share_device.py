"""`share(device=...)`, on the CPU and on a GPU."""

import asyncio
import pickle
from functools import partial

import ml_dtypes
import numpy as np
import pytest

import nnburst
from tests.support.drivers import cli, kill, run_client
from tests.support.gates import queued
from tests.support.needs import need_module

pytestmark = pytest.mark.slow
FACTORY = "tests.support.torch_modules:Classifier"


@pytest.fixture(scope="module")
def torch():
    return need_module("torch")


@pytest.fixture(scope="module")
def modules(torch):
    return need_module("tests.support.torch_modules")


@pytest.fixture(params=["cpu", "cuda", "cuda-graphs"])
def settings(request, torch):
    if request.param != "cpu" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    batched = ["forward", "score", "embed"]
    device, _, graphs = request.param.partition("-")
    return {"device": device, "cuda_graphs": bool(graphs), "batched": batched, "pad": {"ids": 0}}


def images(rows, seed=0):
    return np.random.default_rng(seed).random((rows, 3, 64, 64), np.float32)


def assert_close(found, expected, kind):
    assert type(found) is kind
    found = found if kind is np.ndarray else found.cpu().numpy()
    np.testing.assert_allclose(found, expected.detach().numpy(), atol=1e-4)


@pytest.mark.parametrize("is_inline", [False, True])
def test_arguments_and_results(torch, modules, share, settings, monkeypatch, is_inline):
    if is_inline:
        monkeypatch.setenv("NNBURST_INLINE", "1")
    shared, own, device = share(FACTORY, **settings), modules.Classifier(), settings["device"]
    odd = np.arange(4, dtype=">i2")[::-2], np.array(1, ml_dtypes.bfloat16), np.array(["a"])
    assert shared.look({"a": [np.ones(1), 2]}, modules.Scores(torch.ones(1), None), odd) == [
        {"a": [f"{device} torch.float64 [1.0]", "int"]},
        {"logits": f"{device} torch.float32 [1.0]", "best": "NoneType"},
        (f"{device} torch.int16 [3, 1]", f"{device} torch.bfloat16 1.0", "ndarray"),
    ]
    x = torch.from_numpy(images(2))
    for sent in x.numpy(), x, x.to(device):
        kind = type(sent)
        results = [shared(sent), asyncio.run(shared.forward.run_async(sent)), shared.layers(sent)]
        for found in results:
            assert_close(found, own(x), kind)
        doubled, layers = shared.with_layer(sent)
        assert_close(doubled, 2 * x, kind)
        assert_close(halves := list(shared.halves(sent))[1], x[1:], kind)
        assert len(layers) == 4
        assert kind is np.ndarray or {r.device for r in (*results, doubled, halves)} == {
            sent.device
        }
    assert type(shared.state_dict()["layers.1.bias"]) is torch.Tensor


def test_batches_of_each_kind(torch, modules, share, settings, gate, driver, name):
    shared, own = share(FACTORY, name=name, **settings), modules.Classifier()

    def score(seed, convert):
        batch = {"image": images(1 + seed % 2, seed), "bias": np.float32([[seed]] * (1 + seed % 2))}
        found = shared.score({key: convert(value) for key, value in batch.items()}, offset=1)
        expected = own.score({key: torch.from_numpy(value) for key, value in batch.items()}, 1)
        assert_close(found.logits, expected.logits, type(convert(batch["bias"])))
        assert found.best.tolist() == expected.best.tolist()

    def embed(seed, convert):
        ids = np.arange(1, 3 + seed)[None]
        for found, expected in zip(
            shared.embed(convert(ids)), own.embed(torch.from_numpy(ids)), strict=True
        ):
            assert_close(found, expected, type(convert(ids)))

    def in_shared_memory(array):
        (copy := nnburst.empty(array.shape, array.dtype))[...] = array
        return copy

    to_device = partial(torch.as_tensor, device=settings["device"])
    for convert in np.asarray, torch.from_numpy, to_device, in_shared_memory:
        for call in score, embed:
            before = driver.model(name)["batch_sizes"].get(6, 0)
            for _ in range(12):
                calls = [partial(call, seed, convert) for seed in range(6)]
                assert queued(shared, gate, calls) == [None] * 6
                if driver.model(name)["batch_sizes"].get(6, 0) > before + 1:
                    break
            else:
                pytest.fail(str(driver.model(name)))
    assert driver.model(name)["device"] == settings["device"]


def test_a_caller_needs_no_pytorch(driver, settings):
    script = f"""
        shared = nnburst.share({FACTORY!r}, address=sys.argv[1], **{settings})
        found = [shared(np.ones((1, 3, 64, 64), np.float32)) for _ in range(4)]
        print(type(found[-1]).__name__, found[-1].shape, "torch" in sys.modules)
    """
    assert run_client(script, driver.address) == "ndarray (1, 4) False\n"


def test_a_name_an_update_a_pickle_and_a_crash(torch, modules, settings, driver, name, update):
    nnburst.publish(name, factory=FACTORY, address=driver.address, **settings)
    shared, x = (
        pickle.loads(pickle.dumps(nnburst.share(name=name, address=driver.address))),
        images(1),
    )
    for seed in 0, 1, 2:
        own = modules.Classifier(seed)
        update({key: value.to(settings["device"]) for key, value in own.state_dict().items()})
        if seed == 2:
            kill(driver.worker(name))
        for _ in range(4):
            assert_close(shared(x), own(torch.from_numpy(x)), np.ndarray)
    nnburst.unpublish(name, address=driver.address)


def test_the_command_and_the_config(torch, start_driver, folder):
    table = '[models.a]\nfactory = "torch.nn:Linear"\nargs = [2, 3]\ndevice = "cpu"\n'
    (folder / "nnburst.toml").write_text(table)
    driver = start_driver(f"--config={folder}/nnburst.toml")
    flags = "--args=[2, 3]", "--device=cpu", f"--address={driver.address}"
    assert cli("publish", "b", "torch.nn:Linear", *flags).stdout == "b is at version 1\n"
    for name in "ab":
        shared = nnburst.share(name=name, address=driver.address)
        assert type(shared(np.ones(2, np.float32))) is np.ndarray


def test_a_gpu_that_is_not_there(torch, share):
    with pytest.raises(nnburst.DeviceUnavailableError, match="no cuda:99"):
        share(FACTORY, device="cuda:99")
