"""`share`, LitServe, a multiprocessing manager and private copies, on one SentenceTransformer."""

import os
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress

import numpy as np
import psutil

from tests.support.drivers import ROOT, Driver
from tests.support.waiting import eventually

from .rounds import calls_per_second, start_clients
from .sharing import CLIENT, save_expected
from .sharing_client import SENTENCES
from .sharing_servers import CLIENTS
from .throughput import megabytes


@contextmanager
def server(peer, folder):
    command = [sys.executable, "-m", "benchmarks.sharing_servers", peer, f"{folder}/{peer}.sock"]
    with psutil.Popen([*command, SENTENCES[1]], cwd=ROOT, stdout=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            for number in signal.SIGSTOP, signal.SIGKILL:  # So that none reports another's end.
                signal_all(process, number)


def signal_all(parent, number):
    for process in *parent.children(recursive=True), parent:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def answers(peer, folder):
    with suppress(OSError, KeyError):
        return len(CLIENTS[peer](f"{folder}/{peer}.sock").encode(["a text"]))


def sentence_encoder(report, folder):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with Driver(folder) as driver, ExitStack() as stack:
        servers = {peer: stack.enter_context(server(peer, folder)) for peer in CLIENTS}
        save_expected(folder, "sentences")
        for peer in CLIENTS:
            eventually(lambda peer=peer: answers(peer, folder), 120)
        ways = {"private copies": "private", "share": driver.address} | {p: p for p in CLIENTS}
        sides = {
            n: start_clients(stack, 8, CLIENT, "sentences", folder, w) for n, w in ways.items()
        }

        def one_round(name, count):
            # LitServe polls its queue while it is idle, which would slow the other sides.
            signal_all(
                servers["LitServe"], signal.SIGCONT if name == "LitServe" else signal.SIGSTOP
            )
            return calls_per_second(sides[name][:count], 1)

        for count in 1, 8:
            rates = np.transpose([[one_round(name, count) for name in sides] for _ in range(5)])
            report.heading(f"{count} clients that send one short text to MiniLM: calls/s")
            for name, found in zip(sides, rates, strict=True):
                report.row(
                    name, np.median(found), f"rounds from {min(found):.0f} to {max(found):.0f}"
                )
        servers["share"] = psutil.Process(driver.process.pid)
        report.heading("With 8 clients, and PyTorch's files shared among all four sides: PSS in MB")
        for name, clients in sides.items():
            serving = [servers[name], *servers[name].children(True)] if name in servers else []
            report.row(name, megabytes([*clients, *serving]))
