"""The scheduler's rules: which calls start next, and how many threads a run gets. No I/O.

1. Calls start in the order in which they came. Each takes one executor, of which there are as many
   as the thread budget has cores.
2. A client's call of a higher priority takes the place of the same client's oldest call. Priorities
   never rank one client against another.
3. A call that must run alone starts when nothing else runs. Later calls wait until it has ended.
4. A model that batches runs a few batches at once. A batch is the call whose turn it is, with the
   waiting calls that fit it. Nothing stands idle to wait for more. On a GPU, a batch starts beside
   another only if it is as large, and an object waits a moment for those that it has answered.
5. A call waits while its handler does not admit it, as a shared object does whose turn is taken.
6. The thread budget is shared equally between the runs that are under way, in all workers.

The C loop answers a call only while rules 2 and 3 cannot apply to it. Its batch.c applies rule 4.
"""

import math
from collections.abc import Collection, Sequence
from typing import Any

from nnburst_shared.channel.mailbox import RUN_ALONE

from ..channel.posted_call import PostedCall
from ..handling.handler import Handler

Batch = list[PostedCall]
# A stray call now and then must not take a lone caller's threads away.
_IGNORED_RUNS = 0.3


def next_batch(
    waiting: Sequence[PostedCall], running: Collection[Batch], is_loop_busy: bool
) -> Batch:
    """The calls that a free executor runs now, if any. `is_loop_busy` tells of runs in C."""
    if any(batch[0].mode == RUN_ALONE for batch in running):
        return []
    waiting = [call for call in waiting if call.is_admitted]
    for oldest in waiting:
        call = _most_urgent(oldest, waiting, running)
        if call.mode == RUN_ALONE:
            return [] if running or is_loop_busy else [call]
        model = call.burst.handler
        if not is_full(model, running) and _is_worth_overlapping(model, waiting, running):
            return _batch_around(call, waiting)
    return []


def is_full(model: Handler[Any], running: Collection[Batch]) -> bool:
    """Whether the model runs as many batches as it may."""
    at_once = model.batches_at_once
    return 0 < at_once <= sum(batch[0].burst.handler is model for batch in running)


def needs_quiet(waiting: Sequence[PostedCall], running: Collection[Batch]) -> bool:
    """Whether the C loop must start no run."""
    return any(call.mode == RUN_ALONE for calls in (waiting, *running) for call in calls)


def threads_for_each(budget: int, runs: float) -> int:
    """`runs` is how many were under way at a time, on average."""
    return max(1, budget // max(1, math.ceil(runs - _IGNORED_RUNS)))


def _most_urgent(
    oldest: PostedCall, waiting: Sequence[PostedCall], running: Collection[Batch]
) -> PostedCall:
    if not oldest.channel.has_rivals:
        return oldest
    client = oldest.burst.settings.client
    own = [call for call in waiting if call.burst.settings.client == client]
    own = [call for call in own if not is_full(call.burst.handler, running)]
    return max((oldest, *own), key=lambda call: call.burst.settings.priority)


def _is_worth_overlapping(
    model: Handler[Any], waiting: Sequence[PostedCall], running: Collection[Batch]
) -> bool:
    """A device that is busy anyway gains more from a full batch than from an early one."""
    if not model.shares_device:
        return True
    sizes = [len(other) for other in running if other[0].burst.handler is model]
    return sum(call.burst.handler is model for call in waiting) >= max(sizes, default=0)


def _batch_around(first: PostedCall, waiting: Sequence[PostedCall]) -> Batch:
    batch, model = [first], first.burst.handler
    room = model.batch_rows - first.rows
    for call in waiting if first.batch_kind else ():
        fits = call.burst.handler is model and call.batch_kind == first.batch_kind
        if fits and call is not first and call.rows <= room:
            batch.append(call)
            room -= call.rows
    return batch
