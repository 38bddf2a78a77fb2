"""What the .pt2 models of one GPU must not do to each other: captures, streams and workspaces."""

import io
import itertools
import runpy
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pytest

import nnburst
from tests.support.drivers import SEARCH_PATH, client, finish
from tests.support.needs import need_module
from tests.support.waiting import eventually, in_thread

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(600),
    pytest.mark.filterwarnings("ignore:::torch", "ignore::FutureWarning"),
]

# Operators that tell a caller about the worker. In a graph they repeat what its capture saw.
PROBES = """import contextlib, itertools, threading, torch
captures = itertools.count()

@torch.library.custom_op("nnburst_probes::look", mutates_args=())
def look(x: torch.Tensor) -> torch.Tensor:
    if not x.is_cuda:
        return x.new_zeros(3, dtype=torch.int64)
    stream, is_graph = torch.cuda.current_stream(), torch.cuda.is_current_stream_capturing()
    facts = stream.cuda_stream, int(is_graph), torch.cuda.memory_reserved()
    return torch.stack([x.new_full((), fact, dtype=torch.int64) for fact in facts])
look.register_fake(lambda x: x.new_empty(3, dtype=torch.int64))

@torch.library.custom_op("nnburst_probes::await_device", mutates_args=())
def await_device(x: torch.Tensor) -> torch.Tensor:
    if x.is_cuda:
        torch.cuda.synchronize()
    return x + 1
await_device.register_fake(torch.empty_like)

def intrude():
    with contextlib.suppress(RuntimeError):
        torch.cuda.synchronize()

@torch.library.custom_op("nnburst_probes::spoil_once", mutates_args=())
def spoil_once(x: torch.Tensor) -> torch.Tensor:
    if x.is_cuda and torch.cuda.is_current_stream_capturing() and not next(captures):
        (thread := threading.Thread(target=intrude)).start()
        thread.join()
    return x + 1
spoil_once.register_fake(torch.empty_like)
"""


class Facts(NamedTuple):
    stream: int
    is_graph: int
    reserved_bytes: int


@pytest.fixture(scope="module")
def torch():
    return need_module("torch")


@pytest.fixture(params=["cuda"])
def device(request, torch):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    return request.param


@pytest.fixture(scope="module")
def probes_folder(torch, tmp_path_factory):
    folder = tmp_path_factory.mktemp("probes")
    (folder / "nnburst_probes.py").write_text(PROBES)
    return folder


@pytest.fixture(scope="module")
def probes(torch, probes_folder):
    defined = runpy.run_path(str(probes_folder / "nnburst_probes.py"))
    yield torch.ops.nnburst_probes
    defined.clear()


@pytest.fixture
def own_driver(start_driver, probes_folder):
    return start_driver(prefix=["env", f"PYTHONPATH={probes_folder}:{SEARCH_PATH}"])


@pytest.fixture
def exported(torch):
    """The first axis of each input is open."""

    def exported(forward, *examples, **parts):
        module = type("Network", (torch.nn.Module,), {"forward": forward})().eval()
        for name, part in parts.items():
            setattr(module, name, part)
        shapes = [{0: torch.export.Dim.AUTO} for _ in examples]
        program = torch.export.export(module, examples, dynamic_shapes=shapes)
        torch.export.save(program, file := io.BytesIO())
        return file.getvalue()

    return exported


@pytest.fixture
def load(own_driver, device, cleanup):
    def load(content, **keywords):
        model = nnburst.load(content, address=own_driver.address, device=device, **keywords)
        return cleanup.enter_context(model)

    return load


def facts_of(results):
    return Facts(*results["facts"].tolist())


def ones(*shape):
    return np.ones(shape, np.float32)


ACTOR = """
import select
number, versions = int(sys.argv[2]), [0]
policy = nnburst.load("policy", address=sys.argv[1])
image = np.full((1, 3, 8, 8), number, np.float32)
print("ready")
while not select.select([sys.stdin], [], [], 0)[0]:
    found, version = policy.run(image), policy.version
    expected = 288 * (version % 5 + 1) * (27 * number * (version % 13 + 1) + version % 7)
    assert found["version"].tolist() == [[version]], (found, version)
    assert np.allclose(found["scores"], expected, rtol=2e-3), (found, expected, version)
    assert version >= versions[-1]
    versions.append(version)
print(len(set(versions)) - 1, len(versions) - 1)
"""


