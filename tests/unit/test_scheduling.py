"""The scheduler's rules, and the trial of a model's threads."""

from types import SimpleNamespace as Stub

import pytest

from nnburst_server.worker.channel.posted_call import PostedCall
from nnburst_server.worker.scheduling import rules
from nnburst_server.worker.scheduling.thread_trial import ThreadTrial
from nnburst_shared.channel.mailbox import RUN, RUN_ALONE

PLAIN, BATCHING = (
    Stub(number=0, batch_rows=1, batches_at_once=0, shares_device=False),
    Stub(number=1, batch_rows=4, batches_at_once=1, shares_device=False),
)


def call(model=PLAIN, client=0, priority=1, mode=RUN, kind=None, rows=0):
    burst = Stub(handler=model, settings=Stub(client=client, priority=priority))
    posted = PostedCall(Stub(burst=burst, has_rivals=priority < 2), 0, mode, False, -1, b"")
    posted.batch_kind, posted.rows = kind, rows
    return posted


def test_priority_ranks_only_one_clients_calls():
    low, other, high = call(priority=0), call(client=1, priority=2), call(priority=2)
    assert rules.next_batch([low, other, high], [], False) == [high]
    assert rules.next_batch([low, other], [], False) == [low]


def test_a_call_runs_alone_in_its_turn():
    before, alone, after = call(), call(client=1, mode=RUN_ALONE), call(client=2)
    assert rules.next_batch([before, alone, after], [], False) == [before]
    for running, is_loop_busy in ([[before]], False), ([], True):
        assert rules.next_batch([alone, after], running, is_loop_busy) == []
    assert rules.next_batch([alone, after], [], False) == [alone]
    assert rules.next_batch([after], [[alone]], False) == []


def test_a_batch_takes_what_fits_and_a_full_model_holds_up_no_other():
    first, wide, unlike, fits = (
        call(BATCHING, client=n, kind=kind, rows=rows)
        for n, (kind, rows) in enumerate([("a", 2), ("a", 3), ("b", 1), ("a", 2)])
    )
    assert rules.next_batch([first, wide, unlike, fits], [], False) == [first, fits]
    assert rules.next_batch([wide, other := call(client=9)], [[first]], False) == [other]


def test_a_busy_device_waits_for_as_many_calls_as_it_runs():
    on_gpu = Stub(number=2, batch_rows=8, batches_at_once=2, shares_device=True)
    a, b, c, d = (call(on_gpu, client=n, kind="a", rows=1) for n in range(4))
    assert not rules.next_batch([c], [[a, b]], False)
    assert rules.next_batch([c, d], [[a, b]], False) == [c, d]
    assert rules.next_batch([c], [], False) == [c]


def test_threads_are_shared_between_runs():
    assert [rules.threads_for_each(16, runs) for runs in (0, 1.2, 2, 5, 16, 64)] == [
        16,
        16,
        8,
        3,
        1,
        1,
    ]


@pytest.mark.parametrize("starts_with_threads", [False, True])
@pytest.mark.parametrize(
    ("with_threads", "without", "lone", "shared"),
    [(20, 30, 1, 1), (400, 300, 1, 1), (290, 300, 1, 1), (300, 900, 8, 1), (9000, 50000, 8, 4)],
)
def test_a_model_keeps_threads_only_if_they_help(
    starts_with_threads, with_threads, without, lone, shared
):
    trial, threads = ThreadTrial(starts_with_threads), 1 + starts_with_threads
    for share, expected in (8, lone), (4, shared), (1, 1), (8, lone):
        for _ in range(10):
            seconds = (with_threads if threads > 1 else without) * 1e-6
            threads = trial.choose(share, share < 8, 10, 10 * seconds)
        assert threads == expected


def ticks(trial, count, with_threads, without):
    """Whether each tick of a lone caller ends with threads. The times are in microseconds."""
    for _ in range(count):
        seconds = (with_threads if trial.uses_threads else without) * 1e-6
        yield trial.choose(8, False, 100, 100 * seconds) > 1


def test_threads_come_back_after_each_trial_on_a_busy_machine():
    trial = ThreadTrial(starts_with_threads=True)
    for _ in range(20):
        *_, while_busy = ticks(trial, 4, with_threads=3000, without=900)
        *_, afterwards = ticks(trial, 10, with_threads=300, without=900)
        assert (while_busy, afterwards) == (False, True)


@pytest.mark.parametrize(("without", "most_ticks"), [(300, 2), (900, 20)])
def test_threads_that_never_help_are_seldom_tried(without, most_ticks):
    assert sum(ticks(ThreadTrial(False), 10_000, without + 50, without)) <= most_ticks


@pytest.mark.parametrize(("seconds", "threads"), [(0.05, 8), (20e-6, 1)])
def test_a_run_whose_time_comes_a_tick_late_is_judged_by_that_time(seconds, threads):
    trial = ThreadTrial(starts_with_threads=True)
    assert trial.choose(8, False, 1, 0.0) == 8
    assert trial.choose(8, False, 0, seconds) == threads
