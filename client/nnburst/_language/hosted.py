"""A language model as an ordinary shared object, with `concurrency` and `stateful=False`.

Its methods are plain, so that callers need no event loop. Each checks its request on a thread, and
returns a coroutine or an async generator, which the worker runs on its loop. The worker cancels or
closes that when the caller leaves, and the `with` block then takes the request out of the engine.
"""

from collections.abc import AsyncIterator, Coroutine
from typing import Any

import nnburst

from .choosing import Engine, choose_engine
from .loading import load_model
from .requests import Request, RequestReader
from .text import TextDecoder


class LanguageModel:
    def __init__(self, engine: Engine, model: Any, tokenizer: Any) -> None:
        self.max_tokens = engine.max_tokens
        """The most tokens that a prompt and its answer may have together."""
        self._engine, self._tokenizer = engine, tokenizer
        self._reader = RequestReader(model, tokenizer, engine.max_tokens)

    def generate(self, prompt: Any, **settings: Any) -> Coroutine[Any, Any, str | list[int]]:
        """Returns the new text, or the new ids for a prompt of ids."""
        return self._whole(self._reader.read(prompt, settings))

    def stream(self, prompt: Any, **settings: Any) -> AsyncIterator[Any]:
        """Yields what `generate` returns, in pieces of text or one id at a time."""
        return self._pieces(self._reader.read(prompt, settings), is_streamed=True)

    async def _whole(self, request: Request) -> str | list[int]:
        pieces = [piece async for piece in self._pieces(request, is_streamed=bool(request.stop))]
        return "".join(pieces) if request.wants_text else pieces

    async def _pieces(self, request: Request, is_streamed: bool) -> AsyncIterator[Any]:
        if not request.wants_text:
            with self._engine.running(request, is_streamed) as answer:
                while tokens := await answer.new_tokens():
                    for token in tokens:
                        yield token
            return
        decoder = TextDecoder(self._tokenizer, request.ids, request.stop)
        with self._engine.running(request, is_streamed) as answer:
            while decoder.add(await answer.new_tokens()):
                if text := decoder.take():
                    yield text
        if text := decoder.take():
            yield text


async def load(*source: Any, cache_tokens: int | None, **placement: Any) -> LanguageModel:
    model, tokenizer = await load_model(*source, **placement)
    engine, unbatched_reason = await choose_engine(model, tokenizer, cache_tokens)
    if unbatched_reason:
        nnburst.report_unbatched(unbatched_reason)
    return LanguageModel(engine, model, tokenizer)
