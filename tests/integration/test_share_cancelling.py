"""`nnburst.cancelled`, and the cancelling of coroutines whose callers have left."""

import asyncio
import threading
import time

import pytest

import nnburst
from tests.support.drivers import client
from tests.support.gates import queued
from tests.support.objects import Tool
from tests.support.waiting import PATIENCE, eventually, in_thread


class Patient(Tool):
    """Each method works until its caller leaves. Then it touches a file."""

    def spin(self, mark, is_quick=False):
        if is_quick:
            return nnburst.cancelled()
        mark.with_name("began").touch()
        while not nnburst.cancelled():
            time.sleep(0.002)
        return mark.touch()

    def spin_in_thread(self, mark):
        (thread := threading.Thread(target=self.spin, args=[mark])).start()
        thread.join()

    async def spin_off_the_loop(self, mark):
        await asyncio.to_thread(self.spin, mark)

    async def sleep(self, mark):
        mark.with_name("began").touch()
        try:
            await asyncio.sleep(PATIENCE)
        except asyncio.CancelledError:
            await asyncio.sleep(0.1)  # A second cancellation would strike here.
            mark.touch()
            raise

    def spin_in_stream(self, mark):
        yield self.spin(mark)

    async def sleep_in_stream(self, mark):
        yield await self.sleep(mark)

    async def clean_up(self, mark):
        try:
            yield nnburst.cancelled()
        finally:
            await asyncio.sleep(0.1)
            mark.write_text(str(nnburst.cancelled()))

    async def start_task(self, mark):
        async def later():
            while not mark.exists():
                await asyncio.sleep(0.002)
            self.log.append(nnburst.cancelled())

        self.kept = asyncio.create_task(later())

    def wait_for_rows(self, rows, mark):
        while len(rows) > 1 and not (mark.exists() or nnburst.cancelled()):
            time.sleep(0.002)
        return [nnburst.cancelled()] * len(rows)


async def use(patient, method, mark):
    result = await getattr(patient, method).run_async(mark)
    return await anext(result) if method.endswith("stream") else result


METHODS = ["spin", "spin_off_the_loop", "sleep", "spin_in_stream", "sleep_in_stream"]
CASES = [*((method, n) for method in METHODS for n in (1, 2)), ("spin_in_thread", 1)]


@pytest.mark.parametrize(("method", "concurrency"), CASES)
def test_a_method_learns_that_its_caller_has_left(share, driver, folder, method, concurrency):
    keywords = {"name": f"patient {method} {concurrency}", "concurrency": concurrency}
    patient, began, mark = share(Patient, **keywords), folder / "began", folder / "mark"

    def check_noticed():
        eventually(mark.exists)
        mark.unlink(), began.unlink()
        assert patient.spin(mark, True) is False

    hasty = share(Patient, call_timeout=0.5, **keywords)
    with pytest.raises(nnburst.MissedDeadlineError):
        asyncio.run(use(hasty, method, mark))
    check_noticed()

    async def cancel():
        task = asyncio.create_task(use(patient, method, mark))
        await asyncio.to_thread(eventually, began.exists)
        assert not mark.exists()
        task.cancel()

    asyncio.run(cancel())
    check_noticed()

    script = f"""
        import asyncio, pathlib
        from {__name__} import Patient, use
        patient = nnburst.share(Patient, address=sys.argv[1], **{keywords})
        asyncio.run(use(patient, {method!r}, pathlib.Path(sys.argv[2])))
    """
    with client(script, driver.address, mark) as process:
        eventually(began.exists)
        process.kill()
    check_noticed()


def test_a_repeated_call_learns_it_too_and_gives_no_partial_answer(share, folder):
    patient = share(Patient, args=["repeated"], call_timeout=0.5)
    for _ in range(2):
        assert [patient.spin(folder / "mark", True) for _ in range(5)] == [False] * 5
        with pytest.raises(nnburst.MissedDeadlineError):
            patient.spin(folder / "mark")
        eventually((folder / "mark").exists)
        (folder / "mark").unlink()


def test_a_stream_that_is_closed_cleans_up_to_the_end(share, folder):
    stream = share(Patient).clean_up(folder / "mark")
    assert next(stream) is False
    stream.close()
    assert (folder / "mark").read_text() == "True"


def test_a_task_that_outlives_its_call_is_not_told_of_later_ones(share, folder):
    patient = share(Patient, args=["outlives"], call_timeout=0.5)
    asyncio.run(patient.start_task(folder / "mark"))
    with pytest.raises(nnburst.MissedDeadlineError):
        asyncio.run(patient.sleep(folder / "mark"))
    assert eventually(lambda: patient.log) == [False]


def test_a_batch_goes_on_while_one_caller_waits(share, gate, folder):
    patient = share(Patient, args=["batch"], batched=["wait_for_rows"])
    patient.wait_for_rows([0], mark := folder / "mark")

    async def give_up():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(patient.wait_for_rows.run_async([1], mark), 1)

    def give_up_and_release():
        asyncio.run(give_up())
        mark.touch()

    calls = [give_up_and_release, lambda: patient.wait_for_rows([2], mark)]
    assert queued(patient, gate, calls) == [None, [False]]
    mark.unlink()
    assert queued(patient, gate, [lambda: asyncio.run(give_up())] * 2) == [None] * 2
    assert in_thread(patient.echo, 1).result(PATIENCE) == 1


def test_an_object_says_why_it_does_not_batch(share, driver):
    share(lambda: nnburst.report_unbatched("it has no cache"), name="reporter")
    assert driver.model("reporter")["unbatched_reason"] == "it has no cache"
    assert (nnburst.report_unbatched("outside"), nnburst.cancelled()) == (None, False)
