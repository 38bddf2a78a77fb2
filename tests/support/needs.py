"""What some tests need. Without it they skip, except in CI, where they fail."""

import os
import subprocess

import pytest

IN_CI = bool(os.environ.get("CI"))


def need(is_there, what):
    if not is_there:
        (pytest.fail if IN_CI else pytest.skip)(f"needs {what}")


def own_shm(size):
    """A command prefix that gives a process a /dev/shm of its own."""
    mount = f'mount -t tmpfs -o size={size} tmpfs /dev/shm && exec "$@"'
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh"]
    need(subprocess.run([*prefix, "true"], capture_output=True).returncode == 0, "namespaces")
    return prefix
