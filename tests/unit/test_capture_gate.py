"""The gate between engines and captures. It needs no GPU."""

import threading

import pytest

from nnburst_server.backends import capture_gate
from nnburst_server.backends.capture_gate import CaptureGate
from tests.support.waiting import PATIENCE, in_thread


def test_a_capture_gives_way_to_a_long_run_and_to_another_capture():
    gate = CaptureGate()
    with gate, gate.closed() as is_alone:
        assert not is_alone
        with gate:  # It is open again.
            pass
    with gate.closed() as first, gate.closed() as second:
        assert (first, second) == (True, False)


def test_a_failed_capture_opens_the_gate():
    gate = CaptureGate()
    with pytest.raises(ZeroDivisionError), gate.closed():
        raise ZeroDivisionError
    with gate.closed() as is_alone:
        assert is_alone


def test_runs_that_always_overlap_let_captures_in_and_never_meet_one(monkeypatch):
    monkeypatch.setattr(capture_gate, "_PATIENCE_SECONDS", PATIENCE)
    gate, running, is_over = CaptureGate(), set(), threading.Event()
    started = threading.Barrier(5)

    def run(number):
        started.wait()
        while not is_over.is_set():
            with gate:
                running.add(number)
                is_over.wait(0.001)
                running.remove(number)

    runs = [in_thread(run, number) for number in range(4)]
    started.wait()
    try:
        for _ in range(50):
            with gate.closed() as is_alone:
                assert is_alone and not running
                is_over.wait(0.002)
                assert not running
            is_over.wait(0.001)
    finally:
        is_over.set()
    for future in runs:
        future.result(PATIENCE)
