"""WORK FOLDER WAY: a client of a Python model.

WAY is "private", "expect", a peer of sharing_servers.py, or a driver's address. SENTENCE_MODEL
names a folder to use in the place of MiniLM.
"""

import os
import sys

import numpy as np

from .rounds import serve_rounds
from .sharing_servers import CLIENTS

SENTENCES = (
    "sentence_transformers:SentenceTransformer",
    os.environ.get("SENTENCE_MODEL", "sentence-transformers/all-MiniLM-L6-v2"),
)
VARIANTS = 8


class Bert:
    """BERT-base with random weights, run eagerly."""

    def __init__(self):
        import torch
        from transformers import BertConfig, BertModel

        torch.manual_seed(0)
        torch.set_grad_enabled(False)
        self.to_gpu = lambda ids: torch.from_numpy(ids).cuda()
        self.network = BertModel(BertConfig()).eval().cuda()

    def encode(self, ids):
        return self.network(self.to_gpu(ids)).pooler_output.cpu().numpy()


def private_copy(work):
    os.environ["OMP_NUM_THREADS"] = "1"  # There are more copies than cores.
    if work == "bert":
        return Bert()
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(SENTENCES[1])


def shared(work, address):
    import nnburst

    factory, *args = (Bert,) if work == "bert" else SENTENCES
    settings = {"name": work, "batched": ["encode"], "max_batch": 32, "address": address}
    return nnburst.share(factory, args=args, **settings)


def rows(work, variant):
    if work == "bert":
        return np.random.default_rng(variant).integers(1000, 30000, (1, 128))
    return [f"the quick brown fox number {variant} jumps over a dog"]


def main(work, folder, way):
    if way in CLIENTS:
        model = CLIENTS[way](f"{folder}/{way}.sock")
    else:
        model = private_copy(work) if way in ("private", "expect") else shared(work, way)
    if way == "expect":
        np.save(f"{folder}/expected.npy", [model.encode(rows(work, n)) for n in range(VARIANTS)])
        return
    variant = os.getpid() % VARIANTS
    given, expected = rows(work, variant), np.load(f"{folder}/expected.npy")[variant]
    serve_rounds(lambda: model.encode(given), lambda y: np.allclose(y, expected, atol=1e-4))


if __name__ == "__main__":
    main(*sys.argv[1:])
