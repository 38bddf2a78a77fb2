"""Sentence embeddings over HTTP. gunicorn's workers share one model, and import no torch.

pip install gunicorn sentence-transformers
gunicorn --workers 4 --timeout 300 --chdir examples sentence_service:app
curl --data 'A fox jumps' http://127.0.0.1:8000
"""

import json

import nnburst

encoder = nnburst.share(
    "sentence_transformers:SentenceTransformer",
    args=["sentence-transformers/all-MiniLM-L6-v2"],
    batched=["encode"],
    call_timeout=30,
)


def app(request, respond):
    text = request["wsgi.input"].read(10_000).decode(errors="replace")
    try:
        status, answer = "200 OK", encoder.encode([text])[0].tolist()
    except nnburst.Error as error:
        status, answer = "503 Service Unavailable", {"error": str(error)}
    respond(status, [("Content-Type", "application/json")])
    return [json.dumps(answer).encode()]
