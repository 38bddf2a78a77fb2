"""Answers questions about some notes. All web workers share three models, and import no torch.

pip install '.[transformers]' fastapi uvicorn sentence-transformers
uvicorn --workers 4 --app-dir examples answer_service:app
curl --no-buffer 'http://127.0.0.1:8000/answer?question=Where+is+the+key'
"""

from fastapi import FastAPI
from fastapi.responses import JSONResponse, StreamingResponse

import nnburst

NOTES = [
    "The spare key is under the blue flowerpot.",
    "The bakery opens at seven, except on Mondays.",
    "The cat is fed twice a day.",
    "The last ferry leaves at half past nine.",
    "Bins are collected on Thursday mornings.",
]

app = FastAPI()
encoder = nnburst.share(
    "sentence_transformers:SentenceTransformer",
    args=["sentence-transformers/all-MiniLM-L6-v2"],
    batched=["encode"],
)
reranker = nnburst.share(
    "sentence_transformers:CrossEncoder",
    args=["cross-encoder/ms-marco-MiniLM-L6-v2"],
    batched=["predict"],
)
lm = nnburst.language_model("HuggingFaceTB/SmolLM2-135M-Instruct")
vectors = encoder.encode(NOTES)


@app.get("/answer")
async def answer(question: str):
    [vector] = await encoder.encode.run_async([question])
    nearest = [NOTES[index] for index in (vectors @ vector).argsort()[-3:]]
    scores = await reranker.predict.run_async([(question, note) for note in nearest])
    chat = [{"role": "user", "content": f"{nearest[scores.argmax()]}\n\n{question}"}]
    pieces = await lm.stream.run_async(chat, max_new_tokens=150)
    return StreamingResponse(pieces, media_type="text/plain")


@app.exception_handler(nnburst.Error)
def refuse(request, error):
    is_callers_fault = isinstance(error, nnburst.InvalidArgumentError)
    return JSONResponse({"error": str(error)}, 400 if is_callers_fault else 503)
