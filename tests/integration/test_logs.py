"""`nnburst logs`."""

import ctypes
import logging
import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

import nnburst
from nnburst_server.daemon.supervision.logs import DRIVERS_BYTES, MODELS_BYTES, MOST_MODELS
from nnburst_shared.system import log_files
from tests.support import onnx_models as models
from tests.support.drivers import NNBURST, cli, kill, of_living
from tests.support.objects import Tool
from tests.support.puppet import CRASH
from tests.support.waiting import eventually


class Printer(Tool):
    def __init__(self, words="", fails=False):
        super().__init__()
        print(words)
        assert not fails, "the building has failed"

    def say(self, text, times=1):
        for number in range(times):
            print(text.format(number))


def logs(driver, *words):
    done = cli("logs", *words, "--address", driver.address)
    assert done.returncode == 0, done.stderr
    return done.stdout


def await_logged(driver, text):
    eventually(lambda: text in Path(log_files.drivers_log(driver.path)).read_text(errors="replace"))


def test_prints_native_writes_and_records(share, start_driver, name):
    driver = start_driver()  # Other tests read the common driver's log as text.

    def noisy(_):
        import urllib.request  # noqa: F401

        print("a print")
        ctypes.CDLL(None).puts(b"native stdout")
        os.write(2, b"native stderr \xff \x1b[31mred\x1b]0;title\x07\n")
        logging.info("the root's record")
        logging.getLogger("own.part").info("an own record")
        logging.getLogger("own.part").debug("too detailed")
        logging.getLogger("urllib.request").info("a library's chatter")
        logging.getLogger("urllib.request").warning("a library's warning")
        print("\r10%\r20%\r100%\nunfinished", end="", file=sys.stderr)

    share(Printer, driver, args=["another's line"], name=f"{name}-other")
    (tool := share(Tool, driver, name=name)).apply(noisy)
    await_logged(driver, "unfinished")
    own, whole = logs(driver, name), logs(driver)
    for text in "a print", "native stdout", "native stderr", "root's record", "library's warning":
        assert text in own and text in whole and text in driver.log.read_text(errors="replace")
    assert re.search(rf"(?m)^[-\d]+ [\d:,]+ INFO \[{tool.pid}\] own.part: an own record$", own)
    assert f"OUTPUT [{tool.pid}] 100%\n" in own and " red\\x1b]0;title\\x07" in own
    assert not re.search("too detailed|chatter|20%|another's line|listening", own)
    assert "another's line" in whole and f"{name!r} is ready" in own
    folder = Path(log_files.folder_of(driver.path))
    files = of_living(os.stat, (folder, *folder.iterdir())).values()
    assert len(files) > 1 and not any(file.st_mode & 0o077 for file in files)


@pytest.mark.parametrize(("level", "seen"), [(None, "w"), ("DEBUG", "diw")])
def test_basic_config_works_as_in_a_program(share, driver, name, level, seen):
    def build():
        log = logging.getLogger("own")
        logging.basicConfig(level=level, format="<%(message)s>")
        log.debug("d"), log.info("i"), log.warning("w")

    share(build, name=name)
    await_logged(driver, f"{name!r} is ready")
    eventually(lambda: "<w>" in logs(driver, name))
    assert "".join(re.findall(r"(?m)^.* <(.)>$", logs(driver, name))) == seen


def test_an_installed_factorys_records_are_its_own(share, driver, name, folder, monkeypatch):
    (installed := folder / "site-packages").mkdir()
    start = "import logging\nlogging.getLogger(__name__).info('hello')\n"
    (installed / "its_library.py").write_text(start)
    (installed / "its_package.py").write_text(f"import its_library\n{start}build = list")
    monkeypatch.syspath_prepend(installed)
    share("its_package:build", name=name)
    await_logged(driver, "its_package: hello")
    assert "its_library" not in logs(driver, name)


