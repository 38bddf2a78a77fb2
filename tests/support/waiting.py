import threading
import time
from concurrent.futures import Future

PATIENCE = 30


def eventually(condition, seconds=PATIENCE):
    """For state in another process that raises no event. Returns the condition's value."""
    end = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < end, f"not true after {seconds} s"
        time.sleep(0.01)
    return value


def in_thread(function, *args, **keywords):
    future = Future()

    def run():
        try:
            future.set_result(function(*args, **keywords))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
