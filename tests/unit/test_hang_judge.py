"""When a worker counts as stuck, with made-up ticks, calls and CPU time."""

import os
from collections import Counter

import pytest

from nnburst_server.control.running_calls import OpenCall
from nnburst_server.daemon.supervision.hangs import HangJudge, HangLimit, Signs

DEFAULT, HARD = HangLimit(120, is_hard=False), HangLimit(120, is_hard=True)
IDLE = Signs(is_responsive=True, is_loading=False, has_awaited_command=False, longest_run_seconds=0)
LONG_RUN = IDLE._replace(longest_run_seconds=121)
SILENT = IDLE._replace(is_responsive=False)
LOADING = IDLE._replace(is_loading=True, has_awaited_command=True)
SILENT_LOADING = LOADING._replace(is_responsive=False)
WANTED = OpenCall(b"a", 1, is_running=True, is_wanted=True)
GIVEN_UP = OpenCall(b"b", 1, is_running=True, is_wanted=False)
IN_LINE = OpenCall(b"c", 1, is_running=False, is_wanted=True)


class Worker(HangJudge):
    def __init__(self, *calls, cores=1.0, threads=1):
        super().__init__(0, lambda: self.calls)
        self.calls, self.cores, self.threads, self.used = calls, cores, threads, 0.0

    def _read_cpu_ticks(self):
        each = self.used * os.sysconf("SC_CLK_TCK") / self.threads
        return Counter(dict.fromkeys(range(self.threads), each))

    def killed_after(self, signs, limit=DEFAULT, seconds=1000):
        for second in range(1, seconds + 1):
            self.used += self.cores
            if self.verdict(1, limit, signs):
                return second
        return None


@pytest.mark.parametrize(("signs", "hard_seconds"), [(LONG_RUN, 1), (SILENT, 121)])
def test_only_a_hard_limit_ends_a_wanted_call(signs, hard_seconds):
    assert Worker(WANTED, GIVEN_UP).killed_after(signs) is None
    assert Worker(WANTED).killed_after(signs, HARD) == hard_seconds


def test_an_unwanted_call_has_the_limit_and_then_the_grace():
    assert Worker(GIVEN_UP).killed_after(IDLE._replace(longest_run_seconds=119)) is None
    assert Worker(GIVEN_UP).killed_after(SILENT) == 126
    assert Worker(GIVEN_UP, IN_LINE).killed_after(LONG_RUN) == 6


def test_the_grace_begins_when_the_last_caller_leaves_and_anew_for_each_call():
    worker = Worker(WANTED)
    assert worker.killed_after(LONG_RUN) is None
    worker.calls = [GIVEN_UP]
    assert worker.killed_after(LONG_RUN, seconds=5) is None
    assert worker.killed_after(IDLE, seconds=1) is None
    assert worker.killed_after(LONG_RUN) == 6


@pytest.mark.parametrize("limit", [DEFAULT, HARD])
def test_silence_without_work_ends_even_what_is_wanted(limit):
    assert Worker(WANTED, cores=0.01).killed_after(SILENT, limit) == 121
    assert Worker(WANTED, cores=0.2, threads=50).killed_after(SILENT) == 121
    assert Worker(cores=0.01).killed_after(SILENT_LOADING, limit) == 121
    assert Worker(cores=0).killed_after(IDLE, limit) is None


@pytest.mark.parametrize("limit", [DEFAULT, HARD])
def test_a_load_that_works_takes_any_time(limit):
    assert Worker().killed_after(SILENT_LOADING, limit) is None


def test_only_a_hard_limit_ends_a_load_that_waits():
    assert Worker(cores=0).killed_after(LOADING) is None
    assert Worker(cores=0).killed_after(LOADING, HARD) == 121


def test_a_command_that_comes_during_the_silence_saves_nothing():
    worker = Worker(GIVEN_UP)
    assert worker.killed_after(IDLE, seconds=1) is None
    assert worker.killed_after(SILENT_LOADING) == 126


def test_work_between_calls_is_spared_only_for_those_first_in_line():
    worker = Worker(IN_LINE)
    assert worker.killed_after(LONG_RUN) is None
    worker.calls = [IN_LINE._replace(sequence=2)]
    assert worker.killed_after(LONG_RUN) == 6
