"""The life of a loaded model. No I/O."""

from enum import StrEnum, auto


class ModelState(StrEnum):
    LOADING = auto()
    READY = auto()
    FAILED = auto()
    """It failed to load, or its worker died. It waits before the next attempt."""
    UNLOADED = auto()
    """Nobody has called it for a while. The next preparation loads it again."""
    RETIRED = auto()
    """Nobody holds it any more."""


class ModelEvent(StrEnum):
    LOADED = auto()
    FAIL = auto()
    RETRY = auto()
    UNLOAD = auto()
    WAKE = auto()
    RETIRE = auto()


LOADING, READY, FAILED, UNLOADED, RETIRED = ModelState
LOADED, FAIL, RETRY, UNLOAD, WAKE, RETIRE = ModelEvent

TRANSITIONS: dict[ModelState, dict[ModelEvent, ModelState]] = {
    LOADING: {LOADED: READY, FAIL: FAILED, RETIRE: RETIRED},
    READY: {FAIL: FAILED, UNLOAD: UNLOADED, RETIRE: RETIRED},
    FAILED: {RETRY: LOADING, RETIRE: RETIRED},
    UNLOADED: {WAKE: LOADING, RETIRE: RETIRED},
    RETIRED: {},
}


class ModelLife:
    def __init__(self) -> None:
        self.state = LOADING

    def move(self, event: ModelEvent) -> None:
        """An illegal move raises, and changes nothing."""
        if event not in TRANSITIONS[self.state]:
            raise RuntimeError(f"a model that is {self.state} cannot take the event {event!s}")
        self.state = TRANSITIONS[self.state][event]
