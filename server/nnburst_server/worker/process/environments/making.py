"""Has uv make a virtual environment for some requirements, once, in the user's cache."""

import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from nnburst_shared.contract.errors import InvalidArgumentError, os_errors
from nnburst_shared.objects.environments import UV_CHOICES

from .interpreters import examine, variables_for_another_python

_FOR_THE_WORKER = "numpy>=1.26"
_FINISHED = "nnburst-requirements.txt"
"""It is written last. An environment without it was left half made."""
_MOST_QUOTED_CHARACTERS = 6000


def environment_with(requirements: Sequence[str], python: str) -> str:
    """Returns its interpreter. `python` is what it is made from."""
    base = examine(python)
    choices = [os.environ.get(name) for name in UV_CHOICES]
    facts = os.path.realpath(base.executable), base.version, requirements, choices
    folder = _cache() / hashlib.sha256(ascii(facts).encode()).hexdigest()[:24]
    if not _is_whole(folder):
        action = f"cannot make an environment in {str(folder.parent)!r} (XDG_CACHE_HOME moves it)"
        with os_errors(action, InvalidArgumentError):
            folder.parent.mkdir(parents=True, exist_ok=True)
            with open(f"{folder}.lock", "w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if not _is_whole(folder):
                    _make(folder, requirements, base.executable, lock.fileno())
    return f"{folder}/bin/python"


def _cache() -> Path:
    chosen = os.environ.get("XDG_CACHE_HOME", "")
    root = chosen if os.path.isabs(chosen) else os.path.expanduser("~/.cache")
    return Path(root, "nnburst", "environments").absolute()


def _is_whole(folder: Path) -> bool:
    return all(os.path.exists(folder / part) for part in (_FINISHED, "bin/python"))


def _make(folder: Path, requirements: Sequence[str], python: str, lock: int) -> None:
    uv, wanted = _find_uv(), [*requirements, _FOR_THE_WORKER]
    with suppress(FileNotFoundError):
        (folder / _FINISHED).unlink(missing_ok=True)
        shutil.rmtree(folder)
    for arguments in (
        ["venv", "--no-project", "--python", python, str(folder)],
        ["pip", "install", "--python", f"{folder}/bin/python", "--", *wanted],
    ):
        if said := _run([uv, "--color=never", *arguments], folder.parent, lock):
            shutil.rmtree(folder, ignore_errors=True)
            raise InvalidArgumentError(
                f"uv cannot make an environment for {wanted!r:.1000}:\n{said}"
            )
    (folder / _FINISHED).write_text("".join(f"{line}\n" for line in wanted), "utf-8")


def _find_uv() -> str:
    with suppress(ImportError, AttributeError, FileNotFoundError):
        return str(import_module("uv").find_uv_bin())
    if found := shutil.which("uv"):
        return found
    raise InvalidArgumentError(
        "`requirements` needs uv; run pip install 'nnburst[uv]', "
        "or make an environment yourself and give it as `python`"
    )


def _run(command: Sequence[str], directory: Path, lock: int) -> str:
    """Returns "" if it succeeds, and otherwise what it said. All of that is logged too."""
    lines: deque[str] = deque(maxlen=200)
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        cwd=directory,  # So that no project's settings reach an environment that all share.
        env=variables_for_another_python(),
        pass_fds=[lock],  # If it outlives this process, nobody else may start meanwhile.
    ) as process:
        for line in process.stdout or ():
            sys.stderr.write(line)
            lines.append(line)
    said = "".join(lines).strip()[-_MOST_QUOTED_CHARACTERS:]
    return (said or f"it exited with status {process.returncode}") if process.returncode else ""
