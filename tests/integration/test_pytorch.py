""".pt2 models, on the CPU and, where there is one, a CUDA GPU."""

import collections
import dataclasses
import io
import runpy
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

import nnburst
from nnburst import hal
from tests.support.drivers import SEARCH_PATH, cli, kill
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


def test_guards_of_the_export_are_enforced(torch, export, device):
    def forward(self, x):
        return (
            torch.nn.functional.pad(x, (0, 1), value=100.0).mean() if x.shape[0] % 2 else x.mean()
        )

    model = export(forward, (torch.ones(4),), device, [{0: torch.export.Dim.AUTO}])
    for _ in range(3):
        with pytest.raises(nnburst.InvalidArgumentError, match=r"not exported for 'x' \(5,\)"):
            model.run(np.ones(5, np.float32))
        assert model.run(np.ones(6, np.float32))["output"] == 1


def test_numbers_that_are_not_fixed_pass_in_and_out(torch, export, device):
    def forward(self, x, count):
        return x.repeat(count), x.shape[0] * count, (x * 1j).conj()

    auto = torch.export.Dim.AUTO
    model = export(forward, (torch.ones(2), 3), device, [{0: auto}, auto])
    for count in 2, 4, 4, 4, 3:
        repeated, size, turned = model.run({"x": [1, 2, 3], "count": count}).values()
        assert (repeated.tolist(), size) == ([1, 2, 3] * count, 3 * count)
        assert turned.tolist() == [-1j, -2j, -3j]


def test_classes_that_the_worker_has_never_seen_name_their_fields(torch, export):
    scores = dataclasses.make_dataclass("Scores", ["high", "absent", "pair"])
    pair = collections.namedtuple("Pair", ["left", "right"])
    torch.export.register_dataclass(scores, serialized_type_name="nowhere.Scores")
    torch.utils._pytree._register_namedtuple(pair, serialized_type_name="nowhere.Pair")
    model = export(lambda self, x: scores(x + 1, None, pair(-x, x * 3)), (torch.ones(1),), "cpu")
    assert model.run([2]) == {"high": 3, "pair.left": -2, "pair.right": 6}


@pytest.mark.parametrize("functional", [False, True])
def test_transformer_that_was_exported_on_the_cpu(torch, driver, folder, device, functional):
    transformers = need_module("transformers")
    small = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    bert = transformers.BertModel(
        transformers.BertConfig(**small if device == "cpu" else {})
    ).eval()

    def feeds(rows, tokens):
        mask = (torch.arange(tokens) < tokens - torch.arange(rows)[:, None]).long()
        return {"input_ids": torch.randint(999, (rows, tokens)), "attention_mask": mask}

    open_shapes = dict.fromkeys(feeds(2, 7), dict.fromkeys((0, 1), torch.export.Dim.AUTO))
    program = torch.export.export(bert, (), feeds(2, 7), dynamic_shapes=open_shapes)
    torch.export.save(program.run_decompositions() if functional else program, folder / "bert.pt2")
    with nnburst.load(
        folder / "bert.pt2", address=driver.address, device=device, max_batch=4
    ) as model:
        assert not driver.model("bert")["unbatched_reason"]
        for given in (feeds(*shape) for shape in [(2, 7), (1, 16), *[(3, 33)] * 4]):
            found, expected = model.run(given), bert(**given)
            assert list(found) == ["last_hidden_state", "pooler_output"]
            for name, result in found.items():
                np.testing.assert_allclose(result, expected[name].detach(), atol=1e-4)


def test_custom_operator_is_named_or_imported(torch, export, folder, start_driver):
    source = """import torch
@torch.library.custom_op("nnburst_tests::triple", mutates_args=())
def triple(x: torch.Tensor) -> torch.Tensor:
    return x * 3
triple.register_fake(lambda x: torch.empty_like(x))
"""
    (folder / "my_operators.py").write_text(source)
    triple = runpy.run_path(str(folder / "my_operators.py"))["triple"]
    with pytest.raises(nnburst.InvalidArgumentError, match=r"nnburst_tests::triple.*imports"):
        export(lambda self, x: triple(x), (torch.ones(1),), "cpu")
    own = start_driver(prefix=["env", f"PYTHONPATH={folder}:{SEARCH_PATH}"])
    options = {"imports": ["my_operators"]}
    with nnburst.load(folder / "network", address=own.address, options=options) as model:
        assert model.run([2])["output"] == 6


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


def test_a_growing_state_alone_and_batched(torch, export, device, folder, together):
    def forward(self, x, past):
        present = torch.cat([past, torch.stack([x, -x])], 2)
        return {"y": present[0].sum(1), "present": present}

    batch, state = torch.export.Dim("batch"), {"present": "past"}
    dynamic = [{0: batch}, {1: batch, 2: torch.export.Dim("length")}]
    model = export(forward, (torch.ones(3, 1), torch.ones(2, 3, 5)), device, dynamic, state=state)

    def client(model, number):
        model.reset()
        for step in range(1, 20):
            assert model.run([[number], [1]])["y"].tolist() == [step * number, step]
        assert model.run([[0], [0]], outputs="present")["present"].shape == (2, 2, 20)

    client(model, 3)
    assert together(folder / "network", client, device=device, state=state)


