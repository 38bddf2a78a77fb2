"""A damaged record is passed over, so that the daemon starts and serves the other names."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from nnburst_server.backends import DeviceInfo
from nnburst_server.daemon.catalogue.stored_names import StoredNames
from nnburst_shared.contract.types import DeviceType

SAMPLES = Path(__file__).parents[1] / "data/stored/names1"
DAMAGES = {
    "a missing key": lambda record: record.pop("is_published"),
    "a list for a table": lambda record: record["object"].update(code=[]),
    "no name": lambda record: record.update(name=None),
    "no replica": lambda record: record["object"].update(replicas=0),
    "too many replicas": lambda record: record["object"].update(replicas=1000),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_it_is_logged_and_stays_on_disk(tmp_path, caplog, damage):
    files = shutil.copytree(SAMPLES, tmp_path / "files")
    texts = (path.read_text().replace("FOLDER", str(files)) for path in files.glob("records/*"))
    [record] = (record for record in map(json.loads, texts) if record["object"])
    DAMAGES[damage](record)
    (tmp_path / "socket.names").mkdir(0o700)
    (path := tmp_path / "socket.names/a.json").write_text(json.dumps(record) + "\n")
    names = StoredNames(SimpleNamespace(path=str(tmp_path / "socket"), is_held=True))
    assert names.restore(lambda name: DeviceInfo(name, DeviceType.CPU), lambda _: True) == []
    assert "cannot be brought back" in caplog.text and path.exists()
