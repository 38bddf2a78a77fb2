"""Reads and writes large JSON in other processes, since Python's codec holds the GIL throughout.

The daemon starts them when it first needs them. Each runs this module.
"""

import gc
import io
import os
import pickle
import queue
import select
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from nnburst_shared.contract import errors
from nnburst_shared.contract.errors import MissedDeadlineError, ResourceExhaustedError, os_errors

from . import open_inference_pb2 as pb
from . import rest_messages
from .requesters import Requester

# Either takes about 10 ms.
_LARGE_JSON_BYTES = 256 << 10
_LARGE_OUTPUT_BYTES = 64 << 10
_PROCESSES = 2
_IDLE_SECONDS = 600


class _Process:
    def __init__(self) -> None:
        with os_errors("cannot start a process for large JSON", ResourceExhaustedError):
            near, far = socket.socketpair()
            with near, far:
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-m", __name__],
                    stdin=far.fileno(),
                    env={"OPENBLAS_NUM_THREADS": "1", **os.environ},
                    process_group=0,  # A terminal's Ctrl-C is for the daemon to handle.
                )
                self._pipe = near.makefile("rwb")

    def ask(self, *job: object) -> Any:
        """Returns None if the process has gone."""
        with suppress(EOFError, OSError, pickle.UnpicklingError):
            _send(self._pipe, job)
            return pickle.load(self._pipe)
        with suppress(OSError):
            self._pipe.close()
        self._process.kill()
        self._process.wait()
        return None


class JsonCodec:
    """Does what `rest_messages` does."""

    def __init__(self) -> None:
        self._free: queue.LifoQueue[_Process | None] = queue.LifoQueue()
        for _ in range(_PROCESSES):
            self._free.put(None)

    def decode_request(
        self, body: bytes, json_length: int, caller: Requester
    ) -> pb.ModelInferRequest:
        if json_length <= _LARGE_JSON_BYTES:
            return rest_messages.decode_request(body, json_length)
        return pb.ModelInferRequest.FromString(self._run(caller, "decode", body, json_length))

    def encode_response(
        self, response: pb.ModelInferResponse, prefers_binary: bool, caller: Requester
    ) -> tuple[bytes, list[bytes]]:
        if rest_messages.bytes_for_json(response, prefers_binary) <= _LARGE_OUTPUT_BYTES:
            return rest_messages.encode_response(response, prefers_binary)
        text, binary = self._run(caller, "encode", response.SerializeToString(), prefers_binary)
        return text, binary

    def _run(self, caller: Requester, *job: object) -> Any:
        process, answer = self._free.get(), None
        try:
            if not caller.is_active():
                answer = MissedDeadlineError("the request was cancelled")
            elif not process or (answer := process.ask(*job)) is None:  # An idle one ends.
                answer = (process := _Process()).ask(*job)
        finally:
            self._free.put(None if answer is None else process)
        if answer is None:
            raise ResourceExhaustedError(
                "the process for large JSON has died, perhaps for lack of memory; use binary data"
            )
        if isinstance(answer, Exception):
            raise answer
        return answer


def _send(pipe: io.BufferedRWPair, message: object) -> None:
    pickle.dump(message, pipe, pickle.HIGHEST_PROTOCOL)
    pipe.flush()


def _decode(body: bytes, json_length: int) -> bytes:
    return rest_messages.decode_request(body, json_length).SerializeToString()


def _encode(response: bytes, prefers_binary: bool) -> tuple[bytes, list[bytes]]:
    return rest_messages.encode_response(pb.ModelInferResponse.FromString(response), prefers_binary)


def _answer(job: str, *arguments: object) -> object:
    jobs: dict[str, Callable[..., object]] = {"decode": _decode, "encode": _encode}
    try:
        return jobs[job](*arguments)
    except Exception as exception:
        return errors.from_exception(exception).with_traceback(None)


def _serve() -> None:
    gc.freeze()
    gc.disable()  # Collections would double the time that nested arrays take.
    with socket.socket(fileno=0) as daemon, suppress(EOFError, OSError, pickle.UnpicklingError):
        pipe = daemon.makefile("rwb")
        while select.select([daemon], [], [], _IDLE_SECONDS)[0]:
            _send(pipe, _answer(*pickle.load(pipe)))
            gc.collect()


if __name__ == "__main__":
    _serve()
