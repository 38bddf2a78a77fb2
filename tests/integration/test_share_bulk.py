"""A large pure call runs in pieces, and other calls run between them."""

import asyncio
import os
import time
from functools import partial

import numpy as np
import psutil
import pytest

import nnburst
from tests.support.drivers import client, kill
from tests.support.gates import posted_calls
from tests.support.needs import need_module
from tests.support.objects import Tool
from tests.support.results import assert_same
from tests.support.waiting import PATIENCE, eventually, in_thread

TEXTS = [f"{n}{'.' * (n * 37 % 50)}" for n in range(100)]


class Encoder(Tool):
    offset = 0

    def encode(self, texts, gate=None):
        """With a gate, each run waits there."""
        self.log.append(list(texts))
        if gate:
            self.hold(gate)
        return np.array([[len(text) + self.offset, int(text.strip("."))] for text in texts])

    async def encode_later(self, texts, gate=None):
        return await asyncio.to_thread(self.encode, texts, gate)

    def run(self, x):
        self.batches.append(1)
        time.sleep(0.001)
        return self.label(x)


@pytest.fixture
def two(share, name):
    """Two clients of one object."""

    def two(**keywords):
        defaults = {"batched": ["encode", "encode_later", "run"], "max_batch": 8, "name": name}
        return [share(Encoder, **defaults | keywords) for _ in range(2)]

    return two


def let_through(gate, answer):
    gate.settimeout(0.05)
    while not answer.done():
        try:
            gate.accept()[0].close()
        except TimeoutError:
            continue
    return answer.result()


def start(method, *args):
    return in_thread(lambda: asyncio.run(method.run_async(*args)))


@pytest.mark.parametrize("method", ["encode", "encode_later"])
@pytest.mark.parametrize("polling", ["1", "0"])
def test_a_query_runs_between_two_pieces(two, gate, method, polling, monkeypatch, driver, name):
    monkeypatch.setenv("NNBURST_POLLING", polling)
    bulk, other = two()
    answer = start(getattr(bulk, method), TEXTS, gate.getsockname())
    with gate.accept()[0]:
        query = in_thread(other.encode, ["7"])
        eventually(lambda: posted_calls(other))
        driver.status()
    assert query.result(PATIENCE).tolist() == [[1, 7]] and not answer.done()
    assert_same(let_through(gate, answer), Encoder().encode(TEXTS))
    first, between, *rest = other.log
    assert between == ["7"] and sum(rest, first) == sorted(TEXTS, key=len)
    status = driver.model(name)
    assert any("in pieces" in reason for reason in status["ran_alone"]) and not status["errors"]


def test_it_runs_whole_if_nobody_could_wait_or_it_is_not_pure(share, two):
    for encoder in share(Encoder, batched=["encode"], max_batch=8), two(stateful=True)[0]:
        encoder.encode(TEXTS)
        assert encoder.log == [TEXTS]


@pytest.mark.parametrize("change", ["attribute", "method"])
def test_a_change_waits_for_the_last_piece_and_no_longer(two, gate, change):
    bulk, other = two()
    answer = in_thread(bulk.encode, TEXTS, gate.getsockname())
    with gate.accept()[0]:
        if change == "method":
            changing = in_thread(other.apply, lambda encoder: setattr(encoder, "offset", 100))
        else:
            changing = in_thread(setattr, other, "offset", 100)
        eventually(lambda: posted_calls(other))
    with gate.accept()[0]:
        later = in_thread(other.encode, TEXTS)
        eventually(lambda: posted_calls(other) == 2)
    assert_same(let_through(gate, answer), expected := Encoder().encode(TEXTS))
    changing.result(PATIENCE)
    assert_same(later.result(PATIENCE), expected + np.array([100, 0]))


@pytest.mark.parametrize("concurrency", [1, 2])
def test_the_rest_is_dropped_when_the_caller_leaves(two, gate, driver, name, concurrency):
    (hasty, _), (other, _) = (
        two(call_timeout=0.5, concurrency=concurrency),
        two(concurrency=concurrency),
    )
    answer = in_thread(hasty.encode, TEXTS, gate.getsockname())
    with gate.accept()[0]:
        assert isinstance(answer.exception(PATIENCE), nnburst.MissedDeadlineError)
    eventually(lambda: not posted_calls(hasty))
    assert len(other.log) == 1
    script = f"""
        from {__name__} import Encoder, TEXTS
        nnburst.share(
            Encoder, batched=["encode", "encode_later", "run"], max_batch=8, name={name!r},
            concurrency={concurrency}, address=sys.argv[1],
        ).encode(TEXTS, sys.argv[2])
    """
    with client(script, driver.address, gate.getsockname()) as child, gate.accept()[0]:
        child.kill()
        eventually(lambda: driver.model(name)["client_pids"] == [os.getpid()])
    other.offset = 0
    assert len(other.log) == 2
    assert_same(hasty.encode(TEXTS), Encoder().encode(TEXTS))


