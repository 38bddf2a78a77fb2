"""Decides whether a model's requests can be batched and still get `model.generate`'s answers."""

import gc
import re
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, TypeAlias

import transformers

from nnburst import InvalidArgumentError

from .requests import Request
from .serial import SerialEngine, generate

if TYPE_CHECKING:
    from .batching import BatchingEngine

Engine: TypeAlias = "BatchingEngine | SerialEngine"
_Trial = tuple[Request, list[Any]]

_OLDEST = 5, 17
_HONOURED = re.compile(
    "do_sample|temperature|top_[kp]|max_(new_tokens|length)|.*(bos|eos|pad|start)_token_id"
    # These change no token once the request has said whether to sample.
    "|num_beams|num_return_sequences|length_penalty|early_stopping|renormalize_logits"
    "|.*cache.*|.*compile.*|.*assistant.*|target_lookbehind|output_.*|return_.*|_.*|.*_version"
)
_LACK_OF_MEMORY = re.compile("MemoryError|out of memory|allocate memory")
_NEUTRAL_AT_ONE = re.compile(".*repetition_penalty|typical_p|guidance_scale|num_beam_groups")


async def choose_engine(model: Any, tokenizer: Any, cache_tokens: int | None) -> tuple[Engine, str]:
    """Also returns the reason, if it runs one request at a time."""
    if not (reason := _known_obstacle(model)):
        trials = _trials(model)
        # Some models cannot be captured, such as those whose experts are chosen on the host.
        for uses_graphs in (True, False) if model.device.type == "cuda" else (False,):
            try:
                return await _tried_engine(model, cache_tokens, uses_graphs, trials), ""
            except Exception as error:
                if cache_tokens and _LACK_OF_MEMORY.search(repr(error)):
                    message = f"cache_tokens={cache_tokens} does not fit: {error}"
                    raise InvalidArgumentError(message) from error
                reason = f"transformers cannot batch {type(model).__name__}: {error!s:.300}"
            gc.collect()  # Frees that engine's cache.
    return SerialEngine(model, tokenizer, cache_tokens), reason


async def _tried_engine(
    model: Any, cache_tokens: int | None, uses_graphs: bool, trials: list[_Trial]
) -> Engine:
    from .batching import BatchingEngine  # An older transformers lacks what it imports.

    with ExitStack() as undo:
        undo.callback(model.set_attn_implementation, model.config._attn_implementation)
        engine = BatchingEngine(model, cache_tokens, uses_graphs)
        undo.callback(engine.close)
        await _compare(engine, trials)
        undo.pop_all()
    return engine


def _known_obstacle(model: Any) -> str:
    version = transformers.__version__
    if tuple(map(int, version.split(".")[:2])) < _OLDEST:
        return f"batching needs transformers {_OLDEST[0]}.{_OLDEST[1]}, and this is {version}"
    if not model.is_backend_compatible():
        return f"transformers cannot batch {type(model).__name__}, which has no paged attention"
    if "longrope" in str(getattr(model.config.get_text_config(), "rope_parameters", "")):
        return "with longrope, the longest request of a batch would change the others' answers"
    if names := _other_settings(model.generation_config):
        return f"the model's generation_config sets {', '.join(names)}, which a batch would ignore"
    return ""


def _other_settings(config: Any) -> list[str]:
    values = {name: getattr(config, name, None) for name in vars(transformers.GenerationConfig())}
    return [
        name
        for name, value in values.items()
        if (value is not None and name.startswith("forced_"))
        or (value and not _HONOURED.fullmatch(name))
        if not (value == 1 and _NEUTRAL_AT_ONE.fullmatch(name))
    ]


def _trials(model: Any) -> list[_Trial]:
    """Short requests, each with the scores that `model.generate` has at each step."""
    vocabulary, trials = model.get_input_embeddings().num_embeddings, []
    for length in 3, 8:
        ids = [(vocabulary // 7 + 31 * length * place) % vocabulary for place in range(length)]
        request = Request(ids, max_new_tokens=3)
        output = generate(model, request, return_dict_in_generate=True, output_logits=True)
        trials.append((request, [scores[0].float() for scores in output.logits]))
    return trials


async def _compare(engine: Engine, trials: list[_Trial]) -> None:
    """The engine takes some models that it gets wrong, so it must show that it agrees."""
    with ExitStack() as stack:
        answers = [stack.enter_context(engine.running(request, False)) for request, _ in trials]
        for answer, (_, steps) in zip(answers, trials, strict=True):
            for token, scores in zip(await answer.new_tokens(), steps, strict=False):
                # Rounding may choose another token that is nearly as good.
                if not scores.max() - scores[token] <= 0.1 * (scores.max() - scores.median()):
                    raise ValueError("its answer in a batch differs from its answer alone")
                if token != scores.argmax():
                    break
