"""`make soak`: clients check every answer while processes are killed and stopped."""

import argparse
import compileall
import os
import random
import shutil
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from tests.support.drivers import ROOT, shm_entries

from . import leaks
from .client import WORKLOADS
from .faults import Faults
from .stages import STAGES
from .tally import CHECKED, EVENTS, FAILURES, SLOWEST_MS, TIMEOUTS, WRONG
from .workload import LOSSES_LOG

SIDE_CLIENTS = 2
REPORT_SECONDS = 60


class Soak:
    def __init__(self, stages, seed, seconds):
        self.stages, self.chance = stages, random.Random(seed)
        self.faults = Faults(stages, self.chance)
        self.began = self.reported_at = time.monotonic()
        self.end = self.began + seconds

    def calls(self):
        return sum(int(stage.counts()[:, CHECKED].sum()) for stage in self.stages)

    def run(self, calls, faults, is_allowed):
        """Spreads the faults evenly over the calls."""
        calls_before, faults_before = self.calls(), self.faults.done.total()
        while True:
            assert time.monotonic() < self.end, "out of time"
            for stage in self.stages:
                stage.check_health()
            self.report_progress()
            called, struck = self.calls() - calls_before, self.faults.done.total() - faults_before
            if called >= calls and struck >= faults:
                return
            if struck >= faults or struck * calls > called * faults:
                time.sleep(0.2)
                continue
            self.faults.strike(is_allowed)
            time.sleep(self.chance.choice((0, 0.05, 0.2, 0.4)))
            if self.faults.done.total() % 5 == 0:  # Before a later fault could end a hang.
                for wait in [stage.expect_answers() for stage in self.stages]:
                    wait()

    def settle(self, rounds):
        # The main driver comes last, since it has most to do meanwhile.
        for wait in [stage.expect_rounds(rounds) for stage in reversed(self.stages)]:
            wait()

    def report_progress(self):
        if (now := time.monotonic()) > self.reported_at + REPORT_SECONDS:
            self.reported_at, faults = now, self.faults.done.total()
            print(f"{now - self.began:.0f} s: {self.calls():,} calls, {faults} faults", flush=True)

    def failures(self):
        """By driver, with the number of workers that it has taken for stuck."""
        return {
            stage: (read_losses(stage), stage.driver.log.read_text().count("stuck"))
            for stage in self.stages
        }


def read_losses(stage):
    path = stage.driver.log.with_name(LOSSES_LOG)
    return path.read_text().splitlines() if path.exists() else []


def unexplained(losses):
    """Each client may hear late of an earlier kill, once for each object that has replicas."""
    heard = set()
    for loss in losses:
        may_be_late, client, kind, _ = loss.split(" ", 3)
        if may_be_late == "0" or (client, kind) in heard:
            yield loss
        heard.add((client, kind))


