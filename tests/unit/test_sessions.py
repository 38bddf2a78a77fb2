"""How many sessions a model on ONNX Runtime gets."""

import itertools
from types import SimpleNamespace

import pytest

from nnburst_server.backends import Load
from nnburst_server.backends.onnx_runtime import sessions


@pytest.fixture
def count_sessions(monkeypatch):
    def count_sessions(model_bytes, session_bytes, callers=16, seconds=0.001, ticks=20):
        numbers, used = itertools.count(1), SimpleNamespace(size=0, seconds=0)
        monkeypatch.setattr(sessions, "resident_bytes", lambda: used.size)
        monkeypatch.setattr(sessions, "monotonic", lambda: used.seconds)

        def open_another(threads):
            used.size += session_bytes
            used.seconds += seconds
            return SimpleNamespace(address=next(numbers))

        found = sessions.Sessions(open_another(1), 1, 16, 16, open_another, model_bytes)
        for _ in range(ticks):
            found.follow_load(Load(1, False, callers, 0.0))
        assert set(found.of_executor) == {session.address for session in found.all}
        return len(found.all)

    return count_sessions


def test_only_many_callers_of_a_tiny_model_get_one_for_each_executor(count_sessions):
    assert count_sessions(1 << 20, 2 << 20) == 16
    assert count_sessions(1 << 20, 2 << 20, callers=1) == 1
    assert count_sessions(4 << 20, 2 << 20) == 1


def test_large_computed_constants_are_not_held_many_times(count_sessions):
    assert count_sessions(1000, 100 << 20) == 2


def test_slow_ones_open_one_at_a_time(count_sessions):
    assert count_sessions(1 << 20, 2 << 20, seconds=0.1, ticks=3) == 4
