"""A repeated call runs no Python in the worker."""

import nnburst
from nnburst_shared.channel import polling
from tests.support import onnx_models as models
from tests.support.needs import need
from tests.support.waiting import eventually


def test_the_loop_takes_over(start_driver, saved, folder):
    need(polling.is_available(), "the polling extension")
    (folder / "sitecustomize.py").write_text(
        f"""
import sys, threading
def trace(frame, event, _):
    name = frame.f_globals.get("__name__", "")
    is_executor = threading.current_thread().name == "executor"
    if event == "call" and name.startswith("nnburst_s") and is_executor:
        print(name, file=log, flush=True)
if "nnburst_server" in sys.orig_argv:
    log = open({str(folder / "ways")!r}, "a")
    threading.setprofile(trace)
"""
    )
    own = start_driver(prefix=["env", f"PYTHONPATH={folder}"])
    with nnburst.load(saved(models.relu()), address=own.address) as model, model.bind() as call:

        def modules_of(calls):
            (folder / "ways").write_text("")
            for _ in range(calls):
                call.run()
            return (folder / "ways").read_text()

        assert modules_of(2)
        eventually(lambda: not modules_of(200))
