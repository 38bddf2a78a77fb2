import pickle

import pytest

import nnburst
from nnburst_server.daemon.catalogue import backoff
from nnburst_server.worker.channel.mappings import ClientMappings
from nnburst_shared.contract import limits
from nnburst_shared.contract.types import Pool
from nnburst_shared.system import address


def test_backoff_spares_a_model_that_only_bad_input_crashes():
    def delays(**history):
        return [backoff.delay(failures, **history) for failures in (1, 2, 3, 5, 9999)]

    assert delays(did_load=False, is_proven=False) == [0.125, 0.25, 0.5, 2, 30]
    assert delays(did_load=True, is_proven=False) == [0, 0, 0.5, 2, 30]
    assert delays(did_load=True, is_proven=True) == [0, 0, 0.25, 0.25, 0.25]


@pytest.mark.parametrize(
    ("limit", "value"), [("POOLS_PER_CLIENT", 2), ("MEMORY_BYTES_PER_CLIENT", 20)]
)
def test_a_clients_mappings_are_limited(monkeypatch, limit, value):
    memories, mappings = [nnburst.hal.Memory(10) for _ in range(3)], ClientMappings()
    first, second, third = (Pool(memory.name, 10) for memory in memories)
    monkeypatch.setattr(limits, limit, value)
    held = [mappings.attach(first), mappings.attach(second)]
    assert mappings.attach(first) is held[0]
    with pytest.raises(nnburst.ResourceExhaustedError):
        mappings.attach(third)
    del held[0]
    assert mappings.attach(third).name == third.name


def test_addresses():
    for text in "unix:/run/a:b", "unix:///run/a:b", "/run/a:b":
        assert address.chosen_path(text) == "/run/a:b"
    for text in "localhost:8000", "unix:", "unix-abstract:name", "unix:/" + "x" * 200:
        with pytest.raises(nnburst.InvalidArgumentError):
            address.chosen_path(text)


def test_errors_survive_pickling():
    status = nnburst.ErrorStatus.MISSED_DEADLINE_PERSISTENT
    error = pickle.loads(pickle.dumps(nnburst.MissedDeadlineError("late", status=status)))
    assert (type(error), str(error), error.status) == (nnburst.MissedDeadlineError, "late", status)
