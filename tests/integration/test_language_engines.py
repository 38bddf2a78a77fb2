"""How a language model is built, and what happens when its readers or its engine fail."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import nnburst
from tests.support import language_models
from tests.support.drivers import client, kill, run_client
from tests.support.language_models import (
    can_batch,
    faulting_once,
    own_ids,
    own_text,
    skip_without,
    tiny,
    watched,
)
from tests.support.needs import need_hub_model, need_module
from tests.support.waiting import eventually, in_thread

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

ENDLESS = {"max_new_tokens": 4000}


@pytest.fixture(scope="module", autouse=True)
def torch():
    need_module("transformers")
    return need_module("torch")


@pytest.fixture
def language_model(driver, cleanup, name):
    def make(model, **keywords):
        keywords = {"address": driver.address, "name": name, "call_timeout": 60} | keywords
        return cleanup.enter_context(nnburst.language_model(model, **keywords))

    return make


class Watched:
    def __init__(self, folder, address):
        self.folder = Path(folder)
        self.keywords = {"args": [str(folder)], "name": "watched", "cache_tokens": 4096}
        self.keywords["address"] = address
        self.expected = own_ids(tiny()[0], [5, 6], 3)

    def share(self, **keywords):
        return nnburst.language_model(watched, **self.keywords, **keywords)

    def steps(self):
        return list(map(int, (self.folder / "steps").read_text().split()))

    def await_steps(self, count=2):
        before = len(self.steps())
        eventually(lambda: len(self.steps()) >= before + count)

    def assert_is_free(self):
        """A request gets its answer at once, and has the last step to itself."""
        before = len(self.steps())
        assert self.lm.generate([5, 6], max_new_tokens=3) == self.expected
        assert self.steps()[-1] == 1 and len(self.steps()) - before < 10


@pytest.fixture(scope="module")
def shared_watched(driver, tmp_path_factory):
    found = Watched(tmp_path_factory.mktemp("watched"), driver.address)
    with found.share(call_timeout=60) as found.lm:
        yield found


@pytest.fixture
def slow(shared_watched):
    (shared_watched.folder / "slow").touch()
    yield shared_watched
    (shared_watched.folder / "slow").unlink(missing_ok=True)


def test_a_request_joins_a_running_batch_and_pieces_come_as_they_are_made(slow):
    first = slow.lm.stream("the cat", **ENDLESS)
    assert own_text(*tiny(), "the cat", 40).startswith(next(first) + next(first))
    second = in_thread(slow.lm.generate, [5, 6], max_new_tokens=3)
    if can_batch():
        assert second.result() == slow.expected and slow.steps().count(2) >= 2
    else:
        slow.await_steps(9)
        assert not second.done()
    first.close()
    assert second.result() == slow.expected


@pytest.mark.parametrize("way", ["close", "drop", "stop text"])
def test_a_stream_that_ends_early_frees_its_place(slow, way):
    stop = own_text(*tiny(), "the cat", 4)[2:] if way == "stop text" else None
    stream = slow.lm.stream("the cat", stop=stop, **ENDLESS)
    next(stream)
    if way == "close":
        stream.close()
    elif way == "drop":
        del stream
    else:
        list(stream)
    slow.assert_is_free()


def test_a_call_that_times_out_frees_its_place(slow):
    with slow.share(call_timeout=0.5) as lm:
        with pytest.raises(nnburst.MissedDeadlineError):
            lm.generate([5], **ENDLESS)
        slow.assert_is_free()


@pytest.mark.parametrize("method", ["generate", "stream"])
def test_a_cancelled_task_frees_its_place(slow, method):
    async def read():
        async for _ in await getattr(slow.lm, method).run_async([5], **ENDLESS):
            pass

    async def main():
        task = asyncio.create_task(read())
        await asyncio.to_thread(slow.await_steps)
        task.cancel()
        await asyncio.wait([task])
        await asyncio.to_thread(slow.assert_is_free)

    asyncio.run(main())


@pytest.mark.parametrize("call", ["lm.generate([5], **N)", "next(kept := lm.stream([5], **N))"])
def test_a_killed_reader_frees_its_place(slow, call):
    script = f"""
        from tests.support.language_models import watched
        lm, N = nnburst.language_model(watched, **{slow.keywords}), {ENDLESS}
        {call}
        input()
    """
    with client(script):
        slow.await_steps()
    slow.assert_is_free()


def test_readers_that_leave_a_full_cache_do_not_shut_others_out(language_model, folder):
    lm = language_model(watched, args=[str(folder)], cache_tokens=400)
    (folder / "slow").touch()
    # The engine sets one of these aside when they have grown, and then admits nobody.
    streams = [lm.stream([5] * 156, max_new_tokens=200) for _ in range(1 + 2 * can_batch())]
    with ThreadPoolExecutor() as threads:
        list(threads.map(next, streams))
    assert len([next(streams[0]) for _ in range(20)]) == 20
    streams.clear()
    assert lm.generate([5, 6], max_new_tokens=3) == own_ids(tiny()[0], [5, 6], 3)


@pytest.mark.parametrize("fault", ["error", "exit"])
def test_nobody_hangs_if_the_engine_fails(slow, fault):
    next(stream := slow.lm.stream([5], **ENDLESS))
    waiting = in_thread(slow.lm.generate, [6], **ENDLESS)
    (slow.folder / "order").write_text(fault)
    (slow.folder / "order").rename(slow.folder / "raise")
    try:
        for read in lambda: list(stream), waiting.result, lambda: slow.lm.generate([7]):
            said = "as told" if fault == "error" else "the engine failed"
            with pytest.raises(nnburst.GeneralFailureError, match=said):
                read()
    finally:
        (slow.folder / "raise").unlink()
    slow.assert_is_free()


def test_after_a_crash_streams_raise_and_requests_work(slow, driver):
    next(stream := slow.lm.stream([5], **ENDLESS))
    kill(driver.worker("watched"))
    with pytest.raises(nnburst.StateLostError):
        list(stream)
    assert slow.lm.generate([5, 6], max_new_tokens=3) == slow.expected


def test_a_cuda_error_that_lasts_brings_a_new_worker(language_model, driver, name, folder):
    skip_without("cuda")
    lm = language_model(faulting_once, args=[str(folder / "order")], device="cuda")
    (folder / "order").touch()
    prompt = [5, 6] * 50  # No graph has this size yet.
    assert lm.generate(prompt, max_new_tokens=3) == own_ids(tiny()[0], prompt, 3)
    assert driver.model(name)["restarts"] == 1


WINDOWS = {"sliding_window": 16, "attention_bias": True, "num_hidden_layers": 3}
WINDOWS["layer_types"] = ["sliding_attention", "sliding_attention", "full_attention"]


@pytest.mark.parametrize(
    ("factory", "kwargs", "reason"),
    [
        ("tiny", {"kind": "gemma3_text", "config": WINDOWS, "eos_token_id": [1, 20]}, ""),
        ("tiny", {"kind": "mixtral"}, ""),
        ("tiny", {"kind": "bloom"}, "cannot batch BloomForCausalLM"),
        ("tiny", {"repetition_penalty": 1.5}, "generation_config sets repetition_penalty"),
        ("blind_to_its_batch", {}, "its answer in a batch differs"),
    ]
    if can_batch()
    else [("tiny", {"repetition_penalty": 1.5}, "batching needs transformers 5.17")],
)
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_model_batches_or_status_says_why_not(
    language_model, driver, name, factory, kwargs, reason, device
):
    skip_without(device)
    settings = {"kwargs": kwargs, "cache_tokens": 300, "device": device}
    lm = language_model(f"{language_models.__name__}:{factory}", **settings)
    said = driver.model(name)["unbatched_reason"]
    assert reason in said if reason else not said
    model, _ = getattr(language_models, factory)(**kwargs)
    prompts = [[5, 6, 7], [8] * 40, list(range(3, 30)) * 10]
    with ThreadPoolExecutor() as threads:
        answers = list(threads.map(lambda ids: lm.generate(ids, max_new_tokens=30), prompts))
    assert answers == [own_ids(model, prompt, 30) for prompt in prompts]
    assert lm.generate([5, 6, 7], max_new_tokens=30, temperature=9) != answers[0]


def test_a_folder_is_loaded_by_the_worker_alone(driver, folder, torch):
    model, tokenizer = tiny(config={"max_position_embeddings": 10**6})
    for part in model, tokenizer:
        part.save_pretrained(folder / "tiny")
    script = """
        import pathlib
        os.chdir(sys.argv[1])
        keywords = {"address": sys.argv[2]}
        lm = nnburst.language_model("tiny", **keywords)
        same = nnburst.language_model(pathlib.Path("tiny"), **keywords)
        print(same.max_tokens, repr(lm.generate("the cat", max_new_tokens=9)))
        assert not {"torch", "transformers"} & set(sys.modules)
        from nnburst.cli.control import read_status
        names = [row["name"] for row in read_status(sys.argv[2].removeprefix("unix:"))["models"]]
        assert names.count("language_model:tiny") == 1
    """
    cache = 32768 if torch.cuda.is_available() else 8192
    expected = f"{cache if can_batch() else 10**6} {own_text(model, tokenizer, 'the cat', 9)!r}\n"
    assert run_client(script, folder, driver.address) == expected


def test_dtype_applies_to_a_factorys_model_which_needs_no_tokenizer(language_model, torch):
    def factory():
        def check(_, inputs, output):
            assert output.dtype == torch.bfloat16

        model, _ = tiny()
        model.lm_head.register_forward_hook(check)
        return model, None

    lm = language_model(factory, dtype=torch.bfloat16)
    assert lm.generate([5, 6], max_new_tokens=1) == own_ids(tiny()[0].bfloat16(), [5, 6], 1)
    with pytest.raises(nnburst.InvalidArgumentError, match="has no tokenizer"):
        lm.generate("the cat")


@pytest.mark.parametrize(
    ("model", "keywords", "said"),
    [
        (5, {}, "a name, a folder or a factory"),
        ("__main__:absent", {}, "absent"),
        (tiny, {"cache_tokens": "1G"}, "cache_tokens must"),
        (tiny, {"batched": ["generate"]}, "batches by itself"),
        (tiny, {"replicas": 0}, "replicas must"),
        (dict, {}, "must return a model and its tokenizer"),
        *[(tiny, {"cache_tokens": 10**12}, "cache_tokens=10+ does not fit")] * can_batch(),
    ],
)
def test_bad_arguments_are_refused(language_model, model, keywords, said):
    with pytest.raises(nnburst.InvalidArgumentError, match=said):
        language_model(model, **keywords)


@pytest.mark.parametrize("model", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_real_models(language_model, driver, name, torch, model):
    need_hub_model(model)
    from transformers import AutoModelForCausalLM, AutoTokenizer

    lm = language_model(model, device="cpu")
    assert bool(driver.model(name)["unbatched_reason"]) != can_batch()
    own = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(model)
    prompts = ["The capital of France is", "🙂🙂🙂🙂", "日本語の日本語の"]
    prompts += [[{"role": "user", "content": "Hello"}]] * bool(tokenizer.chat_template)
    with ThreadPoolExecutor() as threads:
        answers = list(threads.map(lambda p: "".join(lm.stream(p, max_new_tokens=12)), prompts))
    assert answers == [own_text(own, tokenizer, prompt, 12) for prompt in prompts]
