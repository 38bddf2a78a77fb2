"""transformers' continuous batching, where requests join and leave the batch at each token."""

import asyncio
import itertools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .manager import default_cache_tokens, new_manager
from .requests import Answer, Request, positions_of
from .serial import exit_if_the_gpu_is_lost


class BatchingEngine:
    def __init__(self, model: Any, cache_tokens: int | None, uses_graphs: bool) -> None:
        cache_tokens = cache_tokens or default_cache_tokens(model)
        self.max_tokens = min(cache_tokens, positions_of(model) or cache_tokens)
        self._model = model
        self._loop = asyncio.get_running_loop()
        self._answers: dict[str, Answer] = {}
        self._numbers = itertools.count()
        self._watcher: threading.Thread | None = None
        self._manager = manager = new_manager(model, cache_tokens, uses_graphs)
        manager.output_router.deliver = lambda output: self._deliver([output])
        manager.output_router.deliver_batch = self._deliver
        self._has_work = manager.batch_processor.scheduler.has_work

    @contextmanager
    def running(self, request: Request, is_streamed: bool) -> Iterator[Answer]:
        if not self._watcher:
            self._start()
        name = str(next(self._numbers))
        self._answers[name] = answer = Answer()
        try:
            self._manager.add_request(
                request.ids, name, request.max_new_tokens, is_streamed, **request.sampling
            )
            self._has_work.set()
            yield answer
        finally:
            if name in self._answers:
                self._manager.cancel_request(name)
                self._forget(name)

    def close(self) -> None:
        self._manager.stop(block=False, hard_stop=True)
        self._has_work.set()
        if self._watcher:
            self._watcher.join()

    def _start(self) -> None:
        def run() -> None:
            self._manager.start()  # Its thread is a daemon because this one is.
            has_started.set()
            self._manager.join(0)
            exit_if_the_gpu_is_lost(self._model)
            self._loop.call_soon_threadsafe(self._note_end)

        has_started = threading.Event()
        self._watcher = threading.Thread(target=run, daemon=True)
        self._watcher.start()
        has_started.wait()

    def _note_end(self) -> None:
        """The engine's thread has died. The next request starts another."""
        self._watcher = None
        error = self._manager.background_thread_status.fatal_error
        for answer in self._answers.values():
            answer.fail(repr(error) if error else "its thread has ended")

    def _deliver(self, outputs: list[Any]) -> None:
        """Replaces the engine's handlers, which it never drops for a cancelled request."""
        # A dying thread fails its requests early. Their callers would send it new ones.
        if not self._manager.background_thread_status.can_accept_new_requests():
            self._loop.call_soon_threadsafe(self._receive, outputs)

    def _receive(self, outputs: list[Any]) -> None:
        for output in outputs:
            if not (answer := self._answers.get(output.request_id)):
                continue
            if output.error is None:
                answer.update(output.generated_tokens, output.is_finished())
            else:
                answer.fail(output.error)
            if answer.has_ended:
                self._forget(output.request_id)

    def _forget(self, name: str) -> None:
        del self._answers[name]
        if not self._answers:
            self._has_work.clear()