def check(soak, calls, faults):
    soak.settle(1)
    soak.run(calls // 10, faults // 10, lambda fault: fault.spares_workers)
    first = {stage: leaks.under_load(stage) for stage in soak.stages}
    if faults:  # Even the shortest run has one death of a daemon.
        soak.faults.strike(lambda fault: fault.stage is soak.stages[0] and not fault.spares_daemon)
    soak.run(calls // 2, faults // 2, lambda fault: True)
    # Then the daemons live on, and at last the workers too, so that their leaks would add up.
    soak.run(calls // 5, faults // 4, lambda fault: fault.spares_daemon)
    publishers = [publisher for stage in soak.stages for publisher in stage.publishers]
    for publisher in publishers:
        publisher.only_updates = True
    soak.settle(2)  # The first may have begun before the last fault.
    for stage in soak.stages:
        now = leaks.under_load(stage)
        first[stage] |= {name: now[name] for name in stage.models if name in now}
    failed_before = soak.failures()
    left = max(calls // 5, calls - soak.calls()), faults - soak.faults.done.total()
    soak.run(*left, lambda fault: fault.spares_workers)
    soak.settle(1)
    failed, last = soak.failures(), {stage: leaks.under_load(stage) for stage in soak.stages}
    for stage in soak.stages:
        stage.finish()

    problems = report_calls(soak)
    for each in publishers:
        print(f"{each.name}: {each.publications} publications, {each.updates} updates")
    print(f"{soak.faults.done.total()} faults:", *soak.faults.describe(), sep="\n  ")
    print("held under load:")
    for stage in soak.stages:
        problems += [f"{name} grew" for name in leaks.growths(stage, first[stage], last[stage])]
        (errors, stuck), (errors_before, stuck_before) = failed[stage], failed_before[stage]
        if (news := list(unexplained(errors[len(errors_before) :]))) and stuck == stuck_before:
            problems.append(f"calls failed while no worker or daemon was killed: {news}")
        if "Traceback" in stage.driver.log.read_text():
            problems.append(f"{stage.driver.log} has a traceback")
    assert not problems, problems


def report_calls(soak):
    """Returns what is amiss."""
    problems = []
    print(f"{'kind':16}{'checked':>11}{'wrong':>7}{'timeouts':>10}{'failures':>10}  longest round")
    for stage in soak.stages:
        for workload, row in zip(WORKLOADS[stage.name], stage.counts(), strict=True):
            kind, event = workload.__name__, workload.event
            print(
                f"{kind:16}{row[CHECKED]:11,}{row[WRONG]:7}{row[TIMEOUTS]:10}{row[FAILURES]:10}"
                f"{row[SLOWEST_MS] / 1000:13.1f} s" + f"  {row[EVENTS]:,} {event}" * bool(event)
            )
            if row[WRONG] or not row[CHECKED]:
                problems.append(f"{kind} had wrong answers, or none")
            if event and not row[EVENTS]:
                problems.append(f"no calls of {kind} {event}")
    print(f"{'all':16}{soak.calls():11,}")
    return problems


def soak_in(folder, arguments):
    stages = [STAGES[name](folder) for name in arguments.only]
    with ExitStack() as stack:
        for stage in stages:
            stack.callback(stage.close)
        with ThreadPoolExecutor() as threads:
            list(threads.map(lambda stage: stage.driver.start(), stages))
        baselines = list(map(leaks.Baseline, stages))
        for stage in reversed(stages):  # The language model takes longest to start.
            stage.begin()
            for _ in range(arguments.clients if stage.name == "main" else SIDE_CLIENTS):
                stage.start_client()
        check(Soak(stages, arguments.seed, arguments.seconds), arguments.calls, arguments.faults)
        print("descriptors, mapped pools and entries in /dev/shm of each driver at rest:")
        for baseline in baselines:
            baseline.check()


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
    parser.add_argument("--calls", type=int, default=1_000_000)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seconds", type=float, help="fail if it takes longer")
    parser.add_argument("--seed", type=int, default=0)
    clients = max(8, len(os.sched_getaffinity(0)))
    parser.add_argument("--clients", type=int, default=clients, help="of the main driver")
    parser.add_argument("--only", choices=STAGES, nargs="+", default=list(STAGES), help="drivers")
    arguments = parser.parse_args()
    if arguments.clients < 2:
        parser.error("--clients is at least 2, since the first is never killed")
    arguments.seconds = arguments.seconds or 600 + arguments.calls / 1000 + 3 * arguments.faults
    for package in "client", "server", "shared", "tests/soak", "tests/support":
        compileall.compile_dir(ROOT / package, quiet=1)  # Or each new worker may compile it again.
    before, began = shm_entries(), time.monotonic()
    folder = Path(tempfile.mkdtemp(prefix="soak-"))
    try:
        soak_in(folder, arguments)
        assert not (left := shm_entries() - before), f"left in /dev/shm: {left}"
    except BaseException:
        print(f"the logs stay in {folder}", flush=True)
        raise
    shutil.rmtree(folder)
    print(f"nothing left in /dev/shm; passed in {time.monotonic() - began:.0f} s")


main()
