"""What some tests need. Without it they skip, except in CI, where they fail."""

import functools
import importlib.util
import os
import subprocess
import sys

import pytest

IN_CI = bool(os.environ.get("CI"))


def need(is_there, what):
    if not is_there:
        (pytest.fail if IN_CI else pytest.skip)(f"needs {what}")


def need_module(name):
    need(importlib.util.find_spec(name.partition(".")[0]), name)
    return importlib.import_module(name)


def need_hub_model(name):
    """Only CI downloads it."""
    cached = need_module("huggingface_hub").try_to_load_from_cache(name, "model.safetensors")
    need(IN_CI or isinstance(cached, str), name)


@functools.cache
def _has_opencl():
    probe = "import pyopencl; assert pyopencl.get_platforms()"
    return subprocess.run([sys.executable, "-c", probe], capture_output=True).returncode == 0


def need_opencl():
    need(_has_opencl(), "the opencl extra and an OpenCL runtime, such as pocl-opencl-icd")


def own_shm(size):
    """A command prefix that gives a process a /dev/shm of its own."""
    mount = f'mount -t tmpfs -o size={size} tmpfs /dev/shm && exec "$@"'
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh"]
    need(subprocess.run([*prefix, "true"], capture_output=True).returncode == 0, "namespaces")
    return prefix


def only_loopback():
    """A command prefix that gives a process a network of its own, with nothing but loopback."""
    setup = 'ip link set lo up && exec "$@"'
    prefix = ["unshare", "--map-root-user", "--net", "sh", "-c", setup, "sh"]
    works = subprocess.run([*prefix, "true"], capture_output=True).returncode == 0
    need(works, "network namespaces and iproute2")
    return prefix
