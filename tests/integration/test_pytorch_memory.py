"""A .pt2 model's aliases, writes and memory layouts, against the module in-process."""

import copy
import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import nnburst
from tests.support.needs import need_module
from tests.support.ways import WAYS, caller

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:::torch", "ignore::FutureWarning"),
]
# On a GPU, convolutions round to TensorFloat-32.
TOLERANCE = {"cpu": 1e-5, "cuda": 1e-2}


@pytest.fixture(scope="module")
def torch():
    return need_module("torch")


@pytest.fixture(params=["cpu", "cuda"])
def device(request, torch):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    return request.param


@pytest.fixture
def network(torch):
    def network(forward, **parts):
        module = type("Network", (torch.nn.Module,), {"forward": forward})().eval()
        for name, part in parts.items():
            setattr(module, name, part)
        return module

    return network


@pytest.fixture
def exported(torch):
    def exported(module, *examples, functional=False, open_axes=()):
        shapes = [dict.fromkeys(open_axes, torch.export.Dim.AUTO) for _ in examples]
        program = torch.export.export(copy.deepcopy(module), examples, dynamic_shapes=shapes)
        torch.export.save(
            program.run_decompositions() if functional else program, file := io.BytesIO()
        )
        return file.getvalue()

    return exported


@pytest.fixture
def load(driver, device, cleanup):
    def load(content, **keywords):
        model = nnburst.load(content, address=driver.address, device=device, **keywords)
        return cleanup.enter_context(model)

    return load


def aliases(torch):
    """Each returns its argument's own memory, which has the shape (1, 4) or (2, 4)."""
    functional = torch.nn.functional

    def without_gradients(x):
        with torch.no_grad():
            return functional.dropout(x, training=False)

    def in_autocast(x):
        with torch.autocast("cpu", enabled=False):
            return x.type_as(x)

    return {
        "dropout": lambda x: functional.dropout(x, 0.5, training=False),
        "dropout of nothing": lambda x: functional.dropout(x, 0.0, training=True),
        "alpha_dropout": lambda x: functional.alpha_dropout(x),
        "dropout1d": lambda x: functional.dropout1d(x, training=False),
        "type_as": lambda x: x.type_as(torch.ones(1)),
        "to": lambda x: x.to(torch.float32),
        "reshape": lambda x: x.reshape(-1).contiguous().detach(),
        "atleast_2d": torch.atleast_2d,
        "einsum": lambda x: torch.einsum("ij->ji", x),
        "broadcast_tensors": lambda x: torch.broadcast_tensors(torch.ones(1), x)[1],
        "meshgrid": lambda x: torch.meshgrid(torch.ones(1), x[0], indexing="ij")[1],
        "cartesian_prod": lambda x: torch.cartesian_prod(x[0]),
        "conj_physical": torch.conj_physical,
        "unsafe_chunk": lambda x: x.unsafe_chunk(2, 1)[1],
        "unsafe_split": lambda x: x.unsafe_split(2, 1)[1],
        "sum_to_size": lambda x: x.sum_to_size(x.shape),
        "no_grad": without_gradients,
        "autocast": in_autocast,
    }


def test_a_write_through_any_alias_leaves_the_input_alone(torch, network, exported, load):
    kinds = aliases(torch)

    def forward(self, inputs):
        for x, alias in zip(inputs, kinds.values(), strict=True):
            alias(x).add_(1)
        return dict(zip(kinds, (x * 1 for x in inputs), strict=True))

    def zeros():
        return [torch.zeros(2, 4) for _ in kinds]

    torch.export.save(torch.export.export(network(forward), (zeros(),)), file := io.BytesIO())
    expected = {kind: y.tolist() for kind, y in forward(None, zeros()).items()}
    assert all(map(np.any, expected.values()))
    with load(file.getvalue()).bind() as call:
        for array in call.inputs.values():
            array[...] = 0
        for _ in range(5):
            call.run()
            assert {kind: y.tolist() for kind, y in call.outputs.items()} == expected
            assert not any(array.any() for array in call.inputs.values())


