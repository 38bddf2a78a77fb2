"""The kernel allows any byte but a newline in a cgroup's name."""

import os

import pytest

from nnburst_shared.system import capacity
from nnburst_shared.system.cgroups import cgroup_folders


@pytest.mark.parametrize("name", [b"\xff", b"a\rb", b"a\x0cb"])
def test_a_cgroups_limits_are_found_whatever_its_name(tmp_path, name):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_bytes(b"0::/%b\n" % name)
    (own := tmp_path / "sys/fs/cgroup" / os.fsdecode(name)).mkdir(parents=True)
    (own / "pids.max").write_text("7\n")
    assert cgroup_folders("cpu", tmp_path)[0] == own
    assert capacity.threads(tmp_path) == 7
