"""The rules that the client and the daemon share: layout, retries and workspaces."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nnburst
from nnburst_shared.calls import retry, workspaces
from nnburst_shared.calls.layout import FIXED, GROWABLE, CallLayout, InputTensor, Region
from nnburst_shared.contract.types import Interface, Invocation, OutputShape, Pool, TensorSpec
from nnburst_shared.contract.validation import check_invocation

FLOAT = np.dtype("float32")
INTERFACE = Interface(
    (TensorSpec("x", FLOAT, (-1,), ("n",)), TensorSpec("z", FLOAT, (-1,))),
    (TensorSpec("same", FLOAT, (-1,), ("n",)), TensorSpec("open", FLOAT, (-1,))),
)


def layout_of(n, m, outputs):
    inputs = [InputTensor("x", (n,), 4 * n), InputTensor("z", (m,), 4 * m)]
    return CallLayout(INTERFACE, inputs, outputs)


@given(
    st.integers(0, 5000),
    st.integers(0, 5000),
    st.sets(st.sampled_from(["same", "open"]), min_size=1),
    st.lists(st.integers(0, 10**6), min_size=2, max_size=2),
)
def test_every_layout_is_a_valid_request_and_grows_to_fit(n, m, wanted, lengths):
    layout = layout_of(n, m, dict.fromkeys(sorted(wanted)))
    layout.place_growable({})
    needed = dict(zip(["same", "open"], lengths, strict=True))
    results = [
        OutputShape((), name not in wanted or length <= layout.outputs[name].length, length)
        for name, length in needed.items()
    ]
    sizes = {FIXED: layout.fixed_size, GROWABLE: layout.place_growable(layout.grown({}, results))}
    inputs, outputs, kinds = layout.arguments()
    pools = tuple(Pool(kind, sizes[kind]) for kind in kinds)
    tokens = tuple(range(len(pools)))
    check_invocation(INTERFACE, Invocation(inputs, outputs, pools, tokens, growable_outputs=True))
    assert all(layout.outputs[name].length >= needed[name] for name in wanted)


def test_a_region_of_the_callers_cannot_grow():
    layout = layout_of(1, 1, {"open": Region("mine", 0, 8)})
    with pytest.raises(nnburst.InvalidArgumentError, match="needs 12 bytes"):
        layout.grown({}, [OutputShape((), True, 0), OutputShape((3,), False, 12)])


def dead(was_running):
    return nnburst.DeadObjectError("gone", was_running=was_running)


def modes_tried(first, *later, reconnect=lambda: None):
    modes, errors = [], iter(later)

    def attempt(mode):
        modes.append(mode)
        if error := next(errors, None):
            raise error

    retry.retry(first, attempt=attempt, make_room=lambda shapes: None, reconnect=reconnect)
    return modes


def test_a_call_fails_only_for_a_crash_while_it_runs_alone():
    alone, too_small = retry.RUN_ALONE, nnburst.OutputInsufficientSizeError("room")
    assert modes_tried(*[dead(False)] * 50) == [retry.RUN] * 50
    assert modes_tried(dead(True), dead(False)) == [alone, alone]
    assert modes_tried(dead(True), too_small, dead(True)) == [alone, retry.COLLECT, alone]
    with pytest.raises(nnburst.DeadObjectError, match="twice"):
        modes_tried(dead(True), dead(True))
    with pytest.raises(nnburst.DeadObjectError, match="gone"):
        modes_tried(*[dead(False)] * 1000)


@pytest.mark.parametrize(
    ("failure", "raised", "message"),
    [
        (dead(True), nnburst.DeadObjectError, "^gone$"),
        (nnburst.InvalidArgumentError("changed"), nnburst.DeadObjectError, "failed: changed"),
        (nnburst.MissedDeadlineError("late"), nnburst.MissedDeadlineError, "late"),
    ],
)
def test_failed_recovery(failure, raised, message):
    def reconnect():
        raise failure

    with pytest.raises(raised, match=message) as caught:
        modes_tried(dead(False), reconnect=reconnect)
    assert not getattr(caught.value, "was_running", False)


class Burst:
    is_released = False

    def close(self):
        pass


class Workspace(workspaces.BaseWorkspace):
    def __init__(self):
        super().__init__()
        self.link.open(Burst, None)


@pytest.mark.parametrize(
    ("state", "event"), [*itertools.product(workspaces.WorkspaceState, workspaces.WorkspaceEvent)]
)
def test_an_illegal_move_changes_nothing(state, event):
    workspace = Workspace()
    workspace.state = state
    if state in workspaces.TRANSITIONS[event]:
        assert workspace.move(event) is workspace.state is workspaces.TRANSITIONS[event][state]
    else:
        with pytest.raises(
            nnburst.ClosedError if state is workspaces.CLOSED else nnburst.BusyError
        ):
            workspace.move(event)
        assert workspace.state is state


def test_only_the_worker_letting_go_leads_from_abandoned_to_a_run():
    unsafe, safe = (
        {workspaces.ABANDONED, workspaces.RECLAIMING},
        {workspaces.IDLE, workspaces.RUNNING},
    )
    ways_out = {
        event
        for event, moves in workspaces.TRANSITIONS.items()
        for old, new in moves.items()
        if old in unsafe and new in safe
    }
    assert ways_out == {workspaces.WORKER_LET_GO}


def test_abandoned_workspaces_are_bounded_reused_and_trimmed():
    pool, made = workspaces.Workspaces(3), []

    def call(ending):
        workspace = pool.take(lambda: made.append(Workspace()) or made[-1])
        if workspace.move(workspaces.START) is workspaces.RECLAIMING:
            workspace.move(workspaces.WORKER_LET_GO)
        workspace.move(ending)
        pool.give_back(workspace)
        return workspace

    assert len({call(workspaces.GIVE_UP) for _ in range(20)}) == len(made) == 3
    made[1].link.burst.is_released = True
    assert call(workspaces.FINISH) is made[1]
    assert [workspace.state for workspace in made] == [
        workspaces.CLOSED,
        workspaces.IDLE,
        workspaces.CLOSED,
    ]
