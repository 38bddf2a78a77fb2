"""Whether a GPU has room for more, and who must make way if not. No I/O."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Generic, NamedTuple, TypeVar

from nnburst_shared.contract.sizes import megabytes

from .room import Resident, choose_victims

T = TypeVar("T")
# Libraries take some memory without asking: for kernels, handles and graphs.
_MOST_RESERVE = 1 << 30


class Gpu(NamedTuple):
    total: float = math.inf
    free: float = math.inf
    taken: int = 0
    """By the driver's workers."""
    limit: float = math.inf


class Holder(NamedTuple, Generic[T]):
    """What can give memory back, by sleeping or by being unloaded."""

    resident: Resident[T]
    is_slow: bool = False
    """Whether it has been told to, and has a long call to end first."""


class Need(NamedTuple):
    size: int
    may_be_refused: bool = True
    """A model that has had its memory gets it again, even if that passes the limit."""
    has_failed: bool = False
    """Whether the GPU has just lacked it, whatever its figures say."""


class Plan(NamedTuple, Generic[T]):
    is_met: bool = False
    is_refused: bool = False
    victims: Sequence[T] = ()
    is_slow: bool = False
    """Whether others should go ahead meanwhile."""


def plan_room(
    gpu: Gpu,
    need: Need,
    find_holders: Callable[[], Sequence[Holder[T]]],
    find_last_resorts: Callable[[], Sequence[Holder[T]]],
    now: float,
) -> Plan[T]:
    """The two functions are slow, and are called only if it matters."""
    for_gpu = max(need.size - gpu.free, need.has_failed)
    for_limit = gpu.taken + need.size - gpu.limit
    reserve, margin = min(gpu.total / 16, _MOST_RESERVE), min(gpu.limit / 32, _MOST_RESERVE / 2)
    if (best := max(for_gpu, need.size + reserve - gpu.free, for_limit + margin)) <= 0:
        return Plan(is_met=True)
    holders, least = find_holders(), max(for_gpu, for_limit)
    if least > (movable := _total(holders)):
        last = find_last_resorts()
        if (least if need.may_be_refused else for_gpu) > movable + _total(last):
            return Plan(is_refused=True)
        if last:
            return Plan(victims=_choose(last, least - movable, now), is_slow=True)
        least = movable
    quick = [holder for holder in holders if not holder.is_slow]
    if least > _total(quick):
        # The others would only come back, and take the room again.
        slow = [holder for holder in holders if holder.is_slow]
        return Plan(victims=_choose(slow, math.inf, now), is_slow=True)
    return Plan(victims=_choose(quick, best, now)) if quick else Plan(is_met=True)


def fits_alone(gpu: Gpu, size: int) -> bool:
    return size <= min(gpu.total, gpu.limit)


def describe_refusal(gpu: Gpu, size: int, own: int, movable: int) -> str:
    """`own` is what it has on the GPU, with its context. `size` is what it wants besides."""
    needs = f"it needs at least {megabytes(own + size)} of GPU memory"
    if (others := gpu.taken - own - movable) + own + size > gpu.limit:
        held = f", of which other models keep {megabytes(others)}" * (others > 0)
        return (
            f"{needs}, and the driver's --gpu-memory is {megabytes(gpu.limit)}{held}; raise that, "
            "or release other models"
        )
    if gpu.total == math.inf:
        return f"{needs}, which the GPU does not have"
    others = round(gpu.total - gpu.free) - own - movable
    return (
        f"{needs}, and the GPU has {megabytes(gpu.total)}, of which other programs and models "
        f"keep {megabytes(max(0, others))}"
    )


def _total(holders: Iterable[Holder[T]]) -> int:
    return sum(holder.resident.size for holder in holders)


def _choose(holders: Iterable[Holder[T]], needed: float, now: float) -> list[T]:
    return choose_victims((holder.resident for holder in holders), needed, now)
