"""What a language model answers, and what it refuses. With transformers 4 it never batches."""

import asyncio
import pickle
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import nnburst
from tests.support.drivers import cpu_seconds, run_client
from tests.support.language_models import can_batch, own_ids, own_text, reciting, skip_without, tiny
from tests.support.needs import need_module
from tests.support.waiting import eventually

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

CACHE = 400
# A request's settings must win over these.
SAMPLING = {"do_sample": True, "temperature": 5.0, "top_k": 4}
POEM = "the café is far 🙂🙂 and a cat sat €€ on the mat"
CHAT = [{"role": "user", "content": "the cat sat"}]


@pytest.fixture(scope="module", autouse=True)
def torch():
    need_module("transformers")
    return need_module("torch")


@pytest.fixture(scope="module", params=["cpu", "cuda"])
def device(request):
    skip_without(request.param)
    return request.param


@pytest.fixture(scope="module")
def own():
    return tiny(**SAMPLING)


@pytest.fixture(scope="module")
def lm(driver, device):
    settings = {"cache_tokens": CACHE, "device": device, "name": device, "call_timeout": 60}
    with nnburst.language_model(tiny, kwargs=SAMPLING, address=driver.address, **settings) as lm:
        assert bool(driver.model(device)["unbatched_reason"]) != can_batch()
        yield lm


@pytest.fixture(scope="module")
def poet(driver):
    with nnburst.language_model(reciting, args=[POEM], address=driver.address) as lm:
        yield lm


def random_prompts(count, longest):
    random = np.random.default_rng(count)
    return [random.integers(2, 45, random.integers(1, longest)).tolist() for _ in range(count)]


@pytest.mark.parametrize("prompt", ["the cat", "a", "é€ dog 🙂", CHAT])
def test_text_and_messages_get_the_models_own_text(lm, own, prompt):
    expected = own_text(*own, prompt, 30)
    assert len(expected) > 30 and lm.generate(prompt, max_new_tokens=30) == expected
    pieces = list(lm.stream(prompt, max_new_tokens=30))
    assert "".join(pieces) == expected and all(pieces)


def test_ids_get_ids(lm, own, torch):
    expected = own_ids(own[0], [5, 6, 7], 20)
    for prompt in [5, 6, 7], (5, 6, 7), np.array([5, 6, 7]), torch.tensor([5, 6, 7]):
        assert lm.generate(prompt, max_new_tokens=20) == expected
    assert list(lm.stream([5, 6, 7], max_new_tokens=np.int64(20), stop=None)) == expected


def test_an_answer_has_256_tokens_by_default_or_what_fits(lm, own):
    assert lm.max_tokens == CACHE and len(lm.generate([5])) == 256
    assert lm.generate([5, 6] * 190) == own_ids(own[0], [5, 6] * 190, CACHE - 380)


def test_asyncio(lm, own):
    async def ask():
        whole = await lm.generate.run_async("the cat", max_new_tokens=9)
        streams = lm.stream, lm.stream.run_async
        first, second = (method("the cat", max_new_tokens=9) for method in streams)
        return [whole, *["".join([p async for p in stream]) for stream in (first, await second)]]

    assert asyncio.run(ask()) == [own_text(*own, "the cat", 9)] * 3


def test_a_pickled_proxy_and_a_forked_child_need_no_engine(lm, own, folder):
    (folder / "lm").write_bytes(pickle.dumps(lm))
    script = """
        import pickle, pathlib
        lm = pickle.loads(pathlib.Path(sys.argv[1]).read_bytes())
        print(lm.generate([5], max_new_tokens=4))
        if not os.fork():
            print(list(lm.stream([5], max_new_tokens=4)))
            os._exit(0)
        os.wait()
        assert not {"torch", "transformers"} & set(sys.modules)
    """
    assert run_client(script, folder / "lm") == f"{own_ids(own[0], [5], 4)}\n" * 2


def test_greedy_answers_are_exact_beside_sampled_bad_and_abandoned_requests(lm, own):
    """Together they need many times the cache, so the engine must set some aside."""
    prompts = random_prompts(48, longest=200)

    def ask(number):
        prompt = prompts[number]
        if number % 4 == 0:
            settings = {"temperature": 1 + number / 10, "top_p": 0.95, "top_k": number}
            assert len(lm.generate(prompt, max_new_tokens=50, **settings)) == 50
        elif number % 4 == 1:
            next(lm.stream(prompt, max_new_tokens=200))
            with pytest.raises(nnburst.InvalidArgumentError):
                lm.generate([*prompt, 10**6])
        return list((lm.stream if number % 2 else lm.generate)(prompt, max_new_tokens=70))

    with ThreadPoolExecutor(24) as threads:
        answers = list(threads.map(ask, range(48)))
    assert answers == [own_ids(own[0], prompt, 70) for prompt in prompts]


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 2, "top_k": 0},
        {"temperature": 0.5, "top_k": 10**12},
        {"temperature": 3.0},
        {"temperature": 1.5, "top_k": 9, "top_p": 0.7},
    ],
)
def test_samples_have_the_models_own_distribution(lm, own, torch, settings):
    reference = settings | {"temperature": float(settings["temperature"]), "do_sample": True}
    keywords = {"max_new_tokens": 1, "output_scores": True, "return_dict_in_generate": True}
    [scores] = own[0].generate(torch.tensor([[5, 6]]), **reference, **keywords).scores
    expected = scores[0].softmax(0).numpy()
    with ThreadPoolExecutor(16) as threads:
        drawn = threads.map(lambda _: lm.generate([5, 6], max_new_tokens=1, **settings), range(600))
        counts = Counter(token for [token] in drawn)
    found = np.array([counts[token] for token in range(len(expected))]) / 600
    assert not found[expected == 0].any()
    # In order of probability, a wrong temperature shows as a drift. Chance gives 0.11 once in 1e6.
    assert np.abs(np.cumsum((found - expected)[expected.argsort()])).max() < 0.11


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0, "top_p": 0.5},
        {"temperature": 1e-300},
        {"temperature": 1e-19},
        {"temperature": 9, "top_k": 1},
        {"temperature": 9, "top_p": 0},
    ],
)
def test_sampling_that_leaves_one_choice_is_greedy(lm, own, settings):
    assert lm.generate([5, 6], max_new_tokens=20, **settings) == own_ids(own[0], [5, 6], 20)


