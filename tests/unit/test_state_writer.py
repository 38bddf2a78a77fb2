"""The files that carry updates. A worker may keep their pages, so none changes its size."""

import os
from types import SimpleNamespace

from nnburst.hal._states import StateWriter
from nnburst_shared.system.ownership import SHM_DIRECTORY


def test_a_spare_is_used_again_only_at_its_own_size():
    writer, files = StateWriter(), []
    try:
        for size in 5000, 5000, 100:
            with writer.shared(SimpleNamespace(size=size, write=len)) as state:
                writer.spare = f"{state.name}-spare"
                os.rename(
                    f"{SHM_DIRECTORY}/{state.name}", path := f"{SHM_DIRECTORY}/{writer.spare}"
                )
                files.append(os.open(path, os.O_RDONLY))
        assert os.path.sameopenfile(files[0], files[1])
        assert [os.fstat(file).st_size for file in files] == [0, 0, 100]
    finally:
        os.unlink(path)
        list(map(os.close, files))
