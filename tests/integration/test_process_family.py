"""What the daemon reads about a worker whose threads come and go."""

import os

from nnburst_server.daemon.supervision.process_memory import family_of
from nnburst_server.system.processes import read_of_threads
from tests.support.drivers import client

CHURNING = """
    import subprocess, threading

    def churn():
        while True:
            (thread := threading.Thread(target=int)).start()
            thread.join()

    child = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
    threading.Thread(target=churn, daemon=True).start()
    print(child.pid)
    input()
"""


def test_a_thread_that_ends_hides_no_child():
    with client(CHURNING) as parent:
        family = parent.pid, int(parent.stdout.readline())
        assert {tuple(family_of(parent.pid)) for _ in range(3000)} == {family}
    assert family_of(parent.pid) == [parent.pid]


def test_a_thread_that_ends_hides_no_other(monkeypatch):
    monkeypatch.setattr(os, "listdir", lambda _: ["0", str(os.getpid())])
    [(thread, stat)] = read_of_threads(os.getpid(), "stat")
    assert thread == int(stat.split()[0]) == os.getpid()
