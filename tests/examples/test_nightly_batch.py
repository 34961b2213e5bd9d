"""The nightly batch: in full, after a kill, out of money, and on a terminal."""

import csv
import os
import pty
import re
import subprocess
import sys
from contextlib import suppress
from decimal import Decimal

import pytest

from tests.cli.commands import environment
from tests.examples.test_demos import EXAMPLES, output_of
from tests.support.waiting import eventually

pytestmark = pytest.mark.timeout(600)

BATCH = EXAMPLES / "nightly_batch"
COST_OF_ONE = Decimal("0.0003")
LABELS = [("delivery", False), ("quality", True), ("quality", False), ("delivery", True), ("price", True)]
STALLS_FROM_REVIEW_20 = """
import asyncio, batch, batch_data
from helix_dbos.testing import ScriptedModel

async def script(messages):
    if int(messages[0].text.split()[1]) >= 20:
        await asyncio.Event().wait()
    return batch_data.script(messages)

batch.scripted = ScriptedModel(script)
batch.main()
"""


class Batch:
    def __init__(self, url, path):
        self._url, self._path = url, path

    def start(self, *options, night="2027-03-01", program=("batch.py",), stdout=subprocess.PIPE):
        command = [sys.executable, *program, night, self._path, *options]
        return subprocess.Popen(command, cwd=BATCH, env=environment(self._url), stdout=stdout, text=True)

    def run(self, *options, code=0, **more):
        with self.start(*options, **more) as process:
            try:
                output, _ = process.communicate()
            finally:
                process.kill()
        assert process.returncode == code, output
        return output

    def rows(self):
        return list(csv.reader(self._path.read_text().splitlines()))[1:]


@pytest.fixture
def batch(url, tmp_path):
    return Batch(url, tmp_path / "labels.csv")


def rows_for(count):
    return [[str(value) for value in (number, *LABELS[number % 5])] for number in range(count)]


def test_the_demo_labels_2000_reviews_and_its_second_run_bills_nothing():
    output = output_of("nightly_batch")
    bill = "scripted: 2000 requests (0 estimated), 300000 tokens in, 60000 out, $0.6000"
    assert re.findall(r".*\$.*", output) == [bill, bill]
    assert output.count("2000 of 2000 reviews are labelled.") == 2
    assert output.split()[-3:] == [",".join(row) for row in rows_for(3)]


async def test_after_a_kill_it_asks_only_for_the_labels_that_are_missing(batch, web):
    async def twenty_are_done_and_ten_are_not():
        counts = await web.counts()
        return (counts["completed"], counts["active"]) == (20, 10)

    with batch.start("--count=30", program=("-c", STALLS_FROM_REVIEW_20)) as process:
        try:
            await eventually(twenty_are_done_and_ten_are_not, timeout=300, interval=0.2)
        finally:
            process.kill()

    batch.run("--count=40")  # The last ten stand for reviews that the first process had yet to submit.
    [spent] = await web.spend()
    assert batch.rows() == rows_for(40)
    assert sum((await web.counts()).values()) == 40
    assert spent.usage.requests - spent.estimated_requests == 40
    assert spent.estimated_requests <= 10


async def test_the_budget_stops_it_and_a_larger_one_finishes_it(batch, web):
    output = batch.run("--count=60", "--budget=0.006", code=1)
    done = len(batch.rows())
    assert 0 < done < 60
    assert f"{60 - done} failed with framework_budget_exceeded" in output
    assert (await web.spend())[0].usage.cost == done * COST_OF_ONE

    batch.run("--count=60", "--budget=1")
    assert batch.rows() == rows_for(60)
    assert (await web.spend())[0].usage.cost == 60 * COST_OF_ONE


def test_each_night_has_its_own_budget_and_report(batch):
    batch.run("--count=30")
    output = batch.run("--count=2", "--budget=0.006", night="2027-03-02")  # Less than the first night cost.
    assert "scripted: 2 requests (0 estimated), 300 tokens in, 60 out, $0.0006" in output


def test_a_terminal_shows_the_progress_bar(batch):
    screen, device = pty.openpty()
    shown = b""
    with batch.start("--count=5", stdout=device) as process, open(screen, "rb", buffering=0) as terminal:
        os.close(device)
        try:
            with suppress(OSError):  # Linux raises this once the batch has closed its end.
                while more := terminal.read(4096):
                    shown += more
        finally:
            process.kill()
    assert re.search(rb"\[-+\] +0/5.*\[#+\] +5/5", shown, re.DOTALL), shown
