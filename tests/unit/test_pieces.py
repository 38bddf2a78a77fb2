"""The sizes of a bulk call's pieces, for made-up costs."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nnburst_server.worker.objects.pieces import Pace, Pieces


def run(texts, seconds_of):
    pace, times, results = Pace(), [], []
    pieces = Pieces([texts], pace, keeps_order=False)
    for (piece,), weight in pieces:
        times.append(seconds_of(piece))
        pace.note(len(piece), weight, times[-1], is_piece=True)
        results.append([piece])
    assert pieces.join(results) == [texts]
    return times, [len(piece) for (piece,) in results]


@given(st.lists(st.text(max_size=30), min_size=2), st.floats(0, 1), st.floats(0, 1))
def test_every_row_runs_once_and_never_by_itself(texts, fixed, each):
    assert min(run(texts, lambda piece: fixed + each * len(piece))[1]) > 1


@pytest.mark.parametrize(
    ("rows", "fixed", "each"), [(1024, 0.005, 0.02), (256, 0, 0.1), (10**6, 0.01, 1e-5)]
)
def test_pieces_are_short_and_cost_little(rows, fixed, each):
    times, _ = run(["a"] * rows, lambda piece: fixed + each * len(piece))
    assert max(times) < sum(times) / 10 and (fixed + each * rows) / sum(times) > 0.89


def test_a_model_whose_time_ignores_the_rows_gets_few_pieces():
    assert len(run(["a"] * 200, lambda piece: 2.0)[0]) <= 4
