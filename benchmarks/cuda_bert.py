"""BERT-base as a .pt2 file, with random weights, beside eager PyTorch on the same GPU."""

from contextlib import ExitStack

import numpy as np

import nnburst
from nnburst.cli.timing import compare
from tests.support.drivers import Driver

from .rounds import all_rates, calls_per_second, mean_batch, start_clients

CLIENTS = 15, "benchmarks.cuda_bert_client"
LENGTHS = range(16, 129)


def text(length):
    ids = np.random.default_rng(length).integers(1000, 30000, (1, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids)}


def eager(network):
    import torch

    def run(feeds):
        with torch.no_grad():
            tensors = {name: torch.from_numpy(array).cuda() for name, array in feeds.items()}
            return network(**tensors).last_hidden_state.cpu().numpy()

    return run


def export(folder):
    """Saves the model both ways, and the right answers. Returns the eager one."""
    import torch
    import transformers

    torch.manual_seed(0)
    network = transformers.BertModel(transformers.BertConfig()).eval()
    examples = {name: torch.from_numpy(array).repeat(2, 1) for name, array in text(32).items()}
    extents = {0: torch.export.Dim("batch", max=64), 1: torch.export.Dim("length", max=512)}
    dynamic = dict.fromkeys(examples, extents)
    program = torch.export.export(network, (), examples, dynamic_shapes=dynamic)
    torch.export.save(program, folder / "bert.pt2")
    torch.save(network, folder / "bert.pt")
    run = eager(network.cuda())
    np.savez(folder / "expected.npz", **{str(length): run(text(length)) for length in LENGTHS})
    return run


def one_client(report, folder, private):
    feeds = text(128)
    with (
        Driver(folder) as driver,
        nnburst.load(folder / "bert.pt2", address=driver.address, device="cuda") as model,
    ):
        for _ in range(3):
            found = model.run(feeds)["last_hidden_state"]
            np.testing.assert_allclose(found, private(feeds), atol=1e-3)
        driver.await_rest()
        ways = {"eager": lambda: private(feeds), "ours": lambda: model.run(feeds)}
        runs = [compare(ways, 0.5) for _ in range(5)]
    base, ours = (np.array([run[way].median_us for run in runs]) for way in ways)
    report.heading(f"BERT-base on CUDA, one client, 128 tokens: eager {np.median(base):.0f} µs")
    detail = f"{np.median(ours):.0f} µs, worst run {max(ours / base):.2f}"
    report.row("latency", np.median(ours / base), detail, at_most=0.5)


def many_clients(report, folder):
    with ExitStack() as stack:
        private = start_clients(stack, *CLIENTS, folder, "eager")
        for dtype, target in ("float32", 3.5), ("float16", None):
            with Driver(folder) as driver, ExitStack() as own:
                clients = start_clients(own, *CLIENTS, folder, driver.address, dtype, warms=False)
                first = [calls_per_second(clients, 1) for _ in range(4)]
                ours, base = all_rates(clients, private, rounds=5)
                mean = mean_batch(driver, "bert")
            report.heading(f"{CLIENTS[0]} clients, {dtype}: eager {np.median(base):.0f} calls/s")
            detail = (
                f"least {min(ours / base):.2f}; {np.median(ours):.0f} calls/s in batches of "
                f"{mean:.1f}"
            )
            report.row("of private copies", np.median(ours / base), detail, at_least=target)
            detail = f"{', '.join(f'{rate:.0f}' for rate in first)} calls/s"
            report.row(
                "in the worst of its first seconds", min(first) / np.median(base), detail, None, 1
            )


def against_private_copies(report, folder):
    one_client(report, folder, export(folder))
    many_clients(report, folder)
