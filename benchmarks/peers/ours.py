import nnburst

from .common import model_path


def connect(folder, x, number, bound=True, transport="channel"):
    address = f"unix:{folder}/driver.sock"
    model = nnburst.load(model_path(folder), address=address, threads=1, transport=transport)
    if not bound:
        feeds = {"x": x}
        return lambda: model.run(feeds)["y"]
    call = model.bind(x.shape)
    call.inputs["x"] = x
    return lambda: call.run() or call.outputs["y"]
