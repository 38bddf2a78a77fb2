"""FOLDER REQUIREMENT: proxies in the tasks of a Ray cluster of two nodes."""

import sys
from pathlib import Path

import pytest
import ray

import nnburst
from tests.support.cluster import on, two_nodes
from tests.support.drivers import Driver

folder, wanted = Path(sys.argv[1]), sys.argv[2]
GUEST, QUESTION = "tests.support.guest:Guest", "os.getpid(), sys.prefix, get('library').version"


@ray.remote(max_calls=1)  # A new process for each task, as on a GPU.
def ask(guest, question=QUESTION):
    return guest.evaluate(question)


@ray.remote
def pass_on(guest):
    return guest


def answer(node, *arguments):
    return ray.get(on(node, ask).remote(*arguments))


with two_nodes(folder) as sockets, Driver(folder) as own:
    settings = {"requirements": [wanted], "address": own.address}
    pure = nnburst.share(GUEST, name="pure", stateful=False, **settings)
    assert answer("near", pure) == pure.evaluate(QUESTION)
    [(_, prefix, version)] = {answer("far", pure) for _ in range(3)}
    assert prefix.startswith(str(folder / "far")) and version == "1.0"
    assert Path(f"{sockets['far']}.logs/driver.log").read_text().count("is ready") == 1

    changed = nnburst.share(GUEST, **settings)
    pid = changed.evaluate("os.getpid()")
    unbuilt = nnburst.share(GUEST, stateful=True, wait=False, **settings)
    nnburst.update("pure", {"w": 1}, address=own.address)
    assert answer("near", changed, "os.getpid()") == pid
    for bound in changed, unbuilt, pure, on("near", pass_on).remote(pure):
        with pytest.raises(nnburst.InvalidArgumentError, match="only its own Ray node"):
            answer("far", bound)
