"""A Python object's recipe. The daemon stores it, and never reads it."""

import os
from collections.abc import Mapping

from nnburst_shared.contract.errors import InvalidArgumentError

from ...backends import ModelFile
from .sources import Content, Source, StoredBytes

_THREAD_VARIABLES = b"OMP_NUM_THREADS", b"OPENBLAS_NUM_THREADS", b"MKL_NUM_THREADS"
# They choose the worker's own code, or how it talks to the daemon.
_DRIVERS_VARIABLES = b"PYTHONHOME", b"PYTHONPATH", b"NNBURST_POLLING", b"_NNBURST_LOG_LEVEL"


class ObjectSource(Source):
    """Its digest stands for this one object. Its identity is shared by later versions."""

    is_kept = True

    def __init__(
        self,
        stored: StoredBytes,
        identity: bytes,
        label: str,
        terms: Mapping[str, str],
        code: Mapping[str, bytes],
        replicas: int,
        environment: Mapping[bytes, bytes],
    ) -> None:
        super().__init__(stored.path)
        self.name, self.label = label, repr(label)
        self.identity = identity
        self._stored = stored
        self.terms = terms
        self._code = code
        self.replicas = replicas
        self._environment = environment
        self._digest = os.urandom(32)

    def identify(self) -> Content:
        return Content(ModelFile(self.path, self.label), self._digest)

    def paths(self, file: ModelFile) -> list[str]:
        return []

    def check_terms(self, other: "ObjectSource") -> None:
        for name, ours in self.terms.items():
            if (theirs := other.terms.get(name)) != ours:
                raise InvalidArgumentError(
                    f"{self.label} is shared with {name} {ours}, and not {theirs}; "
                    "give the same, or choose another name"
                )

    def has_other_code(self, other: "ObjectSource") -> bool:
        return any(other._code.get(name, ours) != ours for name, ours in self._code.items())

    def environment(self, threads: int, cores: int) -> dict[bytes, bytes]:
        """The variables for its worker. The libraries choose their threads if nothing else does."""
        own = {n: value for n, value in self._environment.items() if n not in _DRIVERS_VARIABLES}
        count = str(min(threads, cores) or max(1, cores // self.replicas)).encode()
        chosen = dict.fromkeys(_THREAD_VARIABLES, count)
        if threads:
            return own | chosen
        return chosen | own if self.replicas > 1 else own
