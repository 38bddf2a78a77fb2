"""Sizes as users write them, the memory that is left, and which models go."""

import pytest

from nnburst import InvalidArgumentError
from nnburst_server.daemon.catalogue.room import Resident, choose_victims
from nnburst_server.daemon.supervision.process_memory import free_bytes
from nnburst_shared.contract.sizes import parse_size


@pytest.mark.parametrize(
    ("given", "size"),
    [
        *((text, 1_500_000_000) for text in ("1.5G", "1.5gb", " 1500 MB ", "1500000000", 1.5e9)),
        *((text, 1 << 29) for text in ("512Mi", "0.5 GiB", 1 << 29)),
    ],
)
def test_sizes(given, size):
    assert parse_size(given, "it") == size


@pytest.mark.parametrize("given", ["", "G", "1,5G", "-1G", "4GG", "nan", "50%", 0, True, None, "4"])
def test_bad_sizes(given):
    with pytest.raises(InvalidArgumentError, match="4G"):
        parse_size(given, "it")


def test_a_machine_that_hides_its_memory_is_not_full(tmp_path):
    assert free_bytes(tmp_path) > 10**15


def test_the_least_recently_used_go_but_no_more_than_needed():
    residents = [Resident(*row) for row in (("a", 3, 2, 0), ("b", 3, 1, 0), ("new", 9, 0, 11))]
    found = [choose_victims(residents, needed, now=10) for needed in (0, 3, 4, 99)]
    assert found == [[], ["b"], ["b", "a"], ["b", "a"]]


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": 1000, "a/memory.current": 700}),
        (
            "4:memory:/a",
            {"memory/a/memory.limit_in_bytes": 1000, "memory/a/memory.usage_in_bytes": 700},
        ),
    ],
)
def test_a_cgroups_limit_counts_and_its_cache_does_not(tmp_path, membership, files):
    written = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    stat = next(reversed(written)).rpartition("/")[0] + "/memory.stat"
    written[stat] = "\n".join(
        f"{key} {size}\ntotal_{key} {size}"
        for key, size in (
            ("active_file", 7),
            ("inactive_file", 46),
            ("file_mapped", 3),
            ("mapped_file", 3),
        )
    )
    written |= {
        "proc/self/cgroup": membership,
        "proc/meminfo": "MemTotal: 9 kB\nMemAvailable: 8 kB",
    }
    for name, text in written.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert free_bytes(tmp_path) == 1000 - 700 + 50 - 100