def test_a_buffer_written_through_any_alias_is_each_clients_own(torch, network, exported, load):
    kinds = aliases(torch)

    def forward(self, x):
        for buffer, alias in zip(self.buffers(), kinds.values(), strict=True):
            alias(buffer).add_(x)
        return dict(zip(kinds, self.buffers(), strict=True))

    buffers = {f"total{n}": torch.nn.Buffer(torch.zeros(2, 4)) for n in range(len(kinds))}
    module = network(forward, **buffers)
    check_clients(torch, module, exported(module, torch.ones(())), load, torch.ones(()))


def check_clients(torch, module, content, load, x):
    """Two clients take turns, and each gets what a module of its own gives."""
    clients = [(load(content), copy.deepcopy(module)) for _ in range(2)]
    for step, number in enumerate([0, 0, 1, 0, 1, 0]):
        model, own = clients[number]
        with torch.no_grad():
            expected = own(x + step)
        for name, found in model.run((x + step).numpy()).items():
            np.testing.assert_allclose(found, expected[name], atol=1e-4, err_msg=name)
    model.reset()
    with torch.no_grad():
        expected = copy.deepcopy(module)(x)
    for name, found in model.run(x.numpy()).items():
        np.testing.assert_allclose(found, expected[name], atol=1e-4, err_msg=name)


@pytest.mark.parametrize("functional", [False, True])
def test_writes_that_no_schema_marks_are_state(torch, network, exported, load, functional):
    functions = torch.nn.functional

    def forward(self, x):
        functions.batch_norm(x, self.mean, self.variance, training=True)
        functions.instance_norm(x, self.other_mean, self.other_variance, use_input_stats=True)
        torch.add(self.total, x.sum(), out=self.total)
        torch._foreach_add_([self.count], 1)
        return {name: buffer * 1 for name, buffer in self.named_buffers()}

    names = "mean", "variance", "other_mean", "other_variance", "total", "count"
    module = network(forward, **{name: torch.nn.Buffer(torch.ones(3)) for name in names})
    x = torch.randn(2, 3, 4)
    check_clients(torch, module, exported(module, x, functional=functional), load, x)


def test_buffers_that_view_one_memory_change_together(torch, network, exported, load):
    def forward(self, x):
        self.part.add_(x)
        return {"y": self.whole * 1}

    whole = torch.zeros(3, 4)
    module = network(forward, whole=torch.nn.Buffer(whole), part=torch.nn.Buffer(whole[1:, ::2]))
    check_clients(torch, module, exported(module, torch.ones(2)), load, torch.ones(2))


@pytest.mark.parametrize("functional", [False, True])
def test_buffers_that_take_each_others_values(torch, network, exported, load, functional):
    def forward(self, x):
        oldest = self.older.clone()
        self.older.copy_(self.old)
        self.old.copy_(self.new)
        self.new.copy_(x)
        return {"y": oldest}

    buffers = {name: torch.nn.Buffer(torch.zeros(2)) for name in ("new", "old", "older")}
    module, x = network(forward, **buffers), torch.ones(2)
    check_clients(torch, module, exported(module, x, functional=functional), load, x)


@pytest.mark.parametrize("keywords", [{}, {"max_batch": 4}])
def test_a_write_to_the_input_in_every_way_of_calling(torch, network, exported, load, keywords):
    def forward(self, x):
        x = torch.nn.functional.dropout(x, training=False)
        x += 1
        return {"y": x}

    model = load(exported(network(forward), torch.ones(2, 3), open_axes=[0]), **keywords)
    for way in WAYS:
        call, x = caller(way, model, (1, 3)), nnburst.empty((1, 3), np.float32)
        x[...] = 0
        assert [call(x).tolist() for _ in range(5)] == [[[1, 1, 1]]] * 5
        assert not x.any()


def test_an_alias_that_only_other_extents_or_types_make(torch, network, exported, load, device):
    def forward(self, x, half):
        x.sum_to_size(1, 3).add_(1)
        half.type_as(self.layer(x)).add_(1)
        return {"y": x * 1}

    module = network(forward, layer=torch.nn.Linear(3, 3))
    content = exported(module, torch.ones(2, 3), torch.ones(2, dtype=torch.half), open_axes=[0])
    model = load(content, options={"dtype": "float16"})
    with model.bind({"x": (1, 3), "half": (2,)}) as call:
        call.inputs["x"], call.inputs["half"] = [[0, 0, 0]], [0, 0]
        for _ in range(4):
            call.run()
            assert call.outputs["y"].tolist() == [[1, 1, 1]]
            assert not any(array.any() for array in call.inputs.values())


