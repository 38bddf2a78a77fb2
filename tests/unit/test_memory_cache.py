import weakref

from nnburst import hal
from nnburst.hal._memory import MemoryCache


def test_tokens_count_up_and_the_last_hold_releases():
    released = []
    cache, first, second = MemoryCache(released.append), hal.Memory(1), hal.Memory(1)
    holds = [cache.cache(first), cache.cache(second), cache.cache(first)]
    assert [hold.token for hold in holds] == [0, 1, 0]
    del holds[0]
    assert released == []
    del holds[1]
    assert released == [0]
    assert cache.cache(first).token == 2


def test_caching_again_between_a_holds_death_and_its_cleanup():
    released, newer = [], []
    cache, memory = MemoryCache(released.append), hal.Memory(1)
    hold = cache.cache(memory)
    # The newest callback runs first: after the hold has died, and before the cache hears of it.
    watcher = weakref.ref(hold._entry, lambda _: newer.append(cache.cache(memory)))
    del hold
    assert (watcher(), released, newer[0].token) == (None, [0], 1)
    assert cache.cache(memory) is newer[0]


def test_closing_memory_ends_its_holds():
    released = []
    cache, memory = MemoryCache(released.append), hal.Memory(1)
    hold = cache.cache(memory)
    memory.close()
    assert released == [hold.token]


def test_hold_that_outlives_its_cache_releases_nothing():
    released = []
    hold = MemoryCache(released.append).cache(hal.Memory(1))
    del hold
    assert released == []
