"""Makes a worker's tensor handler answer each call from a thread, after `execute` has returned."""

import threading

from nnburst_server.worker.tensors.handler import TensorHandler


def answer(call):
    try:
        result = call.request.answer(call, None)
    except Exception as error:
        call.fail(error)
    else:
        call.reply(result)


def execute(handler, calls):
    for call in calls:
        threading.Thread(target=answer, args=[call], daemon=True).start()


TensorHandler.execute = execute
TensorHandler.native = lambda handler, call: None
