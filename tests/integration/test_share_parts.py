"""`share`, the rule of values and parts."""

import asyncio
import contextlib
import copy
import dataclasses
import datetime
import enum
import gc
import io
import os
import pickle
import sqlite3
import threading
import weakref
from collections import Counter, namedtuple
from pathlib import Path

import numpy as np
import psutil
import pytest

import nnburst
from tests.support.drivers import kill, run_client
from tests.support.waiting import eventually, in_thread

Colour = enum.Enum("Colour", "RED")
Pair = namedtuple("Pair", "left right")


@dataclasses.dataclass
class Settings:
    side: str = "right"

    def flip(self):
        self.side = "left"


@dataclasses.dataclass(frozen=True)
class Version:
    number: int = 1


class Disabled(list):
    """As the result of spaCy's `select_pipes`."""

    def __init__(self, owner):
        self.owner, owner.mode = owner, "disabled"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.owner.mode = "restored"


class Pipeline:
    def __init__(self, label=None):
        self.settings, self.steps, self.mode = Settings(), [Settings(), Settings()], "training"
        self.data = [Version(), Colour.RED, Path("a"), datetime.date.min, np.dtype("f4"), abs, Pair]
        self.database = sqlite3.connect(":memory:")
        self.cursor = self.database.execute("values (1), (2), (3)")
        self.numbers = (n for n in range(9))

    def __getitem__(self, index):
        return self.steps[index]

    def __iter__(self):
        return iter(self.steps)

    @property
    def summary(self):
        return Settings(self.mode)

    def eval(self):
        self.mode = "evaluating"
        return self

    def disable(self):
        return Disabled(self)

    def apply(self, function, *args):
        return function(self, *args)

    @contextlib.contextmanager
    def catching(self):
        try:
            yield self.settings
        except KeyError as error:
            self.mode = f"caught {error}"
        finally:
            self.settings.side = "left the block"


@pytest.fixture(params=[1, 2], ids=["serial", "concurrent"])
def pipeline(share, request):
    return share(Pipeline, args=[request.node.name], concurrency=request.param)


@pytest.fixture
def serial(share, request):
    return share(Pipeline, args=[request.node.name])


def sides(pipeline):
    return pipeline.apply(lambda own: [part.side for part in (own.settings, *own.steps)])


def test_the_object_comes_back_as_its_proxy(pipeline):
    assert pipeline.eval() is pipeline and pipeline.mode == "evaluating"
    assert pipeline.apply(lambda own: {"deep": [Pair(own, 1)]})["deep"][0].left is pipeline


def test_an_object_that_is_plain_data_itself_stays_too(share):
    words = same = share(Counter, args=["aab"])
    words += Counter("c")
    assert words is same and words == Counter("aabc") and words + words == Counter("aabc" * 2)


def test_live_parts_are_changed_where_they_live(pipeline):
    pipeline.settings.side = "up"
    pipeline[0].flip()
    assert sides(pipeline) == ["up", "left", "right"]
    for number, step in enumerate(pipeline):
        step.side = number
    pipeline.steps[1].side += 5
    assert sides(pipeline) == ["up", 0, 6] and pipeline[0] is pipeline.steps[0]
    assert pipeline.settings == Settings("up") and repr(pipeline.settings) == "Settings(side='up')"
    assert "flip" in dir(pipeline.settings) and not callable(pipeline.settings)


def test_attributes_can_be_set_and_deleted(pipeline):
    assert pipeline.eval() is pipeline
    pipeline.eval, pipeline.added = 5, lambda: "called"
    assert (pipeline.eval, pipeline.added()) == (5, "called")
    del pipeline.eval
    assert pipeline.eval() is pipeline
    with pytest.raises(AttributeError, match="no setter"):
        pipeline.summary = 1


def test_data_and_new_values_are_copies(pipeline):
    def items(_):
        for side in "ab":
            item = Settings(side)
            yield item

    def cyclic(_):
        value = Settings()
        value.side = value
        return value

    assert list(map(type, pipeline.data)) == list(map(type, Pipeline().data))
    new = [pipeline.summary, *pipeline.apply(items), pipeline.apply(cyclic)]
    new.append(pipeline.apply(lambda _, given: given, Settings()))
    assert list(map(type, new)) == [Settings] * 5
    assert type(pipeline.apply(lambda _: io.BytesIO(b"text"))) is io.BytesIO


def test_deepcopy_and_pickle_fetch_a_copy(share, serial):
    for own in copy.deepcopy(serial.settings), pickle.loads(pickle.dumps(serial[0])):
        own.flip()
        assert type(own) is Settings
    assert sides(serial) == ["right"] * 3
    assert type(copy.deepcopy(share(Settings))) is Settings
    with pytest.raises(TypeError, match="cannot pickle 'sqlite3"):
        copy.deepcopy(serial)


