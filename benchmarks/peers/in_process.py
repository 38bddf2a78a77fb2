from .common import session


def connect(folder, x, number):
    run, feeds = session(folder).run, {"x": x}
    return lambda: run(None, feeds)[0]
