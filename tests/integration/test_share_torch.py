"""`share` with PyTorch's modes, tensors and modules."""

import asyncio
import copy
from contextlib import nullcontext

import pytest

import nnburst
from tests.support.needs import need_module
from tests.support.waiting import in_thread

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def torch():
    return need_module("torch")


@pytest.fixture(params=["cpu", "cuda"])
def device(request, torch):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    return request.param


class Probe:
    def __init__(self, device, has_grad=True):
        import torch

        self.torch, self.device, self.layer = torch, device, torch.nn.Linear(2, 2, device=device)
        torch.set_grad_enabled(has_grad)

    def look(self):
        y = self.layer(self.torch.ones(2, device=self.device))
        return y.dtype, y.requires_grad, y.is_inference()

    async def look_later(self):
        await asyncio.sleep(0.001)
        return self.look()

    def stream(self, mode):
        with block(self.torch, self.device, mode):
            yield self.look()
            yield self.look()
        yield self.look()

    async def async_stream(self, mode):
        with block(self.torch, self.device, mode):
            yield await self.look_later()
            yield await self.look_later()
        yield self.look()


def block(torch, device, mode):
    if mode == "autocast":
        return torch.autocast(device, torch.bfloat16)
    return getattr(torch, mode)() if mode else nullcontext()


MODES = "", "no_grad", "inference_mode", "autocast"


@pytest.mark.parametrize("concurrency", [1, 2])
def test_modes_stay_with_their_call(share, torch, device, concurrency):
    shared, own = share(Probe, args=[device], concurrency=concurrency), Probe(device)
    plain = own.look()
    for mode in MODES * 3:
        with block(torch, device, mode):
            expected = own.look()
            assert shared.look() == asyncio.run(shared.look_later()) == expected
            assert list(shared.stream("")) == list(shared.async_stream("")) == [expected] * 3
        for method in shared.stream, shared.async_stream:
            seen = [(item, shared.look()) for item in method(mode)]
            assert seen == [(expected, plain), (expected, plain), (plain, plain)]
            assert next(method(mode)) == expected and shared.look() == plain  # It is dropped.
            next(stream := method(mode))
            assert in_thread(shared.look).result() == plain and list(stream) == [expected, plain]


def test_what_the_building_has_set_holds_on_every_thread(share):
    shared = share(Probe, args=["cpu", False], concurrency=2)
    assert not any(needs_grad for _, needs_grad, _ in [shared.look(), *shared.stream("")])


def test_a_stream_that_imports_torch_leaves_no_mode_behind(share, torch):
    def stream(_):
        import torch

        with torch.inference_mode(), torch.autocast("cpu"):
            yield torch.is_inference_mode_enabled()
            yield torch.is_autocast_enabled("cpu")

    def modes(_):
        from nnburst_shared.objects.modes import current_modes

        return current_modes()

    tool = share()
    assert [(item, tool.apply(modes)) for item in tool.apply(stream)] == [(True, None)] * 2
    assert tool.apply(modes) is None


def test_tensors_can_be_resized_on_both_sides(share, torch):
    def add(tool, x, out):
        tool.kept = torch.add(x, x, out=out.resize_(0))
        return tool.kept

    tool = share()
    for size in 3, 500_000:
        result = tool.apply(add, x := torch.ones(size), torch.empty(1))
        assert result.resize_(2 * size)[:size].eq(2).all() and len(x.resize_(2 * size)) == 2 * size
        assert tool.apply(lambda own: len(own.kept.resize_(10**6))) == 10**6
    lent = torch.from_numpy(nnburst.empty((2, 3))).zero_()
    tool.apply(lambda _, column: column.add_(1).sum(), lent[:, 1])
    assert lent.tolist() == [[0, 1, 0]] * 2


def test_a_module_and_its_parts(share, torch, device):
    def build():
        torch.manual_seed(0)
        layers = torch.nn.Linear(4, 4), torch.nn.Dropout(), torch.nn.Linear(4, 4)
        return torch.nn.Sequential(*layers).to(device)

    def run(net):
        x, seen = torch.ones(2, 4, device=device), []
        assert net.eval() is net and net[1].train() is net[1]
        seen.append([module.training for module in net.modules()])
        net[:2].eval()
        net[0].bias = None
        net[2].load_state_dict(own[2].state_dict() | {"bias": torch.ones(4)})
        net.append(torch.nn.Tanh())
        seen += [net(x).tolist(), copy.deepcopy(net).cpu()(x.cpu()).round(decimals=3).tolist()]
        return seen, str(net[0]), net[0].weight.tolist()

    own = build()
    assert run(share(build)) == run(build())
    pair = share(build, replicas=2)
    for change in (
        pair.eval,
        pair[1].eval,
        lambda: pair.load_state_dict(own.state_dict()),
        pair.half,
    ):
        with pytest.raises(nnburst.InvalidArgumentError, match="only one of the 2 replicas"):
            change()
