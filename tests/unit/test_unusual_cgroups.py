"""The kernel allows any byte but a newline in a cgroup's name."""

import os

import pytest

from nnburst_server.contexts.host_facts import cgroup_folders
from nnburst_shared.system import capacity


@pytest.mark.parametrize("name", [b"\xff", b"a\rb", b"a\x0cb"])
def test_a_cgroups_limits_are_found_whatever_its_name(tmp_path, monkeypatch, name):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_bytes(b"0::/%b\n" % name)
    (own := tmp_path / "sys/fs/cgroup" / os.fsdecode(name)).mkdir(parents=True)
    (own / "pids.max").write_text("7\n")
    assert cgroup_folders("cpu", tmp_path)[0] == own

    def within(path):
        is_kernels = path.startswith(("/proc/", "/sys/"))
        return type(tmp_path)(f"{tmp_path}{path}" if is_kernels else path)

    monkeypatch.setattr(capacity, "Path", within)
    assert capacity.threads() == 7
