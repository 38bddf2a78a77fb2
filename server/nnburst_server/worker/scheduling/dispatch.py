"""Hands calls to their model's handler."""

from collections.abc import Callable, Sequence

from nnburst_shared.channel.mailbox import RUN

from ..channel.end import Channel
from ..channel.posted_call import PostedCall


def find_batch_kind(call: PostedCall) -> bool:
    """For a model that batches. Returns False if the call has been answered instead."""
    if call.mode != RUN:
        return True
    if not call.bind():
        return False
    call.channel.mark_waiting()
    call.batch_kind, call.rows = call.burst.handler.batch_key(call) or (None, 0)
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
