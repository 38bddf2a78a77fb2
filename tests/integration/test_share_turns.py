"""`share`, the rule of turns: streams, concurrency and the event loop."""

import asyncio
import contextvars
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import nnburst
from nnburst_shared.objects.operations import MOST_ITEMS_AHEAD
from tests.support.drivers import client
from tests.support.objects import Talker, Tool
from tests.support.waiting import PATIENCE, eventually, in_thread

WAYS = "talk", "talk_locked", "talk_later", "talk_async"


@pytest.mark.parametrize("way", WAYS)
def test_a_stream_has_the_object_until_it_ends(share, driver, way):
    talker = share(Talker, name=way)
    stream = getattr(talker, way)(100)
    assert next(stream) == 101
    script = """
        address, way = sys.argv[1:]
        talker = nnburst.share("tests.support.objects:Talker", name=way, address=address)
        print(*getattr(talker, way)(200))
    """
    with client(script, driver.address, way) as other:
        assert other.stdout.readline() == "201 202 203\n"  # Although the first reader is idle.
    assert list(stream) == [102, 103]


@pytest.mark.parametrize("way", WAYS)
def test_threads_and_tasks_take_turns(share, way):
    talk = getattr(share(Talker, name=f"crowd {way}"), way)
    starts, expected = range(0, 4000, 100), [[n + 1, n + 2, n + 3] for n in range(0, 4000, 100)]

    async def read(start):
        return [item async for item in await talk.run_async(start)]

    async def read_all():
        return await asyncio.gather(*map(read, starts))

    with ThreadPoolExecutor(6) as threads:
        assert list(threads.map(lambda start: list(talk(start)), starts)) == expected
    assert asyncio.run(read_all()) == expected


@pytest.mark.parametrize("replicas", [1, 2])
def test_the_reader_may_call_meanwhile(share, replicas):
    tool = share(replicas=replicas)

    async def read():
        return [(n, await tool.echo.run_async(n), len(tool.log)) async for n in tool.numbers(2)]

    assert asyncio.run(read()) == [(0, 0, 1), (1, 1, 2)]
    assert list(zip(tool.numbers(2), tool.numbers(2), strict=True)) == [(0, 0), (1, 1)]


def test_a_stream_may_be_handed_to_another_thread(share):
    stream = (tool := share()).numbers(9)
    assert in_thread(lambda: (next(stream), tool.log)).result() == (0, [0])


def test_items_that_are_read_ahead_keep_their_values_and_their_end(share):
    def frames(_):
        frame = np.zeros(10_000)
        for n in range(4):
            frame[:] = n
            yield frame
        raise KeyError("the end")

    stream = (tool := share()).apply(frames)
    assert in_thread(tool.echo, 1).result() == 1
    assert [next(stream).mean() for _ in range(4)] == [0, 1, 2, 3]
    with pytest.raises(KeyError, match="the end"):
        next(stream)
    assert list(stream) == []


@pytest.mark.slow
def test_a_reader_that_stalls_loses_its_stream(share):
    stream = (tool := share()).numbers(10**9)
    assert next(stream) == 0
    assert in_thread(lambda: tool.log[-2:]).result() == [MOST_ITEMS_AHEAD, "closed"]
    assert list(itertools.islice(stream, MOST_ITEMS_AHEAD)) == [*range(1, MOST_ITEMS_AHEAD + 1)]
    with pytest.raises(nnburst.StateLostError, match="not read for 5 s while other callers waited"):
        next(stream)
    assert list(tool.numbers(2)) == [0, 1]


def test_send_is_never_lost_to_reading_ahead(share):
    stream = (tool := share()).numbers(3)
    next(stream)
    in_thread(tool.echo, 1).result()
    with pytest.raises(nnburst.StateLostError, match="read ahead"):
        stream.send("late")
    next(stream := tool.numbers(3))
    assert stream.send("first") == "first"
    waiting = in_thread(tool.echo, 2)
    assert (next(stream), stream.send("second"), list(stream)) == (1, "second", [2])
    assert waiting.result() == 2


def test_a_caller_that_gives_up_its_wait_never_runs(share):
    patient, hasty = share(name="waits"), share(name="waits", call_timeout=0.3)
    stream = patient.numbers(10**9)
    assert isinstance(in_thread(hasty.add).exception(), nnburst.MissedDeadlineError)
    assert list(itertools.islice(stream, 2 * MOST_ITEMS_AHEAD))[-1] == 2 * MOST_ITEMS_AHEAD - 1
    stream.close()
    assert (hasty.count, hasty.add()) == (0, 1)


def test_streams_on_all_replicas_hold_nobody_up(share):
    tool = share(replicas=2)
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        streams = [thread.submit(tool.numbers, 3).result() for thread in (first, second)]
        assert tool.echo(1) == 1
    assert list(map(list, streams)) == [[0, 1, 2]] * 2


class Meeting:
    """Each method returns only when `count` calls of it are under way."""

    def __init__(self, count):
        self.threads, self.tasks = (
            threading.Barrier(count, timeout=PATIENCE),
            asyncio.Barrier(count),
        )
        self.inside = self.most = 0

    def plain(self):
        return self.threads.wait()

    def stream(self):
        yield self.threads.wait()

    async def coroutine(self):
        self.inside += 1
        self.most = max(self.most, self.inside)
        place = await self.tasks.wait()
        self.inside -= 1
        return place

    async def async_stream(self):
        yield await self.tasks.wait()


