"""Hands calls to their model's handler."""

from collections.abc import Callable, Sequence

from nnburst_shared.channel.mailbox import RUN, RUN_ALONE

from ..channel.end import Channel
from ..channel.posted_call import PostedCall


def prepare_to_wait(call: PostedCall) -> bool:
    """Binds a call if the rules need to know more of it. Returns False if that has answered it."""
    handler = call.burst.handler
    may_batch = handler.batches_at_once and call.mode == RUN
    if not (may_batch or (handler.takes_turns and call.mode in (RUN, RUN_ALONE))):
        return True
    if not call.bind():
        return False
    call.channel.mark_waiting()
    if may_batch:
        call.batch_kind, call.rows = handler.batch_key(call) or (None, 0)
    return True


def dispatch(
    batch: Sequence[PostedCall], began: float, wake_callers: Callable[[Sequence[Channel]], None]
) -> None:
    if not (calls := [call for call in batch if call.begin(began)]):
        return
    try:
        calls[0].burst.handler.execute(calls)
    except Exception as error:
        for call in [call for call in calls if not call.is_answered]:
            if len(calls) > 1:
                call.run_apart()  # So that only a bad call fails.
            else:
                call.fail(error)
    if len(calls) > 1 and (asleep := [c.channel for c in calls if c.channel.must_be_woken]):
        for channel in asleep:
            channel.must_be_woken = False
        wake_callers(asleep)
    for call in calls:
        if call.runs_apart:
            call.runs_apart = False
            dispatch([call], began, wake_callers)
