import mmap

import numpy as np
import pytest

from nnburst_server import tensors
from nnburst_server.tensors import MemorySource, TensorInfo
from nnburst_shared.errors import Error

INFO = TensorInfo(np.dtype("float32"), (2,))


@pytest.mark.parametrize(("offset", "imports"), [(0, True), (4, True), (2, False)])
def test_aligned_memory_is_imported_and_the_rest_copied(offset, imports):
    region = memoryview(mmap.mmap(-1, 64))[offset : offset + 8]
    handle, is_imported = tensors.default_registry().handle_for(region, INFO, tensors.HOST)
    handle.map()[...] = 1
    assert is_imported == any(region) == imports


def test_registry_keeps_the_first_of_an_id_and_looks_up_by_source():
    registry, first = tensors.FactoryRegistry(), tensors.HostFactory()
    registry.register(first)
    registry.register(tensors.HostFactory())
    assert registry.find(tensors.HOST) is first
    assert registry.find(tensors.HOST, MemorySource.MALLOC) is None
    assert not registry.handle_for(memoryview(bytearray(8)), INFO, tensors.HOST)[1]


def test_mapping_without_storage_raises():
    with pytest.raises(Error, match="no storage"):
        tensors.HostFactory().create(INFO).map()