@pytest.mark.parametrize(
    ("prompt", "settings", "said"),
    [
        ("a", {"repetition_penalty": 1.2, "seed": 1}, "cannot honour repetition_penalty, seed"),
        ("", {}, "empty"),
        ([], {}, "empty"),
        ([5, -1], {}, "the id -1"),
        ([10**30], {}, "the id 1000"),
        ([1.5], {}, "a prompt is"),
        ([True], {}, "a prompt is"),
        ([[5]], {}, "a prompt is"),
        (["a", "b"], {}, "one text"),
        (b"a", {}, "a prompt is"),
        ([{"role": "user"}], {}, "a role and a content"),
        ("\ud800", {}, "the tokenizer refuses"),
        ([5] * CACHE, {}, f"exceed cache_tokens, {CACHE}"),
        ([5], {"max_new_tokens": CACHE}, f"exceed cache_tokens, {CACHE}"),
        ([5], {"stop": "a"}, "stop needs a prompt of text"),
        *[("a", {"max_new_tokens": bad}, "max_new_tokens must") for bad in (0, 1.5, "1", True)],
        *[("a", {"temperature": bad}, "temperature must") for bad in (np.nan, np.inf, -1, "1")],
        *[("a", {"temperature": 1, "top_p": bad}, "top_p must") for bad in (np.nan, 1.1, -1)],
        *[("a", {"temperature": 1, "top_k": bad}, "top_k must") for bad in (-1, 0.5)],
        *[("a", {"stop": bad}, "stop must") for bad in ("", [""], [5], 5)],
        ("a", {"top_p": 0.5}, "top_p has no effect without a temperature"),
    ],
)
def test_a_bad_request_is_refused_by_name(lm, prompt, settings, said):
    for method in lm.generate, lm.stream:
        with pytest.raises(nnburst.InvalidArgumentError, match=said):
            method(prompt, **settings)


def test_requests_leave_no_memory_and_no_work_behind(lm, driver, device):
    worker = driver.worker(device)

    def ask(_):
        next(lm.stream([6] * 300, max_new_tokens=50))
        lm.generate("the cat " * 150, max_new_tokens=1)

    def megabytes_after(count):
        with ThreadPoolExecutor(2) as threads:
            list(threads.map(ask, range(count)))
        return worker.memory_info().rss / 1e6

    before = megabytes_after(100)
    assert megabytes_after(300) < before + 3

    def is_idle():
        before = cpu_seconds(worker.pid)
        time.sleep(1)
        return cpu_seconds(worker.pid) - before < 0.001

    eventually(is_idle)


def test_an_answer_keeps_its_first_space_and_ends_with_the_models_end(poet):
    assert poet.generate("the") == POEM.removeprefix("the")
    model, tokenizer = reciting(POEM)
    assert poet.generate([3]) == own_ids(model, [3], 99) == [*tokenizer(POEM).input_ids[1:], 1]


def test_the_models_positions_are_a_limit(poet):
    with pytest.raises(nnburst.InvalidArgumentError, match="the model's positions, 4096"):
        poet.generate([5] * 4090, max_new_tokens=7)
    assert poet.generate([5] * 4090, max_new_tokens=6) == [0] * 6


@pytest.mark.parametrize(
    "stop", ["a cat", "at s", "🙂🙂", "€ on", " caf", ["mat", "far"], "cat sang", "matter", "the c"]
)
def test_a_stop_text_ends_the_answer_and_is_left_out(poet, stop):
    expected = POEM.removeprefix("the")
    for text in [stop] if isinstance(stop, str) else stop:
        expected = expected.partition(text)[0]
    assert poet.generate("the", stop=stop) == "".join(poet.stream("the", stop=stop)) == expected


@pytest.mark.parametrize("stop", [(), ["cat sang", "🙂 and a dog"], ["a cat sat €€"]])
def test_pieces_are_whole_characters_however_the_tokens_arrive(stop):
    from nnburst._language.text import TextDecoder

    tokenizer = reciting(POEM)[1]
    first, *ids = tokenizer(POEM).input_ids
    expected = POEM.removeprefix("the").partition(stop[-1] if stop else "\0")[0]
    for size in 1, 2, 3, 7:
        decoder, pieces = TextDecoder(tokenizer, [first], stop), []
        chunks = (ids[start : start + size] for start in range(0, 999, size))
        while decoder.add(next(chunks)):
            pieces.append(decoder.take())
        assert "".join(pieces) + decoder.take() == expected
        assert len(list(filter(None, pieces))) >= 8 // size


def test_an_answer_may_end_within_a_character(poet):
    tokenizer = reciting(POEM)[1]
    count = len(tokenizer("the café").input_ids) - 2
    for method in poet.generate, poet.stream:
        assert "".join(method("the", max_new_tokens=count)) == " caf\N{REPLACEMENT CHARACTER}"
