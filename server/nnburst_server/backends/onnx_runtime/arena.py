"""Has the engine give back the memory that its arena keeps between runs.

The engine shrinks an arena only as a run ends. So this starts a run that is told to terminate
before its first node, and that therefore needs no inputs.

After one batch of 32 by 256 tokens, MiniLM's idle worker has 146 MB with this, and 396 without.
"""

from contextlib import suppress
from ctypes import c_char_p, c_void_p
from typing import Any

import onnxruntime as ort

from . import c_api

_SHRINKING = "memory.enable_memory_arena_shrinkage"
_FATAL_LEVEL = 4
_ARENA_ALLOCATOR = 1


def begin_small(session: int) -> None:
    """An arena never frees its first region, which is as large as the first allocation."""
    memory = c_api.get("CreateCpuMemoryInfo", _ARENA_ALLOCATOR, 0)
    with suppress(c_api.EngineError):  # The session has no arena.
        allocator = c_api.get("CreateAllocator", session, memory)
        c_api.call("AllocatorFree", allocator, c_api.get("AllocatorAlloc", allocator, 1))
        c_api.release("Allocator", allocator)
    c_api.release("MemoryInfo", memory)


def shrink_c_session(session: int, output: str) -> None:
    options, names = c_api.get("CreateRunOptions"), (c_char_p * 1)(output.encode())
    c_api.call("RunOptionsSetRunLogSeverityLevel", options, _FATAL_LEVEL)
    c_api.call("AddRunConfigEntry", options, _SHRINKING.encode(), b"cpu:0")
    c_api.call("RunOptionsSetTerminate", options)
    with suppress(c_api.EngineError):
        c_api.call("Run", session, options, None, None, 0, names, 1, values := (c_void_p * 1)())
        c_api.release("Value", values[0])
    c_api.release("RunOptions", options)


def shrink_session(session: ort.InferenceSession, engine: Any, output: str) -> None:
    """`engine` is the session without its wrapper, which would refuse a run without inputs."""
    gpu = session.get_provider_options().get("CUDAExecutionProvider", {}).get("device_id")
    for arena in ["cpu:0"] if gpu is None else ["cpu:0", f"gpu:{gpu}"]:
        options = ort.RunOptions()
        options.log_severity_level, options.terminate = _FATAL_LEVEL, True
        options.add_run_config_entry(_SHRINKING, arena)
        with suppress(Exception):  # Its errors have no common base.
            engine.run([output], {}, options)