@pytest.mark.filterwarnings("ignore:The tensor attributes")
def test_writes_to_intermediates_make_no_state(torch, network, exported, load, device):
    nn = torch.nn

    def forward(self, x):
        with torch.no_grad():
            y = self.layers(x)
            y += self.offset.type_as(y)
        return {"y": self.recurrent(y.flatten(2))[0].relu_()}

    layers = nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.Dropout(), nn.ReLU(True))
    parts = {"offset": nn.Buffer(torch.ones(1)), "recurrent": nn.GRU(4, 2, batch_first=True)}
    module, x = network(forward, layers=layers.eval(), **parts), torch.randn(2, 2, 4, 4)
    model = load(exported(module, x, open_axes=[0]), max_batch=4)  # State would refuse this.
    np.testing.assert_allclose(model.run(x)["y"], module(x)["y"].detach(), atol=TOLERANCE[device])


def test_a_write_through_a_flattened_convolution(torch, network, exported, load, device):
    def forward(self, x):
        image = self.layer(x)
        image.flatten(1).add_(1)
        return {"y": image}

    module, x = network(forward, layer=torch.nn.Conv2d(3, 8, 3)), torch.randn(2, 3, 6, 6)
    model, expected = load(exported(module, x)), module(x)["y"].detach()
    for _ in range(4):
        np.testing.assert_allclose(model.run(x)["y"], expected, atol=TOLERANCE[device])


def laid_out(torch, kind, rows=2):
    """An example, and a function that works only in its layout."""
    channels_last = {"memory_format": torch.channels_last}
    match kind:
        case "channels-last":
            example = torch.randn(rows, 3, 4, 5).to(**channels_last)
            return example, lambda x: x.permute(0, 2, 3, 1).view(x.shape[0], -1)
        case "one channel":
            example = torch.empty(rows, 1, 4, 5, **channels_last).normal_()
            weight = torch.arange(3.0).view(3, 1, 1, 1)
            return example, lambda x: torch.conv2d(x, weight).permute(0, 2, 3, 1).view(-1, 60)
        case "channels-last in 3-D":
            example = torch.randn(rows, 3, 2, 4, 5).to(memory_format=torch.channels_last_3d)
            return example, lambda x: (x * 2).permute(0, 2, 3, 4, 1).view(x.shape[0], -1)
        case "transposed":
            return torch.randn(rows, 4, 3).mT, lambda x: x.mT.contiguous().view(x.shape[0], -1)
        case "rows innermost":
            return torch.randn(3, rows).T, lambda x: x.T.view(-1).view(3, -1).T
        case "transposed with gaps":
            example = torch.randn(rows, 4, 6).mT[:, ::2]
            return example, lambda x: (x + 1).mT.view(x.shape[0], -1)
        case "written":

            def write(x):
                x.mT.view(-1).mul_(2)
                return x + 1

            return torch.randn(rows, 4, 3).mT, write
        case "strides in the graph":
            example = torch.randn(rows, 4, 3).mT
            return example, lambda x: x.as_strided((x.shape[0], 4), (12, 3)) * 1
        case "gaps in the graph":
            example = torch.randn(rows, 8)[:, ::2]
            return example, lambda x: x.as_strided((x.shape[0], 2), (8, 4)) * 1
        case "offset in the graph":
            example = torch.randn(rows + 1, 4)[1:]
            return example, lambda x: x.as_strided((x.shape[0], 2), (4, 1), 5) * 1