@pytest.mark.parametrize(
    ("device", "actors", "seconds"), [("cpu", 2, 2), ("cuda", 15, 120)], indirect=["device"]
)
def test_actors_call_a_policy_that_is_updated_ten_times_a_second(
    torch, exported, own_driver, cleanup, device, actors, seconds
):
    nn, at = torch.nn, {"address": own_driver.address}

    def forward(self, x):
        return {"scores": self.layers(x), "version": x[:, 0, 0, :1] * 0 + self.version}

    def weights(version):
        values = version % 13 + 1, version % 7, version % 5 + 1, 0
        for parameter, value in zip(layers.parameters(), values, strict=True):
            parameter.data.fill_(value)
        return layers.state_dict(prefix="layers.") | {"version": torch.tensor([float(version)])}

    layers = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(288, 4))
    version = nn.Buffer(weights(1)["version"])
    content = exported(forward, torch.ones(2, 3, 8, 8), layers=layers, version=version)
    nnburst.publish("policy", content, device=device, max_batch=16, **at)
    worker = own_driver.worker("policy")
    children = [cleanup.enter_context(client(ACTOR, at["address"], n + 1)) for n in range(actors)]
    assert [child.stdout.readline() for child in children] == ["ready\n"] * actors
    began, updates = time.monotonic(), 0
    while updates < 10 or time.monotonic() - began < seconds:
        assert nnburst.update("policy", weights(updates + 2), **at) == updates + 2
        updates += 1
        time.sleep(max(0, began + updates / 10 - time.monotonic()))
    for child in children:
        child.stdin.write("stop\n")
        child.stdin.flush()
    seen, calls = zip(*(map(int, finish(child).split()) for child in children), strict=True)
    print(f"{updates} updates, {sum(calls)} calls; each actor saw {min(seen)} versions or more")
    assert min(seen) > 1
    assert own_driver.worker("policy") == worker
    assert "not captured" not in own_driver.log.read_text()


def test_forty_models_have_their_own_streams(torch, probes, exported, load, own_driver):
    def forward(self, x):
        return {"y": x @ self.weight, "facts": probes.look(x)}

    def content(number):
        return exported(forward, torch.ones(2, 64), weight=torch.full((64, 64), float(number)))

    def call(model, number, rows):
        results = model.run(ones(rows, 64))
        np.testing.assert_array_equal(results["y"], 64 * number * ones(rows, 64))
        return facts_of(results)

    def streams_of(model, number):
        streams = {call(model, number, rows).stream for rows in range(1, 6) for _ in range(6)}
        eventually(lambda: call(model, number, 6).is_graph)
        return streams

    def reserved_megabytes():
        return facts_of(watcher.run(ones(next(sizes)))).reserved_bytes >> 20

    # The worker stays, with this one.
    watcher = load(exported(lambda self, x: {"facts": probes.look(x)}, torch.ones(2)))
    sizes = itertools.count(1)
    contents = list(map(content, range(40)))
    for _ in range(2):
        models = list(map(load, contents))
        with ThreadPoolExecutor(40) as threads:
            streams = list(threads.map(streams_of, models, range(40)))
        assert sum(map(len, streams)) == len(set().union(*streams))
        used = reserved_megabytes()
        for model in models:
            model.close()
        print(f"{sum(map(len, streams))} streams, {used} MiB, then {reserved_megabytes()} MiB")
        eventually(lambda used=used: reserved_megabytes() < used / 10)
    assert "not captured" not in own_driver.log.read_text()


def test_updates_use_the_same_streams_and_memory_again(torch, probes, exported, own_driver, device):
    def forward(self, x):
        return {"y": x @ self.weight, "facts": probes.look(x)}

    at, weight = {"address": own_driver.address}, torch.nn.Buffer(torch.ones(64, 64))
    content = exported(forward, torch.ones(2, 64), weight=weight)
    nnburst.publish("model", content, device=device, **at)
    with nnburst.load("model", **at) as model:

        def replayed():
            results = model.run(ones(1, 64))
            assert (results["y"] == 64 * model.version).all()
            return facts_of(results).is_graph and facts_of(results)

        seen = []
        for version in range(2, 102):
            nnburst.update("model", {"weight": version * ones(64, 64)}, **at)
            seen.append(eventually(replayed))
    reserved = [facts.reserved_bytes >> 20 for facts in seen]
    print(len({facts.stream for facts in seen}), "streams; MiB:", reserved[::10])
    assert len({facts.stream for facts in seen}) <= 12
    assert max(reserved) <= 4 * max(reserved[:10])