def test_earlier_workers_of_a_name(driver, name, publish):
    with pytest.raises(nnburst.InvalidArgumentError):
        publish(None, factory=Printer, args=["first", True])
    publish(None, factory=Printer, args=["second"])
    with nnburst.share(name=name, address=driver.address) as printer, pytest.raises(nnburst.Error):
        printer.apply(lambda _: (print("last words", end=""), os.kill(os.getpid(), signal.SIGKILL)))
    publish(None, factory=Printer, args=["third"], replicas=2)
    eventually(lambda: logs(driver, name).count("] third") == 2)
    story = "first", "the building has failed", "second", "last words", "SIGKILL", "third"
    assert re.search("(?s)" + ".*".join(story), logs(driver, name))


def test_a_files_crash_and_an_unknown_name(start_driver, puppet, saved):
    own, crashing = start_driver(), puppet()
    with nnburst.load(crashing.path, address=own.address) as model:
        with pytest.raises(nnburst.DeadObjectError):
            model.run(CRASH)
    nnburst.publish(long := "é" * 255, saved(models.relu()), address=own.address)
    own.stop()
    assert re.search(r"(?s)in segfault.*failed: .*SIGSEGV", logs(own, crashing.name))
    assert "is ready" in logs(own, long) and "segfault" not in logs(own, long)
    unknown = cli("logs", "nothing", "--address", own.address)
    assert unknown.returncode == 1 and f"logs of {crashing.name!r}, 'éé" in unknown.stderr
    assert "no driver has logged" in cli("logs", "--address", f"{own.path}2").stderr


def test_they_outlast_a_driver_on_demand(on_demand):
    with nnburst.share(Printer, args=["before the kill"], name="a/b") as printer:
        eventually(lambda: "before the kill" in cli("logs", "a/b").stdout)
        kill(psutil.Process(printer.pid).parent())
    with nnburst.share(Printer, name="a/b") as printer:
        printer.say("before the exit")
        assert cli("stop").returncode == 0
    for said in cli("logs", "a/b").stdout, cli("logs").stdout:
        assert said.count("before the kill") == said.count("before the exit") == 1


@pytest.mark.slow
def test_a_chatty_object_fills_nothing_though_nobody_reads_stderr(folder, cleanup):
    path = f"{folder}/s"
    serving = subprocess.Popen([*NNBURST, "serve", "--address", path], stderr=subprocess.PIPE)
    cleanup.enter_context(serving), cleanup.callback(serving.terminate)
    assert b"listening" in serving.stderr.readline()
    for number in range(MOST_MODELS + 5):
        Path(log_files.models_log(path, f"old{number}")).touch()
    with nnburst.share(Printer, name="chatty", address=path) as printer:
        before = psutil.Process(serving.pid).memory_info().rss
        printer.say("x" * 5000, 8000)
        printer.apply(lambda _: print("y" * 20_000_000, "the end"))
        assert psutil.Process(serving.pid).memory_info().rss < before + 10e6
    eventually(lambda: "the end" in cli("logs", "chatty", "--address", path).stdout)
    sizes = of_living(os.path.getsize, Path(log_files.folder_of(path)).iterdir())
    assert sum(sizes.values()) <= 2 * (DRIVERS_BYTES + MODELS_BYTES)
    assert len(log_files.models_logs(path)) == MOST_MODELS


@contextmanager
def following(driver, name):
    command = [*NNBURST, "logs", "-f", name, "--address", driver.address]
    pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, text=True, **pipes) as follower:
        try:
            yield follower
        finally:
            follower.kill()


@pytest.mark.slow
def test_following_across_rotations_and_a_restart(start_driver, share):
    own = start_driver()
    printer = share(Printer, on=own, args=["built"], name="p")
    await_logged(own, "built")
    with following(own, "p") as follower:
        lines = (line.split("] ", 1)[1].rstrip() for line in follower.stdout if "OUTPUT" in line)
        assert next(lines) == "built"
        for letter in "abcdef":
            printer.say(text := letter * 1000 + "{}", 80)
            assert [next(lines) for _ in range(80)] == list(map(text.format, range(80)))
        nnburst.release(printer)
        own.stop(), own.start()
        share(Printer, on=own, args=["built again"], name="p")
        assert next(lines) == "built again"
        follower.send_signal(signal.SIGINT)
        assert (follower.wait(), follower.stderr.read()) == (130, "")
