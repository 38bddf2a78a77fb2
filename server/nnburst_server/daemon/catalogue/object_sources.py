"""A Python object's recipe, and whether the object suits another caller."""

import json
import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from nnburst_shared.contract.errors import InvalidArgumentError
from nnburst_shared.contract.names import replica_identity
from nnburst_shared.objects.environments import UV_CHOICES
from nnburst_shared.objects.reads import Reads, describe_change
from nnburst_shared.objects.surroundings import Surroundings
from nnburst_shared.system.paths import is_installed

from ...backends import ModelFile
from ...control import CALLERS_PYTHONPATH
from ...system.processes import WANTED_ENVIRONMENT
from ..supervision.launcher import ObjectHost
from .object_states import ObjectStates
from .object_variables import differing_variable
from .sources import Content, Source, StoredBytes

_THREAD_VARIABLES = "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"
_POLLING = "NNBURST_POLLING"


class Caller(NamedTuple):
    """The process whose Python and variables the worker gets."""

    interpreter: str
    search_path: Sequence[str]
    variables: Mapping[str, str]


class ObjectSource(Source):
    """Its digest stands for this one object. Others may have the same identity."""

    is_kept = True

    def __init__(
        self,
        stored: StoredBytes,
        identity: bytes,
        label: str,
        terms: Mapping[str, str],
        code: Mapping[str, bytes],
        replicas: int,
        caller: Caller,
    ) -> None:
        super().__init__(stored.path)
        self.name, self.label = label, repr(label)
        self.identity = identity
        self.terms = terms
        self.replicas = replicas
        self.max_memory = int(given) if (given := terms.get("max_memory", "")).isdecimal() else 0
        self.reads = Reads()
        self.states = ObjectStates()
        self.is_built = False
        """From then on it is built only from the same files."""
        self._stored = stored
        self.code = code
        self.caller = caller
        self._digest = os.urandom(32)
        self._is_named = "the factory" in terms
        replaced = _THREAD_VARIABLES if terms.get("threads", "None") != "None" else ()
        self._variables = {n: v for n, v in caller.variables.items() if n not in replaced}
        with open(stored.path, "rb") as recipe:
            self._surroundings = Surroundings.read(recipe)
        self.device = str(self._surroundings.device)

    def with_twins(self, name: str) -> list["ObjectSource"]:
        """All replicas of a name's object."""
        common = self.name, self.terms, self.code, self.replicas, self.caller
        identities = (replica_identity(name, number) for number in range(self.replicas))
        twins = [ObjectSource(self._stored, identity, *common) for identity in identities]
        for twin in twins:
            twin.states = self.states
        return twins

    def identify(self) -> Content:
        return Content(ModelFile(self.path, self.label), self._digest)

    def expect(self, digest: bytes) -> Content:
        if self.is_built and (path := self.reads.changed_file()):
            raise InvalidArgumentError(describe_change(self.label, repr(path)))
        return super().expect(digest)

    def paths(self, file: ModelFile) -> list[str]:
        return []

    def differing_term(self, other: "ObjectSource") -> str:
        return next(
            (name for name, ours in self.terms.items() if other.terms.get(name, ours) != ours), ""
        )

    def differing_variable(self, other: "ObjectSource") -> str:
        also = () if self._surroundings.requirements is None else UV_CHOICES
        return differing_variable(self._variables, other._variables, self.reads, also)

    def suits(self, other: "ObjectSource") -> bool:
        """Whether `other` would be built as this one was, as far as its building has got."""
        differs = self.differing_term(other) or self.differing_variable(other)
        return not differs and self._suits_directory(other) and self._has_same_code_and_files(other)

    def is_repeated_by(self, other: "ObjectSource") -> bool:
        """Whether publishing `other` in its place would change nothing."""
        return self._stored is other._stored and not self.states.files and self.suits(other)

    def refuse_conflict(self, other: "ObjectSource") -> None:
        """A name has one object at a time, except that an edit brings a new one."""
        if term := self.differing_term(other):
            conflict = f"{term} {self.terms[term]}, and not {other.terms[term]}"
        elif self._is_named and (variable := self.differing_variable(other)):
            conflict = f"another value of the environment variable {variable!r}"
        else:
            return
        raise InvalidArgumentError(
            f"{self.label} is shared with {conflict}; give the same, or choose another name"
        )

    def host(self, threads: int, cores: int) -> ObjectHost:
        """For its next worker. The libraries choose their threads if nothing else does."""
        if not self.is_built:
            self.reads = Reads()
        variables = {"PYTHONUNBUFFERED": "1"}
        if threads or self.replicas > 1:
            count = min(threads, cores) or max(1, cores // self.replicas)
            variables |= dict.fromkeys(_THREAD_VARIABLES, str(count))
        variables |= self._variables
        variables[CALLERS_PYTHONPATH] = variables.get("PYTHONPATH", "")
        usable = (folder for folder in self.caller.search_path if os.pathsep not in folder)
        variables["PYTHONPATH"] = os.pathsep.join(usable)
        variables.pop(_POLLING, None)  # How a worker waits is for the driver to say.
        variables |= {name: value for name, value in os.environ.items() if name == _POLLING}
        if (wanted := self._surroundings).has_own_packages:
            variables[WANTED_ENVIRONMENT] = json.dumps([wanted.interpreter, wanted.requirements])
        encoded = {os.fsencode(name): os.fsencode(value) for name, value in variables.items()}
        may_install = wanted.requirements is not None
        return ObjectHost(self.caller.interpreter, encoded, self.reads.add, may_install)

    def _suits_directory(self, other: "ObjectSource") -> bool:
        theirs, (matters, tried) = other._surroundings.directory, self.reads.directory
        if self._is_named or theirs == self._surroundings.directory:
            return True
        return not (matters or any(os.path.lexists(os.path.join(theirs, path)) for path in tried))

    def _has_same_code_and_files(self, other: "ObjectSource") -> bool:
        if any(other.code.get(name, ours) != ours for name, ours in self.code.items()):
            return False
        names, ours, on_path = self.reads.modules
        theirs = other._surroundings.locate(names)
        moved = [name for name, file in theirs.items() if file != ours.get(name)]
        if self.reads.changed_file() or (not self._is_named and (moved or on_path - theirs.keys())):
            return False
        # The callers of a name may have the same files in other places, or none at all.
        moves = (
            {self._surroundings.directory: other._surroundings.directory} if self._is_named else {}
        )
        for name in moved:
            if name not in ours or is_installed(ours[name]):
                return False
            moves[os.path.dirname(ours[name])] = os.path.dirname(theirs[name])
        return not any(
            os.path.exists(twin := new + path.removeprefix(old)) and read.differs_from(twin)
            for old, new in moves.items()
            for path, read in (self.reads.files.copy().items() if old != new else ())
            if path.startswith(old + os.sep) and not is_installed(path)
        )
