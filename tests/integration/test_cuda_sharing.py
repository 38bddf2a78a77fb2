"""On a real GPU: the graphs of modules, sleep, weights in place, and tensors that stay there."""

import asyncio
import io
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import nnburst
from nnburst_server.daemon.supervision.gpus import read_gpus
from tests.support import language_models
from tests.support.drivers import client, kill
from tests.support.needs import need_module
from tests.support.waiting import eventually

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:::torch", "ignore::FutureWarning"),
]
CLASSIFIER, COUNTER = (f"tests.support.torch_modules:{name}" for name in ("Classifier", "Counter"))


@pytest.fixture(scope="module", autouse=True)
def torch():
    if not (torch := need_module("torch")).cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    return torch


@pytest.fixture
def exported(torch):
    def exported(forward, example, **parts):
        module = type("Network", (torch.nn.Module,), {"forward": forward})().eval()
        for name, part in parts.items():
            setattr(module, name, torch.nn.Buffer(part))
        program = torch.export.export(
            module, (example,), dynamic_shapes=[{0: torch.export.Dim.AUTO}]
        )
        torch.export.save(program, file := io.BytesIO())
        return file.getvalue()

    return exported


def ones(*shape):
    return np.ones(shape, np.float32)


def test_graphs_follow_the_object_and_say_why_not(torch, share, driver, name, update):
    settings = {"device": "cuda", "cuda_graphs": True, "batched": ["forward", "peak", "noisy"]}
    shared, x = share(CLASSIFIER, name=name, **settings), ones(2, 3, 64, 64)

    def replayed():
        passes, found = shared.passes, shared(x)
        return [found] * (shared.passes == passes)

    first, bias = shared(x), shared.state_dict()["layers.3.bias"]
    np.testing.assert_allclose(eventually(replayed)[0], first, atol=1e-5)
    update({"layers.3.bias": bias + 1})
    np.testing.assert_allclose(replayed()[0], first + 1, atol=1e-5)
    shared.scale = 2.0
    np.testing.assert_allclose(shared(x), 2 * first + 2, atol=1e-5)
    np.testing.assert_allclose(eventually(replayed)[0], 2 * first + 2, atol=1e-5)
    for mode in torch.inference_mode, lambda: torch.autocast("cuda"):
        with mode():
            np.testing.assert_allclose(eventually(replayed)[0], 2 * first + 2, atol=0.02)
    assert driver.model(name)["eager_reason"] == ""
    for _ in range(20):
        assert (shared.peak(x) == 1).all()
    assert driver.model(name)["eager_reason"].startswith("peak failed")
    assert len({shared.noisy(x).tobytes() for _ in range(20)}) == 20
    assert driver.model(name)["eager_reason"] == "noisy draws random numbers"
    np.testing.assert_allclose(replayed()[0], 2 * first + 2, atol=1e-5)


@pytest.mark.parametrize("cuda_graphs", [False, True])
def test_batches_that_overlap(torch, share, driver, name, cuda_graphs):
    def heavy():
        layers = [torch.nn.Conv2d(3 if n == 0 else 256, 256, 5, padding=2) for n in range(4)]
        return torch.nn.Sequential(*layers, torch.nn.AdaptiveAvgPool2d(1)).requires_grad_(False)

    def call(number):
        for _ in range(150):
            np.testing.assert_allclose(shared(inputs[number]), expected[number], atol=2e-3)

    shared = share(heavy, name=name, device="cuda", batched=["forward"], cuda_graphs=cuda_graphs)
    inputs = [10 * number * ones(1, 3, 64, 64) / 8 for number in range(8)]
    expected = list(map(shared, inputs))
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(call, range(8)))
    assert max((row := driver.model(name))["batch_sizes"]) > 2 and not row["eager_reason"], row


def test_a_fault_on_the_gpu_ends_the_worker_and_not_the_object(share, name):
    shared = share(CLASSIFIER, name=name, device="cuda", batched=["embed"])
    with pytest.raises(nnburst.DeadObjectError):
        shared.embed(np.array([[1000]]))
    assert shared.embed(np.array([[1]]))[1].shape == (1, 8)


