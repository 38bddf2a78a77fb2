"""Prints the line of standard input that is nearest in meaning to the query.

The model stays loaded for ten minutes, so only the first run waits for it.
"""

import sys

import nnburst

encoder = nnburst.share(
    "sentence_transformers:SentenceTransformer",
    args=["sentence-transformers/all-MiniLM-L6-v2"],
    batched=["encode"],
    keep=600,
)
lines = sys.stdin.read().splitlines()
query, *vectors = encoder.encode([sys.argv[1], *lines], normalize_embeddings=True)
print(lines[(vectors @ query).argmax()])
