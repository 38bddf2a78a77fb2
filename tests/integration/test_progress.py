"""A caller on a terminal sees how a slow building goes."""

import json
import os
import pty
import re
import select
import signal
import subprocess
import sys
import termios

import pytest

from tests.support.drivers import NNBURST, ROOT, client, finish
from tests.support.needs import need_module
from tests.support.waiting import PATIENCE

FACTORY = "tests.support.slow_building:build"
ERASE = "\r\x1b[K"
WIDTH = 70


class Terminal:
    def __init__(self, command, cleanup):
        self._screen, stderr = pty.openpty()
        cleanup.callback(os.close, self._screen)
        termios.tcsetwinsize(stderr, (24, WIDTH))
        pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
        self.child = subprocess.Popen(command, stderr=stderr, cwd=ROOT, **pipes)
        cleanup.enter_context(self.child), cleanup.callback(self.child.kill)
        os.close(stderr)
        self._seen = b""

    def read(self, until="(?!)"):
        """All that has been written, once that matches or the child has ended."""
        while not re.search(until, self._seen.decode(errors="replace")):
            assert select.select([self._screen], [], [], PATIENCE)[0], self._seen
            try:
                self._seen += os.read(self._screen, 4096)
            except OSError:
                assert until == "(?!)", self._seen
                break
        return self._seen.decode(errors="replace")


@pytest.fixture
def on_terminal(driver, gate, name, cleanup, monkeypatch):
    monkeypatch.setenv("NNBURST_ADDRESS", driver.address)

    def start(source, *arguments):
        given = {"factory": FACTORY, "name": name, "args": [gate.getsockname(), *arguments]}
        source = f"import nnburst; given = {given!r}\n{source}"
        return Terminal([sys.executable, "-c", source], cleanup)

    return start


def test_callers_and_joiners_see_one_harmless_line(on_terminal, gate, name):
    text = "\x1b[31m50%\x1b[0m\x07 " + "漢" * 60
    first = on_terminal("kept = nnburst.share(**given); input()", text)
    with gate.accept()[0] as building, client("nnburst.share(name=sys.argv[1])", name) as piped:
        joiners = [
            on_terminal("nnburst.share(**given, wait=False).pid", text),
            on_terminal("nnburst.share(name=given['name'])", text),
        ]
        for terminal in first, *joiners:
            terminal.read(rf"building {name}, ([2-9]|\d\d) s: 50%\\x07 漢")
        building.close()
        assert finish(piped) == ""
    for terminal in joiners:
        before, *lines, after = terminal.read().split(ERASE)
        assert (before, after, terminal.child.wait()) == ("", "", 0)
        assert all(line.isprintable() and len(line) + line.count("漢") < WIDTH for line in lines)
    assert on_terminal("nnburst.share(**given)", text).read() == ""


def test_it_is_erased_before_an_error(on_terminal, gate):
    terminal = on_terminal("nnburst.publish(**given)", "almost", True)
    with gate.accept()[0]:
        terminal.read("almost")
    assert terminal.read().rpartition(ERASE)[2].startswith("Traceback")


def test_the_command_shows_a_hidden_bar_until_ctrl_c(on_terminal, gate, name, cleanup):
    need_module("tqdm")
    arguments = "--factory", FACTORY, "--args", json.dumps([gate.getsockname(), "a bar"])
    terminal = Terminal([*NNBURST, "publish", name, *arguments], cleanup)
    with gate.accept()[0]:
        terminal.read(f"building {name}, .* 7/10")
        terminal.child.send_signal(signal.SIGINT)
        shown = terminal.read()
    assert shown.endswith(ERASE) and "preparing" not in shown.partition("building")[2]
    assert terminal.child.wait() == 130