def test_objects_and_files_take_turns(torch, exported, start_driver, share, cleanup):
    def forward(self, x):
        return x + self.count.add_(1) + self.weight.amax()

    driver, x = start_driver("--gpu-memory=5G"), torch.ones(2, 8)
    at, large = {"address": driver.address, "device": "cuda"}, torch.zeros(400, 1 << 18)
    stateful = exported(forward, x, weight=large, count=torch.zeros(()))
    plain = exported(lambda self, x: x + self.weight.amax(), x, weight=large + 3)
    with ThreadPoolExecutor(4) as threads:
        counters = threads.map(
            lambda n: share(COUNTER, driver, name=f"c{n}", args=[n, 1800]), (0, 1)
        )
        files = nnburst.load(stateful, **at), nnburst.load(plain, max_batch=4, **at)
        counters, (stateful, plain) = list(counters), map(cleanup.enter_context, files)
        addresses = [counter.count()[2] for counter in counters]

        def call(number):
            for turn in range(6):
                if number < 2:
                    assert counters[number].count() == (*[number + turn + 2] * 2, addresses[number])
                elif number == 2:
                    assert (stateful.run(ones(1, 8))["output"] == turn + 2).all()
                else:
                    assert all((plain.run(ones(1, 8))["output"] == 4).all() for _ in range(20))

        list(threads.map(call, range(4)))
    for counter in 2 * counters:
        counter.count()
    assert all((plain.run(ones(1, 8))["output"] == 4).all() for _ in range(5))
    assert (stateful.run(ones(1, 8))["output"] == 8).all()
    rows = driver.status()["models"]
    print([(row["name"], row["sleeps"], row["wakes"], row["gpu_memory_bytes"]) for row in rows])
    assert all(row["sleeps"] and not row["restarts"] for row in rows), rows
    with pytest.raises(nnburst.ResourceExhaustedError, match="--gpu-memory is 5,000 MB"):
        counters[0].scratch(6000)
    assert counters[0].scratch(200) == 1


def test_a_language_model_sleeps(start_driver, share, cleanup):
    driver = start_driver("--gpu-memory=4G")
    given = {"address": driver.address, "device": "cuda", "name": "lm"}
    model = cleanup.enter_context(nnburst.language_model(language_models.tiny, **given))
    expected = model.generate("the cat", max_new_tokens=20)
    counter = share(COUNTER, driver, args=[0, 1])
    assert counter.scratch(1) == 1
    taken = sum(row["gpu_memory_bytes"] for row in driver.status()["models"])
    assert counter.scratch((4_000_000_000 - taken >> 20) + 16) == 1  # A little more than is left.
    for turn in 1, 2:
        assert counter.count()[0] == turn
        assert model.generate("the cat", max_new_tokens=20) == expected
    assert (row := driver.model("lm"))["wakes"] and not row["restarts"], row


def test_weights_are_replaced_in_place(torch, exported, start_driver):
    at = {"address": (driver := start_driver()).address}
    parts = {"weight": torch.ones(8, 8), "bias": torch.zeros(8)}
    content = exported(lambda self, x: x @ self.weight + self.bias, torch.ones(2, 8), **parts)
    nnburst.publish("model", content, device="cuda", max_batch=4, **at)
    direct = nnburst.load(content, device="cuda", max_batch=4, **at)
    with direct, nnburst.load("model", **at) as model:
        for version in range(2, 12):
            # The first leaves `bias` shared with the file's model.
            name, shape = ("bias", (8,)) if version % 2 else ("weight", (8, 8))
            nnburst.update("model", {name: torch.full(shape, float(version), device="cuda")}, **at)
            expected = 8 * (version - version % 2) + (version - 1 + version % 2) * (version > 2)
            for _ in range(10):
                assert (model.run(ones(1, 8))["output"][0, 0], model.version) == (expected, version)
                assert direct.run(ones(1, 8))["output"][0, 0] == 8
        kill(driver.worker("model"))
        assert model.run(ones(1, 8))["output"][0, 0] == expected


