"""The worker starts in its caller's Python, gets the environment ready, and then executes that one.

It stays the same process. So the daemon supervises all of this as a part of the building.
"""

import json
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import NoReturn

from nnburst_shared.contract.errors import Error, InvalidArgumentError, os_errors
from nnburst_shared.objects.environments import package_folders
from nnburst_shared.system.paths import is_installed

from ....control import CALLERS_PYTHONPATH
from ....system import processes
from .interpreters import examine, variables_for_another_python
from .lending import lend_own_packages
from .making import environment_with


def enter(wanted: str, arguments: Sequence[str]) -> NoReturn:
    """`arguments` are those of `startup.run`."""
    _, _, daemon, _, _, control, *_ = arguments
    processes.die_with_parent(int(daemon))
    python, requirements = json.loads(wanted)
    try:
        if requirements is not None:
            python = environment_with(requirements, python or sys.executable)
        (found := examine(python)).check_numpy()
        variables = _variables(found.executable, found.virtual_environment)
        command = [found.executable, "-P", "-m", "nnburst_server.worker", *arguments]
        with os_errors(f"cannot run the Python {found.executable!r}", InvalidArgumentError):
            os.execve(found.executable, command, variables)
    except Error as error:
        _refuse_every_command(Connection(int(control)), error)


def _variables(python: str, virtual_environment: str) -> dict[str, str]:
    """As if the environment were activated, and with no way to the caller's packages."""
    variables = variables_for_another_python()
    variables["PYTHONPATH"] = lend_own_packages()
    variables["PATH"] = os.pathsep.join([os.path.dirname(python), *os.get_exec_path()])
    if virtual_environment:
        variables["VIRTUAL_ENV"] = virtual_environment
    given = variables[CALLERS_PYTHONPATH].split(os.pathsep)
    packages = package_folders(given)
    variables[CALLERS_PYTHONPATH] = os.pathsep.join(f for f in given if f not in packages)
    if libraries := variables.get("LD_LIBRARY_PATH"):  # Importing OpenCV adds a folder of its own.
        kept = (folder for folder in libraries.split(os.pathsep) if not is_installed(folder))
        variables["LD_LIBRARY_PATH"] = os.pathsep.join(kept)
    return variables


def _refuse_every_command(daemon: Connection, error: Error) -> NoReturn:
    """An exit would count as a crash, and tell the caller nothing."""
    with suppress(EOFError, OSError):
        while True:
            if number := daemon.recv()[0]:
                daemon.send((number, error))
    os._exit(0)
