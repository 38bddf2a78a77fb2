"""What a shared object's own code may call. Outside a worker these do nothing."""

from nnburst_shared.objects import hosting


def cancelled() -> bool:
    """Inside a method: whether its caller has timed out, been cancelled or died.

    In a batch it is true once all callers have. In a generator it is also true once the stream is
    being closed.
    """
    callers = hosting.callers.get(hosting.latest_callers)
    return callers is not None and callers.have_left()


def report_unbatched(reason: str) -> None:
    """Inside a factory or method: has `nnburst status` say why the object runs requests apart."""
    if hosting.counters:
        hosting.counters.unbatched_reason = str(reason)
