"""The few sizes to which rows and lengths are rounded up. No I/O."""


def next_power_of_two(size: int) -> int:
    return 1 << max(0, size - 1).bit_length()


def next_half_step(size: int) -> int:
    """The next of 1, 2, 3, 4, 6, 8, 12, 16, 24 and so on. It is less than 1.5 times `size`."""
    between = (power := next_power_of_two(size)) * 3 // 4
    return between if 0 < size <= between else power


def length_class(length: int) -> int:
    """Requests whose padded extents are of one class share a batch."""
    return next_half_step(max(length, 8))
