"""A client that damages the message of its call spoils only that call."""

import numpy as np
import pytest

import nnburst
from nnburst._calls.message_workspace import MessageWorkspace
from nnburst_shared.objects.messages import ENTRY, IN_MESSAGE


def test_a_message_that_is_shorter_than_its_header(start_driver, share, monkeypatch):
    def write(workspace, *_):
        workspace._resize(8, 1)
        return workspace._place((), ())

    driver = start_driver()
    careless, other = (share("builtins:list", driver, name="list") for _ in range(2))
    other.append(1)
    with monkeypatch.context() as patch, pytest.raises(nnburst.InvalidArgumentError):
        patch.setattr(MessageWorkspace, "write", write)
        careless.append(2)
    assert other.copy() == [1]


def test_a_buffer_with_an_impossible_length(start_driver, share, monkeypatch):
    def write(workspace, *args, real=MessageWorkspace.write):
        placed = real(workspace, *args)
        ENTRY.pack_into(*workspace.lent[:2], IN_MESSAGE, 0, 2**64 - 1)
        return placed

    driver = start_driver()
    careless = share("builtins:list", driver, name="list")
    with monkeypatch.context() as patch, pytest.raises(nnburst.InvalidArgumentError):
        patch.setattr(MessageWorkspace, "write", write)
        careless.append(np.zeros(1000))
    assert driver.model("list")["bytes_copied"] < 10**6
