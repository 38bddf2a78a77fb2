"""A shared object that is built again when its worker or its daemon dies."""

from dataclasses import replace

from .. import hal
from .load_spec import LoadSpec
from .resilient_model import ResilientPreparedModel


class ResilientObject(ResilientPreparedModel):
    """All clients share an object's state, so each is told of its loss, even before a call."""

    _closed_reason = "the object has been released"

    def __init__(self, spec: LoadSpec, is_stateful: bool) -> None:
        super().__init__(spec)
        self.is_stateful = is_stateful
        self._reported: hal.PreparedModel | None = None

    def note_reported(self, dead: hal.PreparedModel | None) -> None:
        """A caller is being told that the state of `dead` is lost, so no other need be."""
        self._reported = dead
        self._lost_states.clear()

    def report_loss_again(self) -> None:
        """For a loss that has reached only a background thread."""
        self._lost_states = [None]

    def _has_lost_state(self, new: hal.PreparedModel) -> bool:
        earlier, self.spec = self.spec.digest, replace(self.spec, digest=new.digest)
        if old := self._prepared:
            return self.is_stateful and old is not self._reported
        # After fork() or unpickling. The object may have gone with its last client meanwhile.
        return self.is_stateful and earlier not in (b"", new.digest)
