"""A request and its answer. All is checked here, since an error in the engine fails its batch."""

import asyncio
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any, NamedTuple

from nnburst import GeneralFailureError, InvalidArgumentError

_SETTINGS = "max_new_tokens", "temperature", "top_p", "top_k", "stop"
_DEFAULT_NEW_TOKENS = 256  # As in transformers' pipeline.
_DEFAULT_TOP_K = 50  # As in `model.generate`.
_TEMPERATURES = 1e-20, 1e20  # Scores that are divided by these stay within float32.


class Request(NamedTuple):
    ids: list[int]
    max_new_tokens: int
    sampling: Mapping[str, Any] = {}
    """Temperature, top_k and top_p. It is empty for a greedy request."""
    stop: tuple[str, ...] = ()
    wants_text: bool = False


class Answer:
    """The tokens that an engine has made so far. Use it only on the event loop."""

    def __init__(self) -> None:
        self.has_ended = False
        self._tokens: list[int] = []
        self._taken = 0
        self._error: str | None = None
        self._changed = asyncio.Event()

    def update(self, tokens: list[int], has_ended: bool) -> None:
        self._tokens, self.has_ended = tokens, has_ended
        self._changed.set()

    def fail(self, error: str) -> None:
        if not self.has_ended:
            self._error = error
            self.update(self._tokens, has_ended=True)

    async def new_tokens(self) -> list[int]:
        """Waits for some. There are none at the end."""
        while self._taken >= len(self._tokens) and not self.has_ended:
            self._changed.clear()
            await self._changed.wait()
        tokens = self._tokens[self._taken :]
        if not tokens and self._error is not None:
            raise GeneralFailureError(f"the engine failed: {self._error}")
        self._taken += len(tokens)
        return tokens


class RequestReader:
    def __init__(self, model: Any, tokenizer: Any, max_tokens: int) -> None:
        self._tokenizer, self._max_tokens = tokenizer, max_tokens
        self._defaults = model.generation_config
        self._vocabulary: int = model.get_input_embeddings().num_embeddings
        cause = "the model's positions" if max_tokens == positions_of(model) else "cache_tokens"
        self._limit = f"{cause}, {max_tokens}"

    def read(self, prompt: Any, settings: Mapping[str, Any]) -> Request:
        if unknown := [name for name in settings if name not in _SETTINGS]:
            raise InvalidArgumentError(
                f"cannot honour {', '.join(unknown)}; a request takes {', '.join(_SETTINGS)}"
            )
        given = {name: value for name, value in settings.items() if value is not None}
        ids, wants_text = self._read_prompt(prompt)
        stop = _read_stop(given.get("stop", ()))
        if stop and not wants_text:
            raise InvalidArgumentError("stop needs a prompt of text or messages, not of ids")
        count = self._read_count(len(ids), given.get("max_new_tokens"))
        return Request(ids, count, self._read_sampling(given), stop, wants_text)

    def _read_prompt(self, prompt: Any) -> tuple[list[int], bool]:
        prompt = prompt.tolist() if hasattr(prompt, "tolist") else prompt
        is_list = isinstance(prompt, list | tuple)
        if is_list and all(_is_a(Integral, item) for item in prompt):
            ids, wants_text = list(map(int, prompt)), False
        elif isinstance(prompt, str) or (is_list and all(map(_is_message, prompt))):
            ids, wants_text = self._encode(prompt) if prompt else [], True
        else:
            raise InvalidArgumentError(
                "a prompt is one text, a list of messages that each have a role and a content, "
                f"or a list of token ids, not {prompt!r:.200}"
            )
        if not ids:
            raise InvalidArgumentError("the prompt is empty")
        if strays := [token for token in ids if not 0 <= token < self._vocabulary]:
            raise InvalidArgumentError(
                f"the prompt has the id {strays[0]}, but ids are 0 to {self._vocabulary - 1}"
            )
        return ids, wants_text

    def _encode(self, prompt: Any) -> list[int]:
        if self._tokenizer is None:
            raise InvalidArgumentError("the model has no tokenizer, so a prompt must be token ids")
        try:
            if isinstance(prompt, str):
                return list(self._tokenizer(prompt)["input_ids"])
            encoded = self._tokenizer.apply_chat_template(
                list(prompt), add_generation_prompt=True, return_dict=True
            )
            return list(encoded["input_ids"])
        except Exception as error:
            raise InvalidArgumentError(f"the tokenizer refuses the prompt: {error}") from None

    def _read_count(self, length: int, count: Any) -> int:
        room = self._max_tokens - length
        if count is None:
            count = max(1, min(self._defaults.max_new_tokens or _DEFAULT_NEW_TOKENS, room))
        _check("max_new_tokens", count, _is_a(Integral, count) and count > 0, "an int above 0")
        if count > room:
            raise InvalidArgumentError(
                f"a prompt of {length} tokens and max_new_tokens={count} exceed {self._limit}"
            )
        return int(count)

    def _read_sampling(self, given: Mapping[str, Any]) -> dict[str, Any]:
        if "temperature" not in given:
            if names := [name for name in ("top_p", "top_k") if name in given]:
                raise InvalidArgumentError(f"{names[0]} has no effect without a temperature")
            return {}
        defaults, (coldest, hottest) = self._defaults, _TEMPERATURES
        temperature = given["temperature"]
        top_p = given.get("top_p", 1.0 if defaults.top_p is None else defaults.top_p)
        top_k = given.get("top_k", _DEFAULT_TOP_K if defaults.top_k is None else defaults.top_k)
        is_valid = _is_a(Real, temperature) and 0 <= temperature <= hottest
        _check("temperature", temperature, is_valid, f"0 to {hottest}")
        _check("top_p", top_p, _is_a(Real, top_p) and 0 <= top_p <= 1, "0 to 1")
        _check("top_k", top_k, _is_a(Integral, top_k) and top_k >= 0, "an int, or 0 for no limit")
        if temperature < coldest or top_k == 1:
            return {}
        top_k = min(int(top_k) or self._vocabulary, self._vocabulary)
        return {"temperature": float(temperature), "top_k": top_k, "top_p": float(top_p)}


def positions_of(model: Any) -> int | None:
    config = model.config.get_text_config()
    positions: int | None = getattr(config, "max_position_embeddings", None)
    return positions if positions and positions > 0 else None


def _read_stop(stop: Any) -> tuple[str, ...]:
    texts = stop if isinstance(stop, list | tuple) else [stop]
    is_valid = all(isinstance(text, str) and text for text in texts)
    _check("stop", stop, is_valid, "a text that is not empty, or a list of such")
    return tuple(texts)


def _is_message(item: object) -> bool:
    return (
        isinstance(item, Mapping) and "role" in item and ("content" in item or "tool_calls" in item)
    )


def _is_a(kind: type, value: object) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


def _check(name: str, value: object, is_valid: bool, wanted: str) -> None:
    if not is_valid:
        raise InvalidArgumentError(f"{name} must be {wanted}, not {value!r:.200}")
