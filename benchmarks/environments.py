"""A small call to an object in another environment, against one in the caller's own."""

from functools import partial
from pathlib import Path

import numpy as np

import nnburst
from nnburst.cli.timing import compare
from tests.support.drivers import Driver
from tests.support.environments import bare_environment

from .latency import SECONDS, figures

GUEST = "tests.support.guest:Guest"


def across_environments(report, folder):
    values = {"a number": 5, "a short text": "a short text", "64 floats": np.ones(64, np.float32)}
    other = bare_environment(Path(folder, "other"))
    with Driver(folder) as driver:
        share = partial(nnburst.share, GUEST, address=driver.address)
        sides = {"within": share(), "across": share(python=other)}
        driver.await_rest()
        report.heading("A method that returns its argument, across environments against within one")
        for label, value in values.items():
            calls = {name: partial(side.echo, value) for name, side in sides.items()}
            within, across = compare(calls, SECONDS).values()
            np.testing.assert_equal([call() for call in calls.values()], [value] * 2)
            detail = f"{figures(across)}; within one {figures(within)}"
            report.row(label, across.median_us / within.median_us, detail, 1.2)