@pytest.mark.parametrize("count", [4, 40])
def test_concurrency_is_how_many_are_under_way(share, count):
    meeting = share(Meeting, args=[count], concurrency=count)

    async def gather(call):
        return await asyncio.gather(*(call() for _ in range(2 * count)))

    async def first(method):
        [only] = [item async for item in await method.run_async()]
        return only

    calls = meeting.plain.run_async, meeting.coroutine
    for call in *calls, lambda: first(meeting.stream), lambda: first(meeting.async_stream):
        assert sorted(asyncio.run(gather(call))) == sorted([*range(count)] * 2)
    with ThreadPoolExecutor(2 * count) as threads:
        list(threads.map(lambda _: asyncio.run(meeting.coroutine()), range(2 * count)))
    assert meeting.most == count


@pytest.mark.parametrize("concurrency", [1, 3])
def test_a_streams_context_is_its_own(share, concurrency):
    class Modes:
        def __init__(self):
            self.local, self.variable = threading.local(), contextvars.ContextVar("mode", default=0)
            np.seterr(under="raise")

        def read(self):
            return self.variable.get(), np.geterr()["divide"], getattr(self.local, "mode", 0)

        def stream(self, sets_local):
            self.variable.set(1)
            self.local.mode = sets_local
            with np.errstate(divide="ignore"):
                yield self.read()
                yield self.read()
            self.local.mode = 0

    modes, has_thread = share(Modes, concurrency=concurrency), concurrency > 1
    seen = [(item, modes.read()) for item in modes.stream(has_thread)]
    assert seen == [((1, "ignore", has_thread), (0, "warn", 0))] * 2


class Engine:
    """Has a background task from the start, as inference engines do."""

    def __init__(self, label=None):
        self.loop, self.requests, self.ticks = asyncio.get_running_loop(), asyncio.Queue(), 0
        self.tasks = [asyncio.create_task(self.serve()), asyncio.create_task(self.tick())]
        self.own = asyncio.run(asyncio.sleep(0, "its own loop"))

    @classmethod
    async def create(cls):
        engine = cls.__new__(cls)
        await asyncio.to_thread(int)
        engine.loop, engine.requests, engine.ticks = asyncio.get_running_loop(), asyncio.Queue(), 0
        engine.tasks = [asyncio.create_task(engine.serve()), asyncio.create_task(engine.tick())]
        return engine

    async def serve(self):
        while True:
            number, answer = await self.requests.get()
            answer.set_result(await asyncio.to_thread(abs, number))

    async def tick(self):
        while True:
            self.ticks += 1
            await asyncio.sleep(0.001)

    async def ask(self, number):
        self.requests.put_nowait((number, answer := self.loop.create_future()))
        return await answer, asyncio.get_running_loop() is self.loop

    def blocking(self):
        return asyncio.run(asyncio.sleep(0, "its own loop"))

    async def limited(self):
        async with asyncio.timeout(PATIENCE):
            for _ in range(2):
                yield id(asyncio.current_task())


@pytest.mark.parametrize("concurrency", [1, 2])
@pytest.mark.parametrize("factory", [Engine, Engine.create])
def test_coroutines_and_tasks_run_on_the_loop_of_the_building(share, factory, concurrency):
    engine = share(factory, concurrency=concurrency)
    assert [asyncio.run(engine.ask(-n)) for n in range(5)] == [(n, True) for n in range(5)]
    assert engine.blocking() == "its own loop" and len(set(engine.limited())) == 1
    ticks = engine.ticks
    eventually(lambda: engine.ticks > ticks + 50)


def test_a_task_runs_without_any_call_and_a_busy_one_keeps_no_call_out(share, folder):
    def start(tool):
        async def spin():
            await asyncio.sleep(0.05)
            (folder / "woken").touch()
            while True:
                await asyncio.sleep(0)

        tool.task = asyncio.create_task(spin())

    (tool := share()).apply(start)
    eventually((folder / "woken").exists)
    assert [tool.add() for _ in range(50)] == [*range(1, 51)]


def test_a_loops_calls_run_in_the_order_in_which_they_were_made(share):
    tool = share()

    async def main():
        await asyncio.gather(*map(tool.note.run_async, range(100)))

    asyncio.run(main())
    assert tool.log == [*range(100)]


def test_dropped_streams_cost_one_thread_and_one_burst(share, driver):
    tool, process = share(name="dropped"), psutil.Process()
    streams = [tool.numbers(9) for _ in range(200)]
    assert [next(stream) for stream in streams] == [0] * 200
    before = process.num_threads()
    streams.clear()
    assert process.num_threads() <= before + 1
    assert in_thread(lambda: tool.log.count("closed")).result() == 200
    assert driver.model("dropped")["bursts"] <= 2


def test_an_async_stream_is_closed_before_the_next_call(share):
    async def stream(tool):
        try:
            yield 1
        finally:
            await asyncio.sleep(0.01)
            tool.add()

    tool = share(Tool, name="closes")
    for count in range(1, 6):
        next(tool.apply(stream))
        assert tool.count == count