@pytest.mark.parametrize("functional", [False, True])
@pytest.mark.parametrize(
    "kind",
    [
        *("channels-last", "one channel", "channels-last in 3-D", "transposed", "rows innermost"),
        *("transposed with gaps", "written", "strides in the graph", "gaps in the graph"),
        "offset in the graph",
    ],
)
def test_inputs_get_the_layout_of_the_example(
    torch, network, exported, load, device, kind, functional
):
    example, function = laid_out(torch, kind)
    module = network(lambda self, x: {"y": function(x)})
    is_fixed = kind == "gaps in the graph"
    content = exported(module, example, functional=functional, open_axes=[] if is_fixed else [0])
    model = load(content)
    for rows in [2] * 4 if is_fixed else [2, 2, 2, 2, 1, 1, 1, 5]:
        x = laid_out(torch, kind, rows)[0]
        found = model.run(x.numpy())["y"]
        np.testing.assert_allclose(found, function(x), atol=TOLERANCE[device])


def test_strides_that_no_input_can_have_are_refused(torch, network, exported, load):
    module = network(lambda self, x: x.as_strided((3, 2), (1, 0)) * 1)
    with pytest.raises(nnburst.InvalidArgumentError, match=r"as_strided.*'x'.*contiguous example"):
        load(exported(module, torch.ones(3).expand(2, 3)))


def test_channels_last_in_batches_and_after_an_update(
    torch, network, exported, device, driver, publish, update, name
):
    def forward(self, x):
        features = self.layer(x).permute(0, 2, 3, 1).view(x.shape[0], -1)
        return {"y": features + x.permute(0, 2, 3, 1).view(-1, 48).sum(1, keepdim=True)}

    def client(number):
        with nnburst.load(name, address=driver.address) as model:
            x = torch.randn(1 + number % 2, 3, 4, 4).to(memory_format=torch.channels_last)
            expected = module(x)["y"].detach()
            for way in WAYS:
                call = caller(way, model, tuple(x.shape))
                for _ in range(10):
                    np.testing.assert_allclose(call(x.numpy()), expected, atol=TOLERANCE[device])

    module = network(forward, layer=torch.nn.Conv2d(3, 8, 3))
    example = torch.randn(2, 3, 4, 4).to(memory_format=torch.channels_last)
    publish(exported(module, example, open_axes=[0]), device=device, max_batch=8)
    for _ in range(2):
        with ThreadPoolExecutor(6) as threads:
            list(threads.map(client, range(6)))
        module.layer.reset_parameters()
        update(module.state_dict())


def test_weights_keep_their_layout_and_their_shared_memory(
    torch, network, exported, device, driver, publish, update, name
):
    def forward(self, x):
        return {
            "image": self.layer(x).permute(0, 2, 3, 1).view(-1),
            "turned": self.turned.T.view(-1) + self.whole.view(-1),
            "part": self.part.as_strided((2,), (4,)) + self.wide.sum(),
        }

    def check():
        for _ in range(4):
            for key, found in model.run(x).items():
                np.testing.assert_allclose(found, module(x)[key].detach(), atol=TOLERANCE[device])

    whole, buffer = torch.randn(3, 4), torch.nn.Buffer
    views = {"whole": buffer(whole), "turned": buffer(whole.T), "part": buffer(whole[1:, ::2])}
    layer = torch.nn.Conv2d(3, 8, 3).to(memory_format=torch.channels_last)
    module = network(forward, layer=layer, wide=buffer(torch.randn(3).expand(2, 3)), **views)
    publish(exported(module, x := torch.randn(2, 3, 4, 4)), device=device)
    with nnburst.load(name, address=driver.address) as model:
        check()
        layer.reset_parameters()
        module.wide = torch.randn(2, 3)
        update({"layer.weight": layer.weight, "layer.bias": layer.bias, "wide": module.wide})
        check()
        for key in "part", "turned":
            update({key: getattr(module, key).normal_()})
            check()


@pytest.mark.parametrize("functional", [False, True])
def test_views_of_results_that_another_device_lays_out_differently(
    torch, network, exported, load, device, functional
):
    def forward(self, x):
        heads = x.view(2, 5, 2, 3).transpose(1, 2)
        attended = torch.nn.functional.scaled_dot_product_attention(heads, heads, heads)
        return {"y": attended.transpose(1, 2).contiguous().view(2, 5, 6)}

    module, x = network(forward), torch.randn(2, 5, 6, dtype=torch.float64)
    model = load(exported(module, x, functional=functional))
    for _ in range(4):
        np.testing.assert_allclose(model.run(x)["y"], module(x)["y"], atol=1e-9)
