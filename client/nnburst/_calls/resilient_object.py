"""A shared object that is built again when its worker or its daemon dies."""

import os
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from nnburst_shared.contract.errors import DeadObjectError, InvalidArgumentError
from nnburst_shared.objects import hosting
from nnburst_shared.objects.reads import FileRead, Reads, describe_change
from nnburst_shared.objects.status_page import (
    CALL_TIMEOUT_NS,
    CLIENTS,
    HAS_CHANGED,
    HAS_UPDATES,
    REPLACED_UP_TO,
    StatusPage,
)
from nnburst_shared.system.gpu_sharing import Retrying

from .. import hal
from . import ray_transfer
from .load_spec import LoadSpec
from .resilient_model import ResilientPreparedModel


class Ingredients(NamedTuple):
    """What an object was built from, in plain data."""

    files: Sequence[tuple[str, str, str]]
    checksums: Mapping[str, int]
    """Of the variables that the user's own code read."""


_UNKNOWN = Ingredients((), {})


class ResilientObject(ResilientPreparedModel):
    """If any client has changed the object, then each is told of its loss, once."""

    _closed_reason = "the object has been released"
    _loss = "the object has been built anew, and has lost what earlier calls changed"

    def __init__(
        self, spec: LoadSpec, changed: str = "", ingredients: Ingredients = _UNKNOWN
    ) -> None:
        """The last two are its `changed_page` and `ingredients`, in the process that pickled it."""
        super().__init__(spec)
        self.page: StatusPage | None = None
        """That of the latest object that this client has had."""
        self._changed_elsewhere = changed
        self._ingredients_elsewhere = ingredients
        self.gpu_sharing = Retrying()
        self._reported = ""
        self._follower = 0
        """Its number among the followers of a name."""
        self._is_stateful = False
        self._earlier_call_timeout: float | None = None
        self._stays = not isinstance(source := spec.source, hal.PythonObject) or (
            "the factory" in source.terms
        )

    def directory(self) -> str:
        """Where a call runs: the caller's, or "" for an object with a name, which has its own."""
        try:
            return "" if self._stays else os.getcwd()
        except OSError:
            return os.devnull  # The directory is deleted, and nobody can enter this one either.

    @property
    def changed_page(self) -> str:
        """The name of that object's page, if the object has something to lose. Otherwise ""."""
        if page := self.page:
            # Whoever publishes a new version means to start afresh, unless the object is stateful.
            is_loss = page.words[HAS_CHANGED] and (self._is_stateful or not self.is_replaced)
            return page.name if is_loss else ""
        return self._changed_elsewhere

    @property
    def origin_for_pickle(self) -> ray_transfer.Origin | None:
        """Its node in a Ray cluster."""
        if (origin := self.spec.origin) and origin.must_stay:
            return origin
        if not (node := ray_transfer.current_node()):
            return None
        is_stateful = getattr(self.spec.source, "terms", {}).get("stateful") == "True"
        is_updated = self.page and self.page.words[HAS_UPDATES]
        must_stay = bool(self.changed_page or is_stateful or is_updated)
        return ray_transfer.Origin(node, b"", must_stay)

    @property
    def is_replaced(self) -> bool:
        """Whether its name has moved on. It serves only open streams and parts from then on."""
        return bool((page := self.page) and 0 < self._follower <= page.words[REPLACED_UP_TO])

    def successor(self) -> "ResilientObject":
        lost = self.changed_page
        successor = ResilientObject(self.spec, "" if lost == self._reported else lost)
        successor._earlier_call_timeout = self.named_call_timeout
        return successor

    @property
    def ingredients(self) -> Ingredients:
        if not self.page or self.spec.followed:
            return self._ingredients_elsewhere
        reads = Reads.from_journal(self.page.journal)
        checksums = {name: self._checksum(name) for name in reads.variables}
        files = [(path, stamp, digest) for path, stamp, digest in reads.files.values()]
        return Ingredients(files, {**checksums, **self._ingredients_elsewhere.checksums})

    @property
    def named_call_timeout(self) -> float | None:
        """The config's, for an object that follows a name."""
        if self.page and (changed := self.page.words[CALL_TIMEOUT_NS]):
            return None if changed < 0 else changed / 1e9
        prepared = self._prepared
        return (
            prepared.options_of_name.get("call_timeout") if prepared else self._earlier_call_timeout
        )

    def note_reported(self, page: str) -> None:
        """A caller is being told that this object is lost, so no other need be."""
        self._reported = page
        self._lost_states.clear()

    def _prepare(self, deadline: int | None) -> None:
        origin = self.spec.origin
        if origin and origin.must_stay and ray_transfer.current_node() not in (None, origin.node):
            raise InvalidArgumentError(
                f"the object has state that only its own Ray node has ({origin.node}); run the "
                "task there, or share the object with stateful=False if no call changes it"
            )
        super()._prepare(deadline)

    def _check_ingredients(self) -> None:
        files, checksums = self.ingredients
        changes = [
            f"the variable {n!r}" for n, was in checksums.items() if self._checksum(n) != was
        ]
        changes += (repr(file[0]) for file in files if FileRead(*file).differs_from(file[0]))
        if changes and isinstance(source := self.spec.source, hal.PythonObject):
            raise InvalidArgumentError(describe_change(repr(source.label), changes[0]))

    def _checksum(self, variable: str) -> int:
        """Too short to give a secret away."""
        variables = getattr(self.spec.source, "environment", None) or os.environb
        return zlib.crc32(repr(variables.get(os.fsencode(variable))).encode()) & 0xFFFF

    def _has_lost_state(self, new: hal.PreparedModel) -> bool:
        name, lost = new.engine_facts["status_page"], self.changed_page
        updated = self.page if self.page and self.page.words[HAS_UPDATES] else None
        updated = None if self.is_replaced else updated
        try:
            if name == hosting.status_page:
                raise InvalidArgumentError(
                    "the object has used a proxy of itself, and would wait for itself; use `self`"
                )
            if new.digest != self.spec.digest:
                self._check_ingredients()  # One may have changed during the building.
        except InvalidArgumentError:
            new.close()
            raise
        try:
            self.page = StatusPage.attach(name, new.engine_facts["status_page_bytes"])
        except InvalidArgumentError:
            raise DeadObjectError("the object's worker has died") from None
        self.page.words[CLIENTS] += 1
        self._follower = new.options_of_name.get("follower", 0)
        self._is_stateful = bool(new.engine_facts["stateful"])
        # Only the updates of a published or configured name outlive a daemon.
        if updated and not self.page.words[HAS_UPDATES] and new.version <= 1:
            lost = updated.name
        self.spec = replace(self.spec, digest=new.digest)
        return lost not in ("", name, self._reported)
