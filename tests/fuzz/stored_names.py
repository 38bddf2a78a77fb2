"""A stored name's record is passed over, or gives a version that can be stored again.

Reading it must neither raise nor hang. The types of its settings are trusted, as the daemon's own.
"""

import json
import logging
import shutil
import tempfile
from pathlib import Path
from types import SimpleNamespace

from nnburst_server.backends import DeviceInfo
from nnburst_server.daemon.catalogue import object_states, scratch_files, stored_versions
from nnburst_server.daemon.catalogue.stored_names import StoredNames
from nnburst_shared.contract.errors import InvalidArgumentError
from nnburst_shared.contract.types import DeviceType
from nnburst_shared.system import driver_folders

from .checks import JSON_VALUES, rewrite

_SAMPLES = Path(__file__).parents[1] / "data/stored/names1"
_FILES = "external", "single/model", "object/recipe", "object/state"
VALUES = [*JSON_VALUES, *(f'"FOLDER/{file}"' for file in _FILES), '{"a": ["float32", [1], 0]}']
_folder = tempfile.TemporaryDirectory()
_ROOT = Path(shutil.copytree(_SAMPLES, Path(_folder.name, "files")))
_ADDRESS = SimpleNamespace(path=f"{_folder.name}/driver.sock", is_held=False)
(_NAMES := Path(driver_folders.names_folder(_ADDRESS.path))).mkdir(0o700)


def _sample(path):
    """A version removes the folder that its record names. So it may name only the samples."""
    if path not in [f"FOLDER/{file}" for file in _FILES]:
        raise FileNotFoundError("it is no sample")
    return path.replace("FOLDER", str(_ROOT))


def _remove(folder, **keywords):
    if Path(folder).parent == Path(_folder.name):
        shutil.rmtree(folder, **keywords)


stored_versions._own, scratch_files.rmtree = _sample, _remove
object_states.SHM_DIRECTORY = _folder.name
driver_folders.sweep = lambda *_: None  # It would look through the folders of real drivers.
logging.disable()


def seeds():
    records = [path.read_bytes() for path in sorted(_SAMPLES.glob("records/*"))]
    return [*records, records[0] + records[1][:100]]


def run(data):
    rewrite(_NAMES / "name.json", data)
    for version, is_published in StoredNames(_ADDRESS).restore(find_device, lambda _: True):
        last = json.loads(data.split(b"\n")[-2])
        record = stored_versions.write_version(version, lambda _: "kept")
        fields = "name", "number", "idle_limit", "call_timeout", "configured", "device"
        found = [is_published, *(record[field] for field in fields)]
        assert json.dumps(found) == json.dumps([last[f] for f in ("is_published", *fields)])
        assert type(version.name) is str and version.replicas


def find_device(name):
    if name != "cpu":
        raise InvalidArgumentError("there is no such device")
    return DeviceInfo(name, DeviceType.CPU)
