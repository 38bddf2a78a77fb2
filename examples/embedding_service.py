"""Sentence embeddings over HTTP. All of gunicorn's workers share one MiniLM.

pip install gunicorn huggingface-hub 'tokenizers<1'
gunicorn --preload --workers 4 --chdir examples embedding_service:app
curl --data 'A fox jumps' http://127.0.0.1:8000
"""

import json

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import nnburst

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
tokenizer.no_padding()
model = nnburst.load(hf_hub_download(REPOSITORY, "onnx/model.onnx"), threads=1)


def embed(text):
    ids = np.array([tokenizer.encode(text).ids])
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
    vector = model.run(feeds, timeout=5)["last_hidden_state"][0].mean(axis=0)
    return vector / np.linalg.norm(vector)


def app(request, respond):
    text = request["wsgi.input"].read(10_000).decode(errors="replace")
    try:
        status, answer = "200 OK", embed(text).tolist()
    except nnburst.Error as error:
        status, answer = "503 Service Unavailable", {"error": str(error)}
    respond(status, [("Content-Type", "application/json")])
    return [json.dumps(answer).encode()]
