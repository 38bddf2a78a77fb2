""".pt2 models, on the CPU and, where there is one, a CUDA GPU."""

import io
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

import nnburst
from nnburst import hal
from tests.support.drivers import cli, kill
from tests.support.needs import need_module

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:::torch", "ignore::FutureWarning"),
]


@pytest.fixture(scope="module")
def torch():
    return need_module("torch")


@pytest.fixture
def cuda(torch):
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda":
        request.getfixturevalue("cuda")
    return request.param


@pytest.fixture
def export(torch, folder, driver, cleanup):
    """Exports a function of `self` and tensors, and loads it."""

    def export(forward, examples, device, dynamic=None, parts=(), functional=False, **keywords):
        module = type("Network", (torch.nn.Module,), {"forward": forward})().eval()
        for name, part in dict(parts).items():
            setattr(module, name, part)
        program = torch.export.export(module, examples, dynamic_shapes=dynamic)
        content = io.BytesIO()
        torch.export.save(program.run_decompositions() if functional else program, content)
        (folder / "network").write_bytes(content.getvalue())
        model = nnburst.load(folder / "network", address=driver.address, device=device, **keywords)
        return cleanup.enter_context(model)

    return export


def test_layers_with_an_open_batch_alone_and_batched(torch, export, device, driver):
    nn = torch.nn
    layers = nn.Sequential(nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), nn.ReLU(True), nn.Linear(6, 3))
    model = export(
        lambda self, x: self.layers(x),
        (torch.ones(2, 2, 8),),
        device,
        [{0: torch.export.Dim("batch", max=99)}],
        {"layers": layers.eval()},
        max_batch=8,
    )
    assert [(spec.name, spec.shape) for spec in (*model.inputs, *model.outputs)] == [
        ("x", (-1, 2, 8)),
        ("output", (-1, 4, 3)),
    ]

    def check(step):
        x = np.random.default_rng(step).normal(size=(1 + step % 3, 2, 8)).astype(np.float32)
        expected = layers(torch.from_numpy(x)).detach()
        np.testing.assert_allclose(model.run(torch.from_numpy(x))["output"], expected, atol=3e-3)

    list(map(check, range(12)))
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(check, range(400)))
    assert max(driver.model("network")["batch_sizes"]) > 1
    with pytest.raises(nnburst.InvalidArgumentError, match="to 99"):
        model.run(np.zeros((100, 2, 8), np.float32))


def test_structures_dtypes_and_data_dependent_shapes(torch, export, device):
    def forward(self, x, times, extra):
        x.mul_(times)
        return {"found": x.nonzero(), "pair": (extra["half"] + 1, x.sum() > 0)}

    model = export(
        forward, (torch.ones(4), 2, {"half": torch.ones(2, dtype=torch.bfloat16)}), device
    )
    with model.bind() as call:
        call.inputs["extra_half"] = np.array([1, 2], ml_dtypes.bfloat16)
        for x, found in [([0, 1, 0, 1], [[1], [3]]), ([0] * 4, []), ([1, 0, 0, 0], [[0]])] * 2:
            call.inputs["x"] = x
            call.run()
            assert {name: array.tolist() for name, array in call.outputs.items()} == {
                "found": found,
                "pair.0": [2, 3],
                "pair.1": bool(found),
            }
            assert call.inputs["x"].tolist() == x


@pytest.mark.parametrize("functional", [False, True])
def test_buffers_that_change_are_one_models_state(torch, export, device, driver, functional):
    def forward(self, x):
        self.total[:2].add_(x)
        return self.total * 1

    parts = {"total": torch.nn.Buffer(torch.zeros(2))}
    first = export(forward, (torch.ones(2),), device, parts=parts, functional=functional)
    with nnburst.load(
        first._resilient.spec.source, address=driver.address, device=device
    ) as second:
        totals = [model.run([1, 2])["output"][1] for model in (first, first, second, first, first)]
        first.reset()
        assert [*totals, first.run([1, 2])["output"][1]] == [2, 4, 2, 6, 8, 2]
        if functional:
            kill(driver.worker("network"))
            with pytest.raises(nnburst.StateLostError):
                second.run([1, 2])


def test_bench_and_errors(torch, export, driver, folder):
    export(lambda self, x: x + 1, (torch.ones(2),), "cpu", threads=1)
    at = "--address", driver.address
    assert "\nin-process" in cli("bench", folder / "network", "--seconds=0.02", *at).stdout
    with pytest.raises(nnburst.DeviceUnavailableError, match="no cuda:99"):
        nnburst.load(folder / "network", address=driver.address, device="cuda:99")
    torch.save({"weights": torch.ones(1)}, folder / "checkpoint.pt")
    with pytest.raises(nnburst.InvalidArgumentError, match=r"checkpoint\.pt' as a torch\.export"):
        nnburst.load(folder / "checkpoint.pt", address=driver.address)


def test_more_shapes_than_graphs_and_running_out_of_gpu_memory(torch, export, cuda):
    dynamic = [{0: torch.export.Dim("n")}]
    model = export(lambda self, x: torch.outer(x, x).sum(1), (torch.ones(3),), "cuda", dynamic)
    for size in [size for size in range(1, 150) for _ in range(3)]:
        assert model.run(np.ones(size, np.float32))["output"].tolist() == [size] * size
    with pytest.raises(nnburst.ResourceExhaustedError):
        model.run(np.ones(1 << 20, np.float32))
    assert model.run([1, 2])["output"].tolist() == [3, 6]


@pytest.mark.parametrize("way", ["view", "reshape"])
def test_convolution_whose_result_is_flattened(torch, export, device, way):
    layer, x = torch.nn.Conv2d(3, 8, 3), torch.randn(2, 3, 6, 6)

    def forward(self, x):
        image = self.layer(x)
        return image, getattr(image, way)(2, -1)

    model, expected = export(forward, (x,), device, parts={"layer": layer}), layer(x).detach()
    for _ in range(3):
        for result in model.run(x).values():
            np.testing.assert_allclose(result, expected.reshape(result.shape), atol=5e-3)


def test_broken_cuda_context_replaces_the_worker(torch, export, cuda, driver):
    parts = {"table": torch.nn.Embedding(4, 2)}
    model = export(lambda self, x: self.table(x), (torch.zeros(1, dtype=int),), "cuda", parts=parts)
    expected, worker = model.run([1])["output"], driver.worker("network")
    with pytest.raises(nnburst.DeadObjectError, match="twice"):
        model.run([9])  # Out of range, which is an assertion on the GPU.
    np.testing.assert_array_equal(model.run([1])["output"], expected)
    assert driver.worker("network") != worker


def test_driver_buffers_stay_on_the_gpu(export, torch, device, driver, folder):
    export(lambda self, x: x * 2, (torch.zeros(4),), device)
    with hal.connect(driver.address) as connection:
        on = connection.device(device)
        first, second = (on.prepare_model(folder / "network") for _ in range(2))
        buffer, x = on.allocate([(second, 0)], [(first, 0)]), np.arange(4, dtype=np.float32)
        assert buffer.is_on_device == (device == "cuda")
        for _ in range(3):
            first.execute(hal.Request([x], [buffer]))
            second.execute(hal.Request([buffer], [x]))
        assert x.tolist() == [0, 64, 128, 192]
        buffer.copy_to(memory := hal.Memory(16))
        memory.array(4, "float32")[0] = 1
        buffer.copy_from(memory)
        second.execute(hal.Request([buffer], [x]))
        assert x.tolist() == [2, 64, 128, 192]
