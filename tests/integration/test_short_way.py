"""A repeated call stays short enough for a newcomer to follow."""

import json

import pytest

import nnburst
from nnburst_shared.channel import polling
from tests.support import onnx_models as models
from tests.support.drivers import PLUGIN, run_client
from tests.support.needs import need
from tests.support.waiting import eventually

TRACER = """
import json, sys
def tracer():
    files = set()
    def trace(frame, event, _):
        if event == "call" and frame.f_globals.get("__name__", "").startswith("nnburst"):
            files.add(frame.f_globals["__name__"])
    return files, trace
"""


@pytest.mark.parametrize("call", ["model.run(x)", "model.run({'x': x})", "bound.run()"])
def test_in_the_client(driver, saved, call):
    need(polling.is_available(), "the polling extension")
    script = f"""{TRACER}
model = nnburst.load(sys.argv[1], address=sys.argv[2])
x, bound, ways = np.ones(64, np.float32), model.bind(), []
while len(ways) < 100 or (len(ways) < 100_000 and len(min(ways[-50:], key=len)) > 4):
    files, trace = tracer()
    sys.setprofile(trace)
    {call}
    sys.setprofile(None)
    ways.append(files)
print(json.dumps(sorted(min(ways[-50:], key=len))))
"""
    assert len(json.loads(run_client(script, saved(models.relu()), driver.address))) <= 4


def test_in_the_worker(start_driver, saved, folder):
    need(polling.is_available(), "the polling extension")
    (folder / "sitecustomize.py").write_text(
        f"""
import sys, threading
files = set()
def trace(frame, event, _):
    if event == "call" and frame.f_globals.get("__name__", "").startswith("nnburst"):
        if frame.f_code.co_name == "take":  # One call ends here, and the next begins.
            print(*files, file=log, flush=True)
            files.clear()
        files.update([frame.f_globals["__name__"], frame.f_back.f_globals["__name__"]])
if "nnburst_server.worker" in sys.orig_argv:
    log = open({str(folder / "ways")!r}, "a")
    threading.setprofile(trace)
"""
    )
    own = start_driver(prefix=["env", f"PYTHONPATH={folder}:{PLUGIN}"])
    with nnburst.load(saved(models.relu()), address=own.address) as model, model.bind() as call:

        def has_a_short_way():
            for _ in range(200):
                call.run()
            ways = [line.split() for line in (folder / "ways").read_text().splitlines()]
            return any(len(way) <= 4 and "execution" in str(way) for way in ways)

        eventually(has_a_short_way)
