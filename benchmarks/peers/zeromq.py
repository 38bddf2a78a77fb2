"""Request and reply over ipc://. Large messages go uncopied, as pyzmq advises."""

import numpy as np
import zmq

from .common import session


def serve(folder):
    run, socket = session(folder).run, zmq.Context().socket(zmq.REP)
    socket.bind(f"ipc://{folder}/zeromq")
    print("ready", flush=True)
    is_small = True
    while True:
        x = np.frombuffer(socket.recv(copy=is_small), np.float32)
        is_small = x.nbytes < zmq.COPY_THRESHOLD
        socket.send(run(None, {"x": x})[0], copy=is_small)


def connect(folder, x, number):
    socket, is_small = zmq.Context.instance().socket(zmq.REQ), x.nbytes < zmq.COPY_THRESHOLD
    socket.connect(f"ipc://{folder}/zeromq")

    def run():
        socket.send(x, copy=is_small)
        return np.frombuffer(socket.recv(copy=is_small), np.float32)

    return run
