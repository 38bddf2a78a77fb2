"""Other environments and other Pythons, for objects that bring their own packages."""

import functools
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy

from .needs import need, need_module

VERSION = "{}.{}".format(*sys.version_info)


def site_packages(environment):
    return next(Path(environment).glob("lib/python*/site-packages"))


def empty_environment(folder):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    return folder


def bare_environment(folder, **modules):
    """It has this Python, this NumPy and the given modules, and takes no download."""
    packages = site_packages(empty_environment(folder))
    for part in Path(numpy.__file__).parents[1].glob("numpy*"):
        (packages / part.name).symlink_to(part)
    for name, source in modules.items():
        (packages / f"{name}.py").write_text(source)
    return folder


def write_wheel(folder, name, version):
    """Of one module, which has its `version`. Returns the requirement that installs it."""
    path, facts = Path(folder, f"{name}-{version}-py3-none-any.whl"), f"{name}-{version}.dist-info"
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr(f"{name}.py", f"version = {version!r}")
        wheel.writestr(
            f"{facts}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}"
        )
        wheel.writestr(
            f"{facts}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any"
        )
        wheel.writestr(f"{facts}/RECORD", "")
    return f"{name} @ {path.as_uri()}"


def uv(*arguments):
    command = [need_module("uv").find_uv_bin(), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


@functools.cache
def uv_cache():
    """uv's own, with a NumPy in it. A test that moves nnburst's cache keeps this one."""
    resolved = uv("pip", "install", "--dry-run", "--reinstall", "--python", sys.executable, "numpy")
    need(resolved.returncode == 0, "a package index that uv can reach")
    return uv("cache", "dir").stdout.strip()


@functools.cache
def other_pythons():
    """By version, oldest first: those on the PATH and those of pyenv, except this one."""
    pyenv = Path(os.environ.get("PYENV_ROOT", "~/.pyenv")).expanduser()
    found = {}
    for version in {"3.11", "3.12", "3.13", "3.14"} - {VERSION}:
        name = f"python{version}"
        for python in filter(None, [*pyenv.glob(f"versions/*/bin/{name}"), shutil.which(name)]):
            if subprocess.run([python, "-Sc", ""], capture_output=True).returncode == 0:
                found[version] = str(python)
    return dict(sorted(found.items()))


def other_python(version):
    need(version in other_pythons(), f"Python {version}")
    return other_pythons()[version]
