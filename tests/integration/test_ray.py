import pytest

from tests.support.drivers import ROOT
from tests.support.ray_cluster import run_with_ray

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]


def test_two_nodes_load_once_each_and_outlive_a_killed_driver(folder, monkeypatch):
    monkeypatch.delenv("NNBURST_ADDRESS", raising=False)
    run_with_ray(ROOT / "tests/support/two_nodes.py", folder, folder=folder)


def test_the_ray_data_example(on_demand, folder):
    assert f"digits read: {[400] * 10}" in run_with_ray(
        ROOT / "examples/ray_data.py", folder=folder
    )
