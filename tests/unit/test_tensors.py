"""One conformance suite for the handles of every factory; the registry; memory groups."""

import mmap

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nnburst_server.contexts.cpu import CpuContext
from nnburst_server.tensors import (
    HOST,
    Allocator,
    EdgeStrategy,
    FactoryRegistry,
    HostFactory,
    MemoryGroup,
    MemoryManager,
    MemorySource,
    TensorHandle,
    TensorInfo,
)
from nnburst_shared.contract.errors import Error
from tests.support.needs import need_opencl

FLOAT = np.dtype("float32")
INFO = TensorInfo(FLOAT, (2, 3))
DATA = np.arange(6, dtype=FLOAT).reshape(2, 3)


def opencl_context():
    need_opencl()
    from nnburst_server.backends.opencl.context import OpenClContext

    return OpenClContext()


def registry_of(*contexts):
    registry = FactoryRegistry()
    for context in contexts:
        context.register_factories(registry)
    return registry


class Kind:
    def __init__(self, factory_id):
        context = opencl_context() if "opencl" in factory_id else CpuContext()
        context.shares_host_memory = True  # Importing is legal everywhere, and only pays there.
        self.factory, self.queue = registry_of(context).find(factory_id), context.create_queue()

    def tensor(self, info=INFO):
        return TensorHandle(self.factory, info)

    def filled(self):
        tensor = self.tensor()
        tensor.allocate()
        tensor.write(DATA)
        return tensor

    def content(self, tensor):
        array = np.empty(tensor.info.shape, FLOAT)
        tensor.read(array)
        self.queue.finish()
        return array.tolist()


@pytest.fixture(scope="module", params=["host", "shared_memory", "opencl", "opencl_import"])
def kind(request):
    return Kind(request.param)


@pytest.mark.parametrize("blocking", [True, False])
def test_a_mapping_reads_and_writes(kind, blocking):
    tensor = kind.filled()
    mapping = tensor.map(blocking)
    kind.queue.finish()
    assert mapping.tolist() == DATA.tolist()
    mapping += 1
    tensor.unmap()
    assert kind.content(tensor) == (DATA + 1).tolist()
    assert tensor.target == ("opencl" if "opencl" in kind.factory.id else "cpu")


@pytest.mark.parametrize("shape", [(), (0, 3)])
def test_scalars_and_empty_tensors(kind, shape):
    tensor = kind.tensor(TensorInfo(FLOAT, shape))
    tensor.allocate()
    tensor.write(np.ones(shape, FLOAT))
    assert tensor.map().tolist() == np.ones(shape).tolist()
    tensor.unmap()


def test_subtensors_are_views_that_follow_their_root(kind):
    root = kind.tensor()
    row = root.subtensor((3,), 3)
    cell = row.subtensor((1, 1), 1)
    cell.allocate()
    assert not cell.has_storage
    root.allocate()
    root.write(DATA)
    cell.write(np.float32([[9]]))
    cell.free()
    assert kind.content(row) == row.map().tolist() == [3, 9, 5]
    row.unmap()
    assert root.parent_handle is row.parent_handle is cell.parent_handle is root
    assert (root.is_subtensor, cell.is_subtensor) == (False, True)


def test_release_if_unused_waits_for_the_mark_and_the_last_subtensor(kind):
    tensor = kind.filled()
    tensor.release_if_unused()
    part = tensor.subtensor((2,))
    tensor.mark_unused()
    tensor.release_if_unused()
    assert kind.content(part) == [0, 1]
    del part
    tensor.release_if_unused()
    assert not tensor.has_storage


def test_free_drops_storage_and_mapping(kind):
    tensor = kind.filled()
    tensor.map()
    tensor.free()
    assert not tensor.has_storage
    tensor.allocate()
    assert tensor.map().shape == INFO.shape


def test_import_is_in_place_or_refused(kind):
    tensor, array = kind.tensor(), DATA.copy()
    assert not tensor.import_memory(np.ndarray((2, 3), FLOAT, bytearray(25), 1))
    assert not tensor.import_memory(np.asfortranarray(array))
    assert tensor.import_memory(array) == bool(kind.factory.import_sources)
    if tensor.has_storage:
        tensor.write(DATA + 1)
        tensor.map()
        assert array.tolist() == (DATA + 1).tolist()