def test_graphs_outlive_the_eviction_of_others(torch, probes, exported, load):
    """A long sum of products makes cuBLAS use its workspace."""

    def forward(self, x):
        return {"y": (x.half() @ self.weight).float(), "facts": probes.look(x)}

    def is_replayed(rows):
        x = np.zeros((rows, 32768), np.float32)
        x[:, ::32] = np.arange(rows)[:, None] % 32
        results = model.run(x)
        np.testing.assert_allclose(results["y"], 1024 * x[:, :1].repeat(64, 1), rtol=5e-3)
        return facts_of(results).is_graph

    weight = torch.nn.Buffer(torch.ones(32768, 64, dtype=torch.half))
    model = load(exported(forward, torch.ones(2, 32768), weight=weight))
    filling = exported(lambda self, x: (x + torch.full((64 << 20, 1), 7.0)).amax(), torch.ones(2))
    for rows in range(1, 101):
        eventually(lambda rows=rows: is_replayed(rows))
        if rows > 64 and not rows % 12:
            # An unload frees the cached memory and the workspaces.
            with load(filling) as other:
                assert other.run([1])["output"] == 8
            assert all(map(is_replayed, range(rows - 63, rows + 1)))
    assert not is_replayed(1)


def test_captures_beside_everything_else_that_a_worker_does(
    torch, probes, exported, load, own_driver
):
    is_over, x = threading.Event(), torch.ones(2, 8)

    def wide(self, x):
        for _ in range(20):
            x = x + 1
        return {"y": x.repeat(1, 20_000), "odd": x.int().T, "facts": probes.look(x)}

    def counting(self, x):
        return self.total.add_(x.sum())

    def capture(model, sizes):
        def is_replayed(rows):
            results = model.run(ones(rows, 8))
            assert (results["y"] == 21).all() and (results["odd"] == 21).all()
            return facts_of(results).is_graph

        for rows in sizes:
            eventually(lambda rows=rows: is_replayed(rows), 120)

    def repeat(step):
        count = 0
        while not (count and is_over.is_set()):
            step(count)
            count += 1
        return count

    def draw(count):
        answer = random.run(ones(1 + count // 20, 8))["output"][0].tobytes()
        assert answer not in drawn
        drawn.add(answer)

    def count_and_reset(count):
        with load(stateful) as model:
            for _ in range(2):
                assert [model.run(ones(1, 8))["output"] for _ in range(2)] == [8, 16]
                model.reset()

    def await_device(count):
        assert (waiting.run(ones(1 + count, 8))["output"] == 2).all()

    def load_and_unload(count):
        with load(negating) as model:
            assert [model.run([[1] * 8])["output"][0, 0] for _ in range(4)] == [-1] * 4

    def pin_and_unpin(count):
        with doubling.bind((100_000, 8)) as call:
            call.inputs["x"][...] = count
            call.run()
            assert (call.outputs["output"] == 2 * count).all()

    capturing, drawn = load(exported(wide, x)), set()
    random = load(exported(lambda self, x: torch.rand_like(x), x))
    waiting = load(exported(lambda self, x: probes.await_device(x), x))
    doubling, negating = load(exported(lambda self, x: 2 * x, x)), exported(lambda self, x: -x, x)
    load(stateful := exported(counting, x, total=torch.nn.Buffer(torch.zeros(()))))
    steps = draw, draw, draw, count_and_reset, await_device, load_and_unload, pin_and_unpin
    others = [in_thread(repeat, step) for step in steps]
    try:
        with ThreadPoolExecutor(3) as threads:
            list(threads.map(capture, [capturing] * 3, [range(n, 25, 3) for n in (1, 2, 3)]))
    finally:
        is_over.set()
        print([other.result() for other in others])
    assert "not captured" not in own_driver.log.read_text()


def test_a_spoilt_capture_harms_no_call_and_is_tried_again(
    torch, probes, exported, load, own_driver
):
    def forward(self, x):
        return {"y": probes.spoil_once(x), "facts": probes.look(x)}

    def is_replayed():
        results = model.run(ones(1, 8))
        assert (results["y"] == 2).all()
        assert random.run(ones(next(sizes), 8))["output"].std() > 0
        return facts_of(results).is_graph

    x, sizes = torch.ones(2, 8), itertools.count(1)
    model = load(exported(forward, x))
    random = load(exported(lambda self, x: torch.rand_like(x), x))
    eventually(is_replayed)
    assert own_driver.log.read_text().count("not captured") == 1
    never = load(exported(lambda self, x: probes.await_device(x), x))
    for _ in range(200):
        assert (never.run(ones(1, 8))["output"] == 2).all()
        assert is_replayed()
