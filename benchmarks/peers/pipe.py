"""multiprocessing's connections, as Pipe makes them, with raw bytes and a thread for each."""

import threading
from contextlib import suppress
from multiprocessing.connection import Client, Listener

import numpy as np

from .common import session


def serve(folder):
    run, listener = session(folder).run, Listener(f"{folder}/pipe", backlog=128)

    def answer(connection):
        with connection, suppress(EOFError, ConnectionError):
            while True:
                x = np.frombuffer(connection.recv_bytes(), np.float32)
                connection.send_bytes(run(None, {"x": x})[0])

    print("ready", flush=True)
    while True:
        threading.Thread(target=answer, args=[listener.accept()], daemon=True).start()


def connect(folder, x, number):
    connection = Client(f"{folder}/pipe")

    def run():
        connection.send_bytes(x)
        return np.frombuffer(connection.recv_bytes(), np.float32)

    return run
