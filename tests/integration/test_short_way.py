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


@pytest.mark.parametrize("engine", ["in C", "in Python"])
def test_in_the_worker(start_driver, saved, puppet, folder, engine):
    need(polling.is_available(), "the polling extension")
    (folder / "sitecustomize.py").write_text(
        f"""
import sys, threading
def trace(frame, event, _):
    name = frame.f_globals.get("__name__", "")
    is_executor = threading.current_thread().name == "executor"
    if event == "call" and name.startswith("nnburst_s") and is_executor:
        print("|" if frame.f_code.co_name == "_work" else "", name, file=log, flush=True)
if "nnburst_server" in sys.orig_argv:
    log = open({str(folder / "ways")!r}, "a")
    threading.setprofile(trace)
"""
    )
    own = start_driver(prefix=["env", f"PYTHONPATH={folder}:{PLUGIN}"])
    path = saved(models.relu()) if engine == "in C" else puppet().path
    with nnburst.load(path, address=own.address) as model, model.bind() as call:

        def has_a_short_way():
            (folder / "ways").write_text("")
            for _ in range(200):
                call.run()
            ways = [set(way.split()) for way in (folder / "ways").read_text().split("|")]
            if engine == "in C":
                return not any(ways)
            return any(len(way) <= 4 and "nnburst_server.worker.burst" in way for way in ways[1:-1])

        eventually(has_a_short_way)
