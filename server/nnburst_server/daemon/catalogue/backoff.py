"""How long a failed model waits before it is loaded again."""

LONGEST_SECONDS = 30.0
_FIRST_SECONDS = 0.125
_CRASHES_OF_ONE_INPUT = 2
_LONGEST_IF_PROVEN_SECONDS = 0.25


def delay(failures: int, *, did_load: bool, is_proven: bool) -> float:
    """Seconds to wait after `failures` in a row with no successful execution between them.

    A model is proven if it has ever answered, or if one caller's input is known to have crashed it.
    """
    if did_load and failures <= _CRASHES_OF_ONE_INPUT:
        return 0.0
    # A proven model is being sent bad input, and its other clients need it.
    longest = _LONGEST_IF_PROVEN_SECONDS if did_load and is_proven else LONGEST_SECONDS
    return min(_FIRST_SECONDS * 2.0 ** min(failures - 1, 32), longest)