def test_what_holds_a_part_or_cannot_be_copied_stays(pipeline):
    with pipeline.disable():
        assert pipeline.mode == "disabled"
    assert pipeline.mode == "restored"
    pipeline.apply(lambda own: Settings(own.steps[1])).side.flip()
    pipeline.apply(lambda own: own.settings.flip)()
    assert sides(pipeline) == ["left", "right", "left"]
    assert pipeline.apply(lambda own: lambda: own.mode)() == "restored"
    number, lock = pipeline.apply(lambda _: (1, threading.Lock()))
    with lock:
        assert number == 1 and lock.locked()


def test_a_block_gets_the_callers_exception(pipeline):
    with pipeline.catching() as settings:
        raise KeyError(settings.side)
    assert pipeline.mode == "caught 'right'"
    settings.side = ""
    with pytest.raises(ValueError, match="lock"), pipeline.catching():
        raise ValueError(threading.Lock())
    assert settings.side == "left the block"


def test_a_proxy_that_is_passed_to_its_object_is_the_real_thing(share, pipeline):
    def are_own(own, whole, parts, method):
        return whole is own and parts[0] is own.settings and method() is own

    assert pipeline.apply(are_own, pipeline, [pipeline.settings], pipeline.eval)
    pipeline.settings = pipeline[1]
    assert pipeline.apply(lambda own: own.settings is own.steps[1])
    assert share().echo(pipeline.settings) == Settings()


def test_a_generator_beside_other_results(pipeline):
    segments, info = pipeline.apply(lambda _: ((n * n for n in range(3)), Settings("en")))
    assert (info, type(info), list(segments)) == (Settings("en"), Settings, [0, 1, 4])
    [inner] = pipeline.apply(lambda _: iter([map(abs, [-1])]))
    assert list(inner) == [1]


def test_an_iterator_that_the_object_owns_is_never_closed_or_read_ahead(serial, share):
    for expected in range(3):
        assert next(serial.apply(lambda own: own.numbers)) == expected
        assert next(iter(serial.apply(lambda own: own.cursor))) == (expected + 1,)
    rows = serial.database.execute("values (4), (5), (6)")
    in_thread(serial.eval).result()

    async def first():
        return await anext(aiter(rows))

    assert (rows.fetchone(), asyncio.run(first()), list(rows)) == ((4,), (5,), [(6,)])
    lines = share(io.StringIO, args=["a\nb\nc\n"])
    for _ in lines:
        break
    assert list(lines) == ["b\n", "c\n"] and not lines.closed


def test_a_task_is_awaited(serial):
    async def main():
        return await serial.apply(lambda _: asyncio.create_task(asyncio.sleep(0.01, "done")))

    assert asyncio.run(main()) == "done"


def test_a_part_goes_with_its_last_proxy(pipeline, folder):
    def make(_):
        weakref.finalize(event := threading.Event(), (folder / "freed").touch)
        return event

    is_set = pipeline.apply(make).is_set
    gc.collect()
    assert not is_set() and not (folder / "freed").exists()
    del is_set
    eventually((folder / "freed").exists)


def test_parts_after_a_crash_and_a_fork(share, driver):
    pipeline = share(Pipeline, stateful=False)
    settings, step = pipeline.settings, pipeline[0]
    kill(psutil.Process(pipeline.apply(lambda _: os.getpid())))
    assert settings.side == "right"
    with pytest.raises(nnburst.StateLostError, match="get it again"):
        step.flip()
    assert pipeline[0].side == "right"
    script = """
        from tests.integration.test_share_parts import Pipeline
        step = nnburst.share(Pipeline, address=sys.argv[1])[0]
        if not (child := os.fork()):
            step.flip()
            sys.exit()
        print(os.waitpid(child, 0)[1], step.side)
    """
    assert run_client(script, driver.address) == "0 left\n"


def test_changes_that_would_reach_one_replica_are_refused(share):
    pipeline, table = share(Pipeline, replicas=2), share(dict, replicas=2)
    for change in (
        lambda: setattr(pipeline, "mode", 1),
        lambda: delattr(pipeline, "mode"),
        lambda: setattr(pipeline.settings, "side", 1),
        lambda: table.__setitem__(1, 1),
    ):
        with pytest.raises(nnburst.InvalidArgumentError, match="only one of the 2 replicas"):
            change()
    assert (pipeline.mode, pipeline.settings.side, len(table)) == ("training", "right", 0)


def test_an_exception_with_slots(share):
    with pytest.raises(np.exceptions.AxisError, match="axis 3 is out of bounds") as caught:
        share().apply(lambda _: np.ones(2).sum(3))
    assert (caught.value.axis, caught.value.ndim) == (3, 1)


class Frozen(list):
    def extend(self, items):
        raise NotImplementedError(self.why)


def test_a_frozen_list_crosses_as_it_is(share):
    (names := Frozen("ab")).why = "frozen"
    found = share().echo(names)
    assert (type(found), found, found.why) == (Frozen, ["a", "b"], "frozen")
