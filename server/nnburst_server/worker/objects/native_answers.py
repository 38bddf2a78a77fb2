"""The native loop's engine for an object's calls that are not batched."""

from ...native import DECLINED, RAN
from .exchange import Exchange, read_header
from .holdings import Holder
from .lanes import Flow
from .performer import Performer


class NativeAnswers:
    """It answers what needs no waiting, and hands Python the rest."""

    def __init__(self, exchange: Exchange, holder: Holder, performer: Performer) -> None:
        self._exchange, self._holder, self._performer = exchange, holder, performer
        self._unfinished: tuple[int, Flow[None]] | None = None

    def __call__(self, request: int, executor: int) -> int:
        exchange, turns = self._exchange, self._performer.turns
        if turns.streams or turns.calls or turns.waiting:
            _, _, _, kind, thread, task = read_header(exchange.call)
            if turns.waiting or not turns.is_free_for(kind, (thread, task)):
                return DECLINED
        flow, self._unfinished = self._performer.answer(exchange, self._holder), None
        try:
            if not next(flow, None):
                return RAN if exchange.overflow is None else DECLINED
        except BaseException as error:  # The loop would take it for a success.
            flow = _failing(error)
        self._unfinished = read_header(exchange.call)[0], flow
        return DECLINED

    def take_unfinished(self) -> Flow[None] | None:
        """The rest of the posted call, if the loop has begun it."""
        (number, flow), self._unfinished = self._unfinished or (-1, None), None
        return flow if number == read_header(self._exchange.call)[0] else None


def _failing(error: BaseException) -> Flow[None]:
    yield from ()
    raise RuntimeError(f"the worker could not answer: {error!r}")
