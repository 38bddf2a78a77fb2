"""What a user may have meant by a name that is not known."""

from collections.abc import Iterable


def suggestion(name: str, known: Iterable[str]) -> str:
    """For the end of a clause. It is empty if nothing is close."""
    from difflib import get_close_matches  # Slow to import, and only for errors.

    folded = {other.casefold(): other for other in known}
    close = get_close_matches(name[:200].casefold(), folded, n=1)
    return f" (did you mean {folded[close[0]]!r}?)" if close else ""
