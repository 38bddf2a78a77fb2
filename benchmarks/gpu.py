"""OpenCL beside eager PyTorch on the same NVIDIA GPU. Needs torchvision and onnxscript."""

import numpy as np

import nnburst
from nnburst.cli.timing import compare
from tests.support.drivers import Driver

from .latency import figures

TARGETS = {"mobilenet_v2": 1.0, "resnet18": 1.5}
SHAPE = (1, 3, 224, 224)


def reference_network(name):
    """A torchvision network with random weights, an image, and its answer on the CPU."""
    import torch
    import torchvision

    network, image = getattr(torchvision.models, name)().cuda(), torch.randn(SHAPE)
    with torch.no_grad():
        for _ in range(30):  # Gives the batch norms statistics, so the answers are not all 0.
            network(torch.randn(8, *SHAPE[1:], device="cuda"))
        return network.cpu().eval(), image, network(image).numpy()


def eager(network, image):
    import torch

    network.cuda()
    return torch.inference_mode()(lambda: network(image.cuda()).cpu())


def against_pytorch(report, folder):
    import torch

    for name, target in TARGETS.items():
        (network, image, expected), path = reference_network(name), folder / f"{name}.onnx"
        names = {"input_names": ["x"], "output_names": ["y"]}
        torch.onnx.export(network, (image,), path, verbose=False, **names)
        with (
            Driver(folder) as driver,
            nnburst.load(path, address=driver.address, device="opencl") as model,
        ):
            call, x = model.bind(), image.numpy()
            call.inputs["x"][...] = x
            call.run()
            for answer in call.outputs["y"], model.run(x)["y"]:
                np.testing.assert_allclose(answer, expected, atol=1e-4 * np.abs(expected).max())
            driver.await_rest()
            ours = {"call.run()": call.run, "model.run()": lambda m=model, x=x: m.run(x)}
            found = compare({"eager": eager(network, image), **ours}, 2.0)
            row = driver.model(name)
            [device] = [d for d in driver.status()["devices"] if d["name"] == "opencl"]
        assert list(row["placement"]) == ["opencl"], row["placement"]
        base = found.pop("eager")
        report.heading(
            f"{name}, {row['placement']['opencl']} nodes on {device['capabilities']['hardware']}: "
            f"eager PyTorch {torch.__version__} {figures(base)}"
        )
        for label, latency in found.items():
            report.row(label, latency.median_us / base.median_us, figures(latency), target)
        planned, total = row["planned_bytes"], row["intermediate_bytes"]
        report.row(
            "planned peak, of all intermediates", planned / total, f"{planned} of {total} bytes"
        )
