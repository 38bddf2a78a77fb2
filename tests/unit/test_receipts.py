"""Of a driver that switches a name and a client that gives up, exactly one wins."""

from contextlib import ExitStack

import pytest

import nnburst
from nnburst.hal._receipt import new_receipt
from nnburst_server.daemon.catalogue.receipts import sign


def test_a_withdrawn_receipt_cannot_be_signed():
    with new_receipt() as receipt, ExitStack() as held:
        assert receipt.withdraw() == 0
        assert not sign(receipt.name, held, 7)


def test_a_client_waits_for_a_switch_that_has_begun(monkeypatch):
    waits = []
    with new_receipt() as receipt, ExitStack() as held:
        assert sign(receipt.name, held, 7)
        monkeypatch.setattr(
            "nnburst_shared.system.waiting.sleep", lambda _: waits.append(held.close())
        )
        assert (receipt.withdraw(), len(waits)) == (7, 1)


def test_only_an_empty_file_in_shared_memory_is_signed():
    with new_receipt() as receipt:
        with ExitStack() as held:
            assert sign(receipt.name, held, 7)
        for name in receipt.name, f"../shm/{receipt.name}":
            with ExitStack() as held, pytest.raises(nnburst.InvalidArgumentError):
                sign(name, held, 1)
        assert receipt.withdraw() == 7
