"""The engine for a model that cannot be batched: `model.generate`, one request at a time."""

import asyncio
import os
import queue
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from .requests import Answer, Request, positions_of


def generate(model: Any, request: Request, **keywords: Any) -> Any:
    """Calls `model.generate`. The request decides how tokens are chosen, and not the model."""
    ids = torch.tensor([request.ids], device=model.device)
    return model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=request.max_new_tokens,
        do_sample=bool(request.sampling),
        num_beams=1,
        num_return_sequences=1,
        **request.sampling,
        **keywords,
    )


class SerialEngine:
    def __init__(self, model: Any, tokenizer: Any, cache_tokens: int | None) -> None:
        self.max_tokens = min(positions_of(model) or sys.maxsize, cache_tokens or sys.maxsize)
        self._model = model
        self._keywords = {"tokenizer": tokenizer} if model.generation_config.stop_strings else {}
        self._loop = asyncio.get_running_loop()
        self._waiting: queue.SimpleQueue[tuple[Request, Answer, threading.Event]]
        self._waiting = queue.SimpleQueue()
        threading.Thread(target=self._serve, daemon=True).start()

    @contextmanager
    def running(self, request: Request, is_streamed: bool) -> Iterator[Answer]:
        answer, has_left = Answer(), threading.Event()
        self._waiting.put((request, answer, has_left))
        try:
            yield answer
        finally:
            has_left.set()

    def _serve(self) -> None:
        while True:
            self._run(*self._waiting.get())

    def _run(self, request: Request, answer: Answer, has_left: threading.Event) -> None:
        tokens: list[int] = []

        def after_each_step(ids: Any, *_: Any, **__: Any) -> Any:
            nonlocal tokens
            tokens = ids[0, len(request.ids) :].tolist()
            self._loop.call_soon_threadsafe(answer.update, tokens, False)
            return torch.tensor([has_left.is_set()], device=ids.device)

        try:
            if not has_left.is_set():
                criteria = [after_each_step]
                generate(self._model, request, stopping_criteria=criteria, **self._keywords)
        except BaseException as error:
            traceback.print_exc()
            exit_if_the_gpu_is_lost(self._model)
            self._loop.call_soon_threadsafe(answer.fail, repr(error))
        else:
            self._loop.call_soon_threadsafe(answer.update, tokens, True)


def exit_if_the_gpu_is_lost(model: Any) -> None:
    """Some CUDA errors last as long as the process. The driver then builds the model again."""
    try:
        if model.device.type == "cuda":
            torch.cuda.synchronize(model.device)
    except RuntimeError:
        traceback.print_exc()
        os._exit(1)