def test_managed_tensors_have_storage_only_while_their_group_is_acquired(kind):
    manager = MemoryManager(kind.factory)
    group, (a, b, c) = MemoryGroup(manager), [kind.tensor() for _ in range(3)]
    a.manage(group)
    b.manage(group)
    a.allocate()
    c.manage(group)
    for early in lambda: group.acquired().__enter__(), a.allocate, a.map, a.free:
        with pytest.raises(Error):
            early()
    b.allocate()
    c.allocate()
    with pytest.raises(Error, match="not been acquired"), group.acquired():
        pass
    manager.acquire()
    with group.acquired():
        a.write(DATA)
        b.write(-DATA)
        assert (kind.content(c), kind.content(b)) == (DATA.tolist(), (-DATA).tolist())
    assert not a.has_storage
    assert (manager.allocated_bytes, group.peak_bytes, group.total_bytes) == (48, 48, 72)
    manager.release()
    assert manager.allocated_bytes == 0


@pytest.mark.parametrize(
    "misuse",
    [
        lambda t: (t.map(), t.map()),
        lambda t: t.unmap(),
        lambda t: t.allocate(),
        lambda t: (t.free(), t.map()),
        lambda t: t.import_memory(DATA.copy()),
        lambda t: t.manage(MemoryGroup(MemoryManager(t.factory))),
        lambda t: t.subtensor((4,), 3),
        lambda t: t.subtensor((1,), -1),
        lambda t: t.subtensor((2, 3)).import_memory(DATA.copy()),
        lambda t: t.write(DATA.T),
        lambda t: t.read(np.empty((2, 3))),
    ],
)
def test_misuse_raises(kind, misuse):
    with pytest.raises(Error):
        misuse(kind.filled())


@given(st.lists(st.tuples(st.integers(0, 99), st.integers(0, 4)), max_size=30))
def test_tensors_that_live_together_never_share_storage(tensors):
    factory = HostFactory(Allocator())
    manager = MemoryManager(factory)
    group, live, together = MemoryGroup(manager), [], []
    for size, closes in tensors:
        live.append(TensorHandle(factory, TensorInfo(FLOAT, (size,))))
        live[-1].manage(group)
        together.append(list(live))
        if closes < len(live):
            live.pop(closes).allocate()
    for tensor in live:
        tensor.allocate()
    manager.acquire()
    with group.acquired():
        for moment in together:
            for number, tensor in enumerate(moment):
                tensor.array[...] = number
            assert all((tensor.array == number).all() for number, tensor in enumerate(moment))
    assert group.peak_bytes <= group.total_bytes


@pytest.mark.parametrize(("offset", "imports"), [(0, True), (4, True), (2, False)])
def test_aligned_request_memory_is_imported_and_the_rest_copied(offset, imports):
    region = memoryview(mmap.mmap(-1, 64))[offset : offset + INFO.nbytes]
    handle, is_imported = registry_of(CpuContext()).handle_for(region, INFO, HOST)
    handle.write(DATA)
    assert is_imported == any(region) == imports


def test_registry_keeps_the_first_of_an_id_and_looks_up_by_source():
    first = CpuContext()
    registry = registry_of(first, CpuContext())
    assert registry.find(HOST) is first.factory
    assert registry.find(HOST, MemorySource.MALLOC) is registry.find("other") is None
    assert registry.find("shared_memory", MemorySource.MALLOC)


@pytest.mark.parametrize(
    ("shares", "from_host"), [(True, EdgeStrategy.IMPORT), (False, EdgeStrategy.COPY)]
)
def test_edges(shares, from_host):
    context = opencl_context()
    context.shares_host_memory = shares
    registry = registry_of(CpuContext(), context)
    assert registry.edge(HOST, "opencl")[0] == from_host
    assert registry.edge("opencl", "opencl")[0] == EdgeStrategy.DIRECT
    assert registry.edge("shared_memory", HOST)[0] == EdgeStrategy.DIRECT


def test_managers_are_acquired_by_the_first_user_and_released_by_the_last():
    registry, manager = FactoryRegistry(), MemoryManager(HostFactory(Allocator()))
    registry.register_manager(manager)
    registry.acquire_memory()
    registry.acquire_memory()
    with manager.lend([100]):
        pass
    registry.release_memory()
    assert manager.allocated_bytes == 100
    registry.release_memory()
    assert manager.allocated_bytes == 0
    with pytest.raises(Error):
        registry.release_memory()
