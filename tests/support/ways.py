"""Every way to call a model whose input is `x` and whose output is `y`."""

import asyncio

WAYS = ["run", "run_async", "bound run", "bound run_async", "start and wait"]


def caller(way, model, shape=None):
    """Returns a function from `x` and a timeout to `y`."""
    if way == "run":
        return lambda x, timeout=None: model.run(x, timeout=timeout)["y"]
    if way == "run_async":
        return lambda x, timeout=None: asyncio.run(model.run_async(x, timeout=timeout))["y"]
    call = model.bind(shape)

    def run(x, timeout=None):
        call.inputs["x"] = x
        if way == "bound run":
            call.run(timeout)
        elif way == "bound run_async":
            asyncio.run(call.run_async(timeout))
        else:
            call.start(timeout)
            call.wait()
        return call.outputs["y"].copy()

    return run
