"""A SentenceTransformer as LitServe takes it, with batching."""

import litserve


class Encoder(litserve.LitAPI):
    def __init__(self, name):
        super().__init__(max_batch_size=32, batch_timeout=0.002)
        self.name = name

    def setup(self, device):
        from sentence_transformers import SentenceTransformer

        self.model = SentenceTransformer(self.name, device=device)

    def decode_request(self, request):
        return request["text"]

    def predict(self, texts):
        return self.model.encode(texts).tolist()

    def encode_response(self, vector):
        return {"vector": vector}
