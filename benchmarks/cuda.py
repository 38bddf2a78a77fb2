"""ResNet-18 as a .pt2 file, beside PyTorch in-process on the same GPU. Needs torchvision."""

import subprocess
from contextlib import ExitStack

import numpy as np

import nnburst
from nnburst.cli.timing import compare
from tests.support.drivers import Driver

from .gpu import eager, reference_network
from .latency import figures
from .rounds import all_rates, calls_per_second, mean_batch, start_clients

CLIENTS = 15, "benchmarks.gpu_client"


def gpu_megabytes():
    query = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return int(subprocess.check_output(query))


def one_client(report, folder, network, image, expected):
    with Driver(folder) as driver, ExitStack() as stack:
        model = nnburst.load(folder / "resnet18.pt2", address=driver.address, device="cuda")
        call, x = stack.enter_context(model).bind(image.shape), image.numpy()
        call.inputs["x"][...] = x
        for _ in range(3):
            call.run()
            for answer in call.outputs["output"], model.run(x)["output"]:
                np.testing.assert_allclose(answer, expected, atol=0.01 * np.abs(expected).max())
        driver.await_rest()
        ours = {"call.run()": call.run, "model.run()": lambda: model.run(x)}
        found = compare({"eager": eager(network, image), **ours}, 2.0)
    base = found.pop("eager")
    report.heading(f"ResNet-18 on CUDA, one client: eager PyTorch {figures(base)}")
    for label, latency in found.items():
        report.row(label, latency.median_us / base.median_us, figures(latency), 0.4)


def many_clients(report, folder):
    with Driver(folder) as driver, ExitStack() as stack:
        sides, memory = [], []
        for way in driver.address, "eager", "graph":
            before = gpu_megabytes()
            sides.append(start_clients(stack, *CLIENTS, folder, way))
            calls_per_second(sides[-1], 3)
            memory.append(gpu_megabytes() - before)
        sides.append(start_clients(stack, *CLIENTS, folder, driver.address, "2"))
        rates = all_rates(*sides, rounds=5)
        mean = mean_batch(driver, "resnet18")
    ours, private, graphs, doubled = np.median(rates, axis=1)
    report.heading(f"{CLIENTS[0]} processes that send single images, in batches of {mean:.1f}")
    report.row("images per second", ours, f"least {rates[0].min():.0f}", at_least=9000)
    report.row(
        "with two calls in flight each",
        2 * doubled,
        f"least {2 * rates[3].min():.0f}",
        at_least=12000,
    )
    report.row("of private eager copies", ours / private, f"{private:.0f} images/s", at_least=4)
    report.row("of private copies with CUDA graphs", ours / graphs, f"{graphs:.0f} images/s")
    detail = f"{memory[0]} and {memory[1]} MiB; with graphs {memory[2]}"
    report.row("GPU memory, of the eager copies'", memory[0] / memory[1], detail, 0.25)


def save_resnet(folder):
    import torch

    network, image, expected = reference_network("resnet18")
    dynamic = [{0: torch.export.Dim("batch")}]
    program = torch.export.export(network, (torch.cat([image, image]),), dynamic_shapes=dynamic)
    torch.export.save(program, folder / "resnet18.pt2")
    torch.save(network, folder / "resnet18.pt")
    np.save(folder / "image.npy", image.numpy())
    np.save(folder / "expected.npy", expected)
    return network, image, expected


def against_private_copies(report, folder):
    one_client(report, folder, *save_resnet(folder))
    many_clients(report, folder)