def test_it_starts_again_after_a_crash(two, gate):
    bulk, other = two()
    worker, answer = psutil.Process(other.pid), in_thread(bulk.encode, TEXTS, gate.getsockname())
    gate.accept()[0].close()
    with gate.accept()[0]:
        kill(worker)
    assert_same(let_through(gate, answer), Encoder().encode(TEXTS))


def reuse(x, memory=np.zeros((100, 3))):  # noqa: B008
    memory[: len(x)] = x
    return memory[: len(x)]


def fail_late(x):
    if (x == 200).any():
        raise ValueError(f"row {np.argmax((x == 200).any(1))} of {len(x)}")
    return x


def bump(x):
    x += 1
    return x if len(x) == 100 else x.sum()


GRID = np.arange(300.0).reshape(100, 3)
SAME = {
    "nested": (lambda x: {"a": (x[1] * 2, None), "b": x[0]}, (TEXTS, GRID), True),
    "texts": (lambda x: np.array([text.upper() for text in x]), np.array(TEXTS), True),
    "pairs": (lambda x: [b + a for a, b in x], [(text, "q") for text in TEXTS], True),
    "reused": (reuse, GRID, True),
    "each against each": (lambda x: x @ x.T, GRID, False),
    "sum": (lambda x: x.sum(0), GRID, False),
    "two labels": (lambda x: [x.min(), x.max()], GRID, False),
    "padded": (lambda x: np.zeros((len(x), max(map(len, x)))), TEXTS, False),
    "writes": (bump, GRID, False),
}


@pytest.mark.parametrize("case", SAME)
def test_the_result_is_that_of_the_whole_call(two, case):
    function, given, is_in_pieces = SAME[case]
    model = two(args=[function])[0]
    assert_same(model.run(given), function(given.copy() if case == "writes" else given))
    assert len(model.batches) > 2 or not is_in_pieces


def test_the_error_is_that_of_the_whole_call(two):
    with pytest.raises(ValueError, match="row 66 of 100"):
        (model := two(args=[fail_late])[0]).run(GRID)
    assert_same(model.run(GRID[:60]), GRID[:60])


@pytest.mark.parametrize("function", [bump, lambda x: x.__iadd__(1)])
def test_shared_rows_are_written_once(two, function):
    (shared := nnburst.empty(GRID.shape, GRID.dtype))[...] = GRID
    assert_same(two(args=[function])[0].run(shared), GRID + 1)
    assert (shared == GRID + 1).all()


@pytest.mark.parametrize("index", [range(100), range(200, 100, -1), [1] * 100])
def test_a_table_keeps_its_labels(two, index):
    pandas = need_module("pandas")

    def function(frame):
        return frame.assign(n=frame["text"].str.len()), pandas.Series(frame["text"].tolist())

    frame, model = pandas.DataFrame({"text": TEXTS}, index), two(args=[function])[0]
    assert_same(model.run(frame), function(frame))
    assert len(model.batches) > 2


@pytest.mark.slow
def test_tensors(two):
    torch = need_module("torch")
    given = TEXTS, torch.tensor(GRID), torch.tensor(GRID).bfloat16()
    assert_same(two(args=[lambda x: x[::-1]])[0].run(given), given[::-1])


@pytest.mark.parametrize("keywords", [{}, {"concurrency": 3}, {"replicas": 2}], ids=str)
def test_several_at_once_among_queries(two, keywords):
    bulk, other = two(**keywords)
    work = [TEXTS[n:] for n in range(3)] + [[text] for text in TEXTS[:20]]
    answers = [in_thread(partial((bulk, other)[n % 2].encode, w)) for n, w in enumerate(work)]
    assert_same([a.result(PATIENCE) for a in answers], list(map(Encoder().encode, work)))