def test_whole_updates_and_partial_ones_in_turn(torch, exported, start_driver):
    """The worker keeps the files of whole ones pinned, and a partial one has another size."""
    at = {"address": start_driver().address}
    parts = {"weight": torch.ones(512, 512), "bias": torch.zeros(512)}
    content = exported(lambda self, x: x @ self.weight + self.bias, torch.ones(2, 512), **parts)
    nnburst.publish("model", content, device="cuda", max_batch=4, **at)
    with nnburst.load("model", **at) as model:
        for value in range(2, 30):
            weights = {"bias": value * ones(512)}
            if value % 7 < 5:
                weights["weight"] = (weight := value) * ones(512, 512)
            nnburst.update("model", weights, **at)
            for _ in range(4):
                assert (model.run(ones(1, 512))["output"] == 512 * weight + value).all()


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "int64"])
def test_weights_from_the_gpu_in_any_layout(torch, exported, driver, name, dtype):
    def state(seed):
        torch.manual_seed(seed)
        numbers = torch.randint(9, (7, 6), device="cuda").to(getattr(torch, dtype))
        return {"turned": numbers.T, "gapped": numbers[:, 1], "single": numbers[2, 3]}

    def forward(self, x):
        return x + (self.turned * self.gapped + self.single).float()

    first = {key: value.cpu().contiguous() for key, value in state(0).items()}
    content, at = exported(forward, torch.ones(2, 6, 7), **first), {"address": driver.address}
    nnburst.publish(name, content, device="cuda", **at)
    with nnburst.load(name, **at) as model:
        for seed in range(1, 5):
            nnburst.update(name, weights := state(seed), **at)
            expected = forward(SimpleNamespace(**weights), 1).cpu().numpy()
            np.testing.assert_array_equal(model.run(ones(2, 6, 7))["output"][1], expected)


def copied_bytes(driver, name):
    return driver.model(name)["bytes_copied"]


@pytest.mark.parametrize("way", ["load", "share", "share elsewhere"])
def test_tensors_on_the_gpu(torch, exported, start_driver, share, cleanup, way):
    driver = start_driver()
    if way == "load":
        content = exported(lambda self, x: 2 * x, torch.ones(2, 1000))
        nnburst.publish("m", content, device="cuda", address=driver.address)
        model = cleanup.enter_context(nnburst.load("m", address=driver.address))

        async def call_async(x):
            return (await model.run_async(x))["output"]

        def call(x):
            return model.run(x)["output"]
    else:
        device = "cuda" if way == "share" else "cpu"
        call = share(CLASSIFIER, driver, name="m", device=device, stateful=False).double
        call_async = call.run_async
    kept = []
    for rows in 1, 3000, 3000, 5000, 300, 3000:
        with torch.cuda.Stream():
            x = torch.zeros(1000, rows, device="cuda").T
            torch.cuda._sleep(10_000_000)
            x += len(kept)  # The call must wait for this.
            kept += [call(x), asyncio.run(call_async(x))]
            assert all(y.is_cuda and torch.equal(y, 2 * x) for y in kept[-2:])
    before = copied_bytes(driver, "m")
    call(x)
    assert (copied_bytes(driver, "m") - before < x.nbytes) == (way != "share elsewhere")
    kill(driver.worker("m"))
    assert all(torch.equal(call(x), 2 * x) for _ in range(3))
    assert [int(y.max()) for y in kept[::2]] == [0, 4, 8, 12, 16, 20]


CALLER = """
import torch
at, x = {"address": sys.argv[1]}, torch.ones(100_000, 1000, device="cuda")
shared, model = nnburst.share(name="object", **at), nnburst.load("file", **at)
for _ in range(3):
    assert shared.double(x).sum() == model.run(x)["output"].sum()
print("ready")
while True:
    shared.double(x), model.run(x)
"""


def test_a_callers_death_frees_its_gpu_memory(torch, exported, start_driver, share):
    driver = start_driver()
    shared = share(CLASSIFIER, driver, name="object", device="cuda")
    content = exported(lambda self, x: 2 * x, torch.ones(2, 1000))
    nnburst.publish("file", content, device="cuda", address=driver.address)
    free = []
    for _ in range(2):
        with client(CALLER, driver.address) as caller:
            assert caller.stdout.readline() == "ready\n", caller.stderr.read()
        eventually(lambda: not any(row["bursts"] for row in driver.status()["models"]))
        free.append(next(iter(read_gpus().values())).free)
    eventually(lambda: next(iter(read_gpus().values())).free > free[0] - 100e6)
    assert shared.double(ones(1)) == 2
    assert not any(row["restarts"] for row in driver.status()["models"])
