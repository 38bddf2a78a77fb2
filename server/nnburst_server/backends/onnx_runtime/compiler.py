"""The model as the engine has optimised it, for a compilation cache."""

import hashlib
from pathlib import Path

import onnxruntime as ort

from nnburst_shared.contract.types import PrepareOptions

from ...contexts.cpu import CpuContext
from ...system.memory_file import MemoryFile
from .. import ModelFile
from .session import CPU_PROVIDER, create_session

AS_IT_IS = {"graph_optimization_level": "ORT_DISABLE_ALL"}


class Compiler:
    """Saves and opens optimised graphs. Only the CPU provider's can be saved."""

    def __init__(
        self, file: ModelFile, provider: str, options: PrepareOptions, cpu: CpuContext
    ) -> None:
        self._file = file
        self._options = options
        self._is_possible = provider == CPU_PROVIDER and not (
            file.external_files or options.data_path
        )
        # The optimised graph has this engine's own operators, blocked for this processor.
        self._stamp = hashlib.sha256(f"{ort.__version__} {sorted(cpu.instruction_sets)}".encode())

    def compile(self) -> bytes:
        if not self._is_possible:
            return b""
        return self._stamp.digest() + optimise(self._file, self._options)[1]

    def compiled_content(self) -> bytes:
        """The optimised graph from the cache, to open with AS_IT_IS. Empty if there is none."""
        compiled, stamp = self._file.compiled, self._stamp.digest()
        is_usable = self._is_possible and compiled.startswith(stamp)
        return compiled.removeprefix(stamp) if is_usable else b""


def optimise(
    file: ModelFile, options: PrepareOptions, **overrides: str
) -> tuple[ort.InferenceSession, bytes]:
    """Returns the optimised graph, and a session that serves only to read its interface."""
    optimised = MemoryFile()
    settings = {
        "optimized_model_filepath": optimised.path,
        "session.save_model_format": "ONNX",
        "session.disable_prepacking": True,
    }
    session = create_session(file, CPU_PROVIDER, options, settings | overrides)
    return session, Path(optimised.path).read_bytes()
