"""Where the kernel keeps the limits that apply to this process."""

import os
from contextlib import suppress
from pathlib import Path


def cgroup_folders(controller: str, root: Path = Path("/")) -> list[Path]:
    """Of this process's cgroup and each above it, in either version of cgroups."""
    folders, memberships = [], []
    with suppress(OSError):
        memberships = (root / "proc/self/cgroup").read_bytes().split(b"\n")
    for membership in filter(None, memberships):
        _, controllers, group = os.fsdecode(membership).split(":", 2)
        if not controllers or controller in controllers.split(","):
            levels = (own := Path(group.lstrip("/"))), *own.parents
            folders += [root / "sys/fs/cgroup" / controllers / level for level in levels]
    return folders
