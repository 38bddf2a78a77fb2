"""The targets against peers. Their sides take turns, so that a noisy moment spoils none alone."""

import statistics
from contextlib import ExitStack

import numpy as np

from nnburst.cli.timing import compare

from ..latency import GAP, SECONDS, figures
from . import matrix, roster
from .common import sample
from .roster import BOUND, IN_PROCESS, POLLING_ICEORYX, TRITON


def one_client(report, folder):
    x = sample(256, 0)
    with ExitStack() as stack:
        calls = {}
        for peer in IN_PROCESS, BOUND, POLLING_ICEORYX, TRITON:
            stack.enter_context(roster.server(peer, folder))
            calls[peer] = roster.call(peer, "connect", folder, x, 0)
            np.testing.assert_array_equal(calls[peer](), np.maximum(x, 0))
        stack.callback(calls.clear)
        found, paced = compare(calls, SECONDS), compare(calls, SECONDS, GAP)
    ours = found[BOUND]
    report.heading(f"Relu over 64 floats, bound: {figures(ours)}")
    for peer, least in (TRITON, 40), (POLLING_ICEORYX, 1):
        ratio = found[peer].median_us / ours.median_us
        report.row(f"times quicker than {peer}", ratio, figures(found[peer]), at_least=least)
    own = found[IN_PROCESS]
    report.row("p99, of the in-process p99", ours.p99_us / own.p99_us, figures(own), at_most=2)
    ours, own = paced[BOUND], paced[IN_PROCESS]
    detail = f"{ours.median_us:.1f} and {own.median_us:.1f} µs"
    report.row("2 ms apart, of in-process", ours.median_us / own.median_us, detail, at_most=3)


def many_clients(report, folder):
    with roster.server(BOUND, folder) as servers, ExitStack() as stack:
        clients = matrix.start_clients(stack, BOUND, folder, 64)
        matrix.tell(clients, "size", 256)
        rates = [
            [
                matrix.run_round(clients[:n], servers, folder, 0, 1)["calls_per_second"]
                for n in (64, 8)
            ]
            for _ in range(9)
        ]
    many, few = map(statistics.median, zip(*rates, strict=True))
    report.row(
        "throughput of 64 clients, of that of 8",
        many / few,
        f"{many} and {few} calls/s",
        at_least=0.8,
    )