def test_repeated_batches_of_any_rows_get_their_own_answers(
    torch, export, device, folder, together
):
    def forward(self, x, scale):
        return {"turned": (x * scale[:, None, None]).transpose(1, 2), "large": x.sum((1, 2)) > 9}

    batch, examples = torch.export.Dim("batch"), (torch.ones(2, 3, 4), torch.ones(2))
    export(forward, examples, device, [{0: batch}, {0: batch}])

    def client(model, number):
        x = np.arange((1 + number % 3) * 12, dtype=np.float32).reshape(-1, 3, 4)
        for step in range(300):
            found = model.run({"x": x - step % 9, "scale": np.full(len(x), number, np.float32)})
            np.testing.assert_array_equal(found["turned"], ((x - step % 9) * number).swapaxes(1, 2))
            np.testing.assert_array_equal(found["large"], (x - step % 9).sum((1, 2)) > 9)

    assert together(folder / "network", client, device=device)


def test_a_batched_model_draws_new_random_numbers_in_every_call(torch, export, device):
    dynamic = [{0: torch.export.Dim("batch")}]
    model = export(
        lambda self, x: x + torch.rand_like(x), (torch.ones(2, 8),), device, dynamic, max_batch=4
    )
    assert len({model.run(np.zeros((1, 8), "f4"))["output"].tobytes() for _ in range(20)}) == 20


def test_padded_batches_within_the_exported_range(torch, export, device, folder, together):
    def forward(self, x, mask):
        return {"y": 2 * x, "sum": (x * mask).sum(1)}

    extents = {0: torch.export.Dim("batch", max=7), 1: torch.export.Dim("length", max=70)}
    export(forward, (torch.ones(2, 5), torch.ones(2, 5)), device, [extents, extents])

    def client(model, number):
        for length in range(1 + number, 71, 3):
            x = np.arange(length, dtype=np.float32)[None] + number
            found = model.run({"x": x, "mask": np.ones_like(x)})
            assert (found["y"].tolist(), found["sum"].tolist()) == ((2 * x).tolist(), [x.sum()])

    assert together(folder / "network", client, device=device, pad={"x": 9, "mask": 0})


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_is_autocasts_with_the_same_interface(torch, export, device, dtype):
    nn, x = torch.nn, torch.randn(4, 32, generator=torch.Generator().manual_seed(0))
    layers = nn.Sequential(nn.Linear(32, 32), nn.LayerNorm(32), nn.Linear(32, 8)).eval()

    def forward(self, x):
        return self.layers[1:](self.layers[0](x).float())

    model = export(forward, (x,), device, parts={"layers": layers}, options={"dtype": dtype})
    with torch.no_grad():
        full = layers(x).numpy()
        with torch.autocast(device, getattr(torch, dtype)):
            half = layers.to(device)[1:](layers[0](x.to(device)).float()).float().cpu().numpy()
    for _ in range(3):
        np.testing.assert_array_equal(model.run(x.numpy())["output"], half, strict=True)
    assert not np.array_equal(half, full)
    with pytest.raises(nnburst.InvalidArgumentError, match="'float16' or 'bfloat16', not 'int8'"):
        export(lambda self, x: -x, (x,), device, options={"dtype": "int8"})


def test_batches_of_large_rows_give_each_caller_its_own(torch, export, device, folder, together):
    dynamic = [{0: torch.export.Dim("batch")}]
    export(lambda self, x: 2 * x, (torch.ones(2, 10_000),), device, dynamic)

    def client(model, number):
        random = np.random.default_rng(number)
        for _ in range(30):
            x = random.normal(size=(random.integers(1, 6), 10_000)).astype(np.float32)
            np.testing.assert_array_equal(model.run(x)["output"], 2 * x, strict=True)

    assert together(folder / "network", client, device=device)


@pytest.mark.parametrize("keywords", [{}, {"max_batch": 8}, {"options": {"dtype": "bfloat16"}}])
def test_updates_are_as_a_new_export(torch, device, driver, publish, update, name, keywords):
    def network():
        layers = torch.nn.Conv1d(2, 4, 3), torch.nn.BatchNorm1d(4), torch.nn.Linear(6, 6)
        return torch.nn.Sequential(*layers, torch.nn.Tanh(), layers[-1]).eval()

    def exported(module):
        rows = ({0: torch.export.Dim("rows")},)
        torch.export.save(
            torch.export.export(module, (x,), dynamic_shapes=rows), file := io.BytesIO()
        )
        return file.getvalue()

    def check(module):
        with nnburst.load(exported(module), **place, **keywords) as fresh:
            expected = fresh.run(x)
        for _ in range(20):  # So that a GPU's graphs are captured and replayed.
            np.testing.assert_allclose(*model.run(x).values(), *expected.values(), atol=1e-5)

    x, first, second = torch.randn(3, 2, 8), network(), network()
    place = {"address": driver.address, "device": device}
    publish(exported(first), device=device, **keywords)
    with nnburst.load(name, address=driver.address) as model:
        check(first)
        second[1].running_mean += 1
        update(second.state_dict())
        check(second)
        with pytest.raises(nnburst.InvalidArgumentError, match=r"did you mean '0\.bias'"):
            update({"0.weight": first[0].weight, "0.bais": first[0].bias})
        second[2].weight.data *= 2  # It is also 4.weight.
        assert update({"2.weight": second[2].weight}) == 3
        check(second)
        kill(driver.worker(name))
        check(second)
