"""A shared object that is built again when its worker or its daemon dies."""

from dataclasses import replace
from typing import Any

from nnburst_shared.contract.errors import DeadObjectError, InvalidArgumentError
from nnburst_shared.objects import hosting
from nnburst_shared.objects.status_page import CALL_TIMEOUT_NS, HAS_CHANGED, StatusPage

from .. import hal
from .load_spec import LoadSpec
from .resilient_model import ResilientPreparedModel


class ResilientObject(ResilientPreparedModel):
    """If any client has changed the object, then each is told of its loss, once."""

    _closed_reason = "the object has been released"
    _loss = "the object has been built anew, and has lost what earlier calls changed"

    def __init__(self, spec: LoadSpec, changed: str = "") -> None:
        """`changed` is from `changed_page`, in the process that pickled it."""
        super().__init__(spec)
        self.page: StatusPage | None = None
        """That of the latest object that this client has had."""
        self._changed_elsewhere = changed
        self._reported = ""

    @property
    def changed_page(self) -> str:
        """The name of that object's page, if the object has something to lose. Otherwise ""."""
        if page := self.page:
            return page.name if page.words[HAS_CHANGED] else ""
        return self._changed_elsewhere

    @property
    def named_call_timeout(self) -> float | None:
        """The config's, for an object that follows a name."""
        if self.page and (changed := self.page.words[CALL_TIMEOUT_NS]):
            return None if changed < 0 else changed / 1e9
        options: dict[str, Any] = prepared.options_of_name if (prepared := self._prepared) else {}
        return options.get("call_timeout")

    def note_reported(self, page: str) -> None:
        """A caller is being told that this object is lost, so no other need be."""
        self._reported = page
        self._lost_states.clear()

    def report_loss(self) -> None:
        """For a loss that has reached only a background thread."""
        self._lost_states = [None]

    def _has_lost_state(self, new: hal.PreparedModel) -> bool:
        name, lost = new.engine_facts["status_page"], self.changed_page
        if name == hosting.status_page:
            new.close()
            raise InvalidArgumentError(
                "the object has used a proxy of itself, and would wait for itself; use `self`"
            )
        try:
            self.page = StatusPage.attach(name)
        except InvalidArgumentError:
            raise DeadObjectError("the object's worker has died") from None
        self.spec = replace(self.spec, digest=new.digest)
        return lost not in ("", name, self._reported)
