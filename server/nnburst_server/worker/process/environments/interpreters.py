"""Asks another Python what it is, and refuses one in which a worker cannot run."""

import json
import os
import re
import subprocess
from typing import NamedTuple

from nnburst_shared.contract.errors import InvalidArgumentError, os_errors

_OLDEST_PYTHON, _OLDEST_NUMPY = [3, 11], [1, 26]
_OF_THE_CALLERS_PYTHON = "PYTHONHOME", "PYTHONPATH", "PYTHONPLATLIBDIR", "VIRTUAL_ENV"
_MARK = "nnburst found: "
# Any Python can run this. One that is too old must still say which it is.
_QUESTIONS = f"""
import sys
sys.path[:] = filter(None, sys.path)
import json, platform, sysconfig
try:
    import numpy
    numpy_facts = [numpy.__version__, ""]
except Exception as error:
    numpy_facts = ["", str(error)]
kind = platform.python_implementation()
if sysconfig.get_config_var("Py_GIL_DISABLED"):
    kind = "free-threaded " + kind
venv = sys.prefix if sys.prefix != getattr(sys, "base_prefix", sys.prefix) else ""
print("\\n{_MARK}" + json.dumps([sys.executable, kind, sys.version_info[:2], venv] + numpy_facts))
"""


class Interpreter(NamedTuple):
    executable: str
    kind: str
    version: list[int]
    virtual_environment: str
    numpy: str
    numpy_failure: str

    def check_numpy(self) -> None:
        if [int(part) for part in re.findall(r"\d+", self.numpy)[:2]] < _OLDEST_NUMPY:
            fault = f"has NumPy {self.numpy}"
            if not self.numpy:
                fault = f"cannot import NumPy ({self.numpy_failure[:2000]})"
            raise InvalidArgumentError(
                f"{self.executable!r} {fault}, and a worker needs NumPy 1.26 or later; "
                "install it there, or give `requirements`"
            )


def variables_for_another_python() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name not in _OF_THE_CALLERS_PYTHON}


def examine(python: str) -> Interpreter:
    with os_errors(f"cannot run the Python {python!r}", InvalidArgumentError):
        ran = subprocess.run(
            [python, "-c", _QUESTIONS],
            capture_output=True,
            text=True,
            errors="replace",
            env=variables_for_another_python(),
        )
    if not (answer := re.search(rf"^{_MARK}(\[.*\])$", ran.stdout, re.MULTILINE)):
        said = ran.stderr.strip()[-2000:] or f"it exited with status {ran.returncode}"
        raise InvalidArgumentError(f"{python!r} is no working Python: {said}")
    found = Interpreter(*json.loads(answer[1]))
    if found.kind != "CPython" or found.version < _OLDEST_PYTHON:
        raise InvalidArgumentError(
            f"{python!r} is {found.kind} {found.version[0]}.{found.version[1]}; "
            "a worker needs the usual CPython, 3.11 or later"
        )
    return found
