"""PEER SOCKET MODEL: serves a SentenceTransformer through a manager, or through LitServe."""

import json
import socket
import sys
from http.client import HTTPConnection
from multiprocessing.managers import BaseManager


class Manager(BaseManager):
    pass


def manager_client(path):
    Manager.register("encoder")
    (manager := Manager(path, b"key")).connect()
    return manager.encoder()


class LitServeClient(HTTPConnection):
    def __init__(self, path):
        super().__init__("localhost")
        self._path = path

    def connect(self):
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.connect(self._path)

    def encode(self, texts):
        body = json.dumps({"text": texts[0]})
        self.request("POST", "/predict", body, {"Content-Type": "application/json"})
        return [json.load(self.getresponse())["vector"]]


def serve_with_a_manager(path, name):
    from sentence_transformers import SentenceTransformer

    encoder = SentenceTransformer(name, device="cpu")
    Manager.register("encoder", lambda: encoder, exposed=["encode"])
    Manager(path, b"key").get_server().serve_forever()


def serve_with_litserve(path, name):
    import litserve

    from .litserve_encoder import Encoder

    server = litserve.LitServer(Encoder(name), accelerator="cpu", fast_queue=True)
    quiet = {"log_level": "warning", "generate_client_file": False}
    server.run(host="127.0.0.1", uds=path, timeout_keep_alive=600, **quiet)


CLIENTS = {"manager": manager_client, "LitServe": LitServeClient}
if __name__ == "__main__":
    {"manager": serve_with_a_manager, "LitServe": serve_with_litserve}[sys.argv[1]](*sys.argv[2:])
