"""A Ray cluster of two nodes, "near" and "far", each of which starts a driver of its own."""

import os
from contextlib import contextmanager

import ray
from ray.cluster_utils import Cluster

from nnburst_shared.system.address import default_path
from tests.support.drivers import cli


@contextmanager
def two_nodes(folder):
    """Yields the socket of each node's driver. This process is on "near"."""
    cluster, sockets = Cluster(), {}

    def move_to(name):
        (folder / name).mkdir(exist_ok=True)
        os.environ["XDG_RUNTIME_DIR"] = os.environ["XDG_CACHE_HOME"] = str(folder / name)

    try:
        for name in "near", "far":
            move_to(name)
            sockets[name] = default_path()
            first = {"include_dashboard": False} if name == "near" else {}
            cluster.add_node(num_cpus=2, resources={name: 9}, object_store_memory=10**8, **first)
        move_to("near")
        ray.init(cluster.address)
        yield sockets
    finally:
        ray.shutdown()
        cluster.shutdown()
        for path in sockets.values():
            cli("stop", "--address", path)


def on(node, remote):
    return remote.options(resources={node: 1})
