"""Keeps a shared `Tool` busy, so that calls line up behind it."""

from contextlib import contextmanager

from .waiting import eventually, in_thread


@contextmanager
def busy(tool, gate):
    answer = in_thread(tool.hold, gate.getsockname())
    with gate.accept()[0]:
        yield answer
    answer.exception()


def posted_calls(tool):
    workspaces = tool.__nnburst_target__.handle.callers[0]._lender._all
    channels = [burst._transport for workspace in workspaces if (burst := workspace.link.burst)]
    return sum(c._request_word.read() != c._reply_word.read() for c in channels)


def queued(tool, gate, calls, also_of=()):
    """Makes the calls, in order, behind one that keeps the object busy."""
    with busy(tool, gate):
        answers = []
        for count, call in enumerate(calls, 2):
            answers.append(in_thread(call))
            eventually(lambda count=count: sum(map(posted_calls, (tool, *also_of))) == count)
    return [answer.exception() or answer.result() for answer in answers]
