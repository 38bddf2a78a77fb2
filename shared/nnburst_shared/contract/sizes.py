"""Sizes of memory as users write them, and those to which lengths are rounded up. No I/O."""

import re

from .errors import InvalidArgumentError

_SIZE = re.compile(r"(\d{1,20}(?:\.\d{1,9})?) ?(?:([KMGT])(i?)B?|B?)", re.IGNORECASE | re.ASCII)
_LEAST_BYTES = 10**6


def parse_size(given: object, what: str) -> int:
    """In bytes. As in Kubernetes, "G" and "GB" are powers of 1,000, and "Gi" and "GiB" of 1,024."""
    is_text_or_number = type(given) in (str, int, float)
    if not (found := is_text_or_number and _SIZE.fullmatch(str(given).strip())):
        raise InvalidArgumentError(f'{what} is a size such as "4G" or "512MiB", not {given!r:.80}')
    power = "KMGT".index(found[2].upper()) + 1 if found[2] else 0
    if (size := round(float(found[1]) * (1024 if found[3] else 1000) ** power)) < _LEAST_BYTES:
        raise InvalidArgumentError(f'{what} of {given!r} is under 1 MB; give a unit, as in "4G"')
    return int(size)


def megabytes(size: float) -> str:
    return f"{size / 1e6:,.0f} MB"


def next_power_of_two(size: int) -> int:
    return 1 << max(0, size - 1).bit_length()


def next_half_step(size: int) -> int:
    """The next of 1, 2, 3, 4, 6, 8, 12, 16, 24 and so on. It is less than 1.5 times `size`."""
    between = (power := next_power_of_two(size)) * 3 // 4
    return between if 0 < size <= between else power


def length_class(length: int) -> int:
    """Requests whose padded extents are of one class share a batch."""
    return next_half_step(max(length, 8))
