"""`make bench`: every performance target, beside its figure. Run it on a quiet machine."""

import argparse
import sys
import tempfile
from functools import partial
from pathlib import Path

from . import (
    cuda,
    cuda_bert,
    curves,
    environments,
    failures,
    gpu,
    gpu_sharing,
    graphs,
    language,
    latency,
    life_cycle,
    publishing,
    scaling,
    sequences,
    sharing,
    sharing_peers,
    sharing_rows,
    startup,
    throughput,
)
from .report import Report

PARTS = {
    "latency": latency.channel,
    "shapes": latency.new_shapes,
    "sizes": latency.sizes,
    "asyncio": latency.awaited,
    "startup": startup.importing_and_loading,
    "first-calls": startup.first_calls,
    "graphs": graphs.graph_models,
    "grpc": latency.over_grpc,
    "scaling": scaling.against_private_copies,
    "throughput": throughput.eight_clients,
    "faults": failures.faults,
    "batching": throughput.batched_policy,
    "decoder": sequences.decoder,
    "streams": sequences.silero_with_state,
    "padding": sequences.padded_texts,
    "changes": publishing.thousand_changes,
    "updates": publishing.updates,
    "waking": publishing.waking,
    "litert": latency.litert,
    "share": sharing.against_a_manager,
    "share-batching": sharing.sentence_encoder,
    "share-policy": sharing_rows.policy,
    "share-bulk": sharing_rows.bulk,
    "second-run": life_cycle.second_run,
    "share-updates": life_cycle.updates,
}
OTHER_PARTS = {
    "curves": curves.throughput_by_clients,
    "environments": environments.across_environments,
    "budget": life_cycle.tight_budget,
    "share-peers": sharing_peers.sentence_encoder,
    "scaling-apart": scaling.from_another_session,
    "opencl": gpu.against_pytorch,
    "cuda": cuda.against_private_copies,
    "cuda-bert": cuda_bert.against_private_copies,
    "share-cuda": sharing.bert_on_cuda,
    "cuda-modules": gpu_sharing.modules,
    "cuda-turns": gpu_sharing.turns,
    "cuda-updates": gpu_sharing.updates,
    "cuda-tensors": gpu_sharing.tensors,
    "language": language.on_the_cpu,
    "language-cuda": language.on_cuda,
}

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("--only", choices=PARTS | OTHER_PARTS, nargs="+", default=PARTS)
parser.add_argument("--runs", type=int, default=1, help="repeat each part, and give the spread")
arguments, report = parser.parse_args(), Report()


def run(part, report):
    with tempfile.TemporaryDirectory() as folder:
        (PARTS | OTHER_PARTS)[part](report, Path(folder))


for part in arguments.only:
    report.repeat(partial(run, part), arguments.runs)
print(f"\n{len(report.missed)} targets missed")
sys.exit(bool(report.missed))
