import sys

import pytest

from tests.support.drivers import ROOT
from tests.support.environments import uv, uv_cache, write_wheel
from tests.support.ray_cluster import run_with_ray

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]


def test_two_nodes_load_once_each_and_outlive_a_killed_driver(folder, monkeypatch):
    monkeypatch.delenv("NNBURST_ADDRESS", raising=False)
    run_with_ray(ROOT / "tests/support/two_nodes.py", folder, folder=folder)


def test_a_proxy_gets_the_object_of_its_node_with_its_requirements(folder, monkeypatch):
    monkeypatch.delenv("NNBURST_ADDRESS", raising=False)
    monkeypatch.setenv("UV_CACHE_DIR", uv_cache())
    # The cluster has no network, so NumPy must be in uv's cache.
    assert (
        uv(
            "pip", "install", "--python", sys.executable, "--target", folder / "t", "numpy"
        ).returncode
        == 0
    )
    monkeypatch.setenv("UV_OFFLINE", "1")
    wanted = write_wheel(folder, "library", "1.0")
    run_with_ray(ROOT / "tests/support/objects_on_nodes.py", folder, wanted, folder=folder)


def test_the_ray_data_example(on_demand, folder):
    assert f"digits read: {[400] * 10}" in run_with_ray(
        ROOT / "examples/ray_data.py", folder=folder
    )
