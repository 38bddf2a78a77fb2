"""A burst's memory tokens, each of which names a pool that stays mapped."""

from nnburst_shared.contract.errors import InvalidArgumentError
from nnburst_shared.contract.types import NO_TOKEN, Pool
from nnburst_shared.system.segments import Segment

from .mappings import ClientMappings


class MemoryTokens:
    def __init__(self, mappings: ClientMappings) -> None:
        self._mappings = mappings
        self._cached: dict[int, Segment] = {}

    def segments(self) -> list[Segment]:
        return list(self._cached.values())

    def release(self, token: int) -> None:
        self._cached.pop(token, None)

    def resolve(self, pool: Pool, token: int) -> Segment:
        if token == NO_TOKEN:
            return self._mappings.attach(pool)
        if (segment := self._cached.get(token)) is None:
            segment = self._cached[token] = self._mappings.attach(pool)
        elif (segment.name, segment.size) != (pool.name.lstrip("/"), pool.size):
            raise InvalidArgumentError(
                f"token {token} names the pool {segment.name!r} of {segment.size} bytes; "
                "release it before giving it to another"
            )
        segment.check_not_shrunk()
        return segment
