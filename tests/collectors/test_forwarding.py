"""When forwarding tables are read, with a stand-in for dump_fts."""

import os
from pathlib import Path

import numpy as np
import pytest

from fabwatch.collectors.infiniband.diags import Tools
from fabwatch.collectors.infiniband.forwarding import RouteReader
from fabwatch.collectors.infiniband.inventory import Inventory
from fabwatch.formats.infiniband.ib_names import Namer
from fabwatch.formats.infiniband.ibnetdiscover import parse_ibnetdiscover

FABRIC = (Path(__file__).parents[1] / "fixtures" / "ibnetdiscover.txt").read_text()
TARGETS = Inventory(Namer({0x10: "mapped"}), 1e9).merge(parse_ibnetdiscover(FABRIC), 0)


def table(guid, lids=2):
    entries = "".join(f"0x{lid:04x} {lid % 200:03} \n" for lid in range(1, lids + 1))
    header = f"Unicast lids [0x0-{lids:#x}] of switch Lid 1 guid {guid:#018x} (leaf):"
    return f"{header}\n{entries}{lids} valid lids dumped \n"


class Fabric:
    def __init__(self, folder):
        self.folder, self.now, self.dumps = folder, 0, []
        self.reader = RouteReader(Tools(None, None, 1), lambda: self.now, 300, 30, timeout=60)
        self.answer(table(0x10))

    def answer(self, text, then=""):
        (self.folder / "out").write_text(text)
        (self.folder / "dump_fts").write_text(f"#!/bin/sh\ncat {self.folder}/out\n{then}\n")
        (self.folder / "dump_fts").chmod(0o755)

    async def at(self, now):
        self.now = now
        self.reader.latest(TARGETS)
        if self.reader.refresh.is_running:
            self.dumps.append(now)
            await self.reader.refresh.wait()
        return self.reader.latest(TARGETS)


@pytest.fixture
def fabric(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    return Fabric(tmp_path)


async def test_dumps_are_periodic_and_rate_limited_and_repeated_once_rerouting_is_over(fabric):
    first = await fabric.at(0)
    for now in range(10, 500, 10):
        if 100 <= now <= 130:
            fabric.reader.expect_change()
        assert await fabric.at(now) is first
    assert fabric.dumps == [0, 30, 100, 130, 160, 460]
    assert [(x.switch, x.guid) for x in first.tables] == [("mapped", 0x10)]


async def test_after_a_slow_dump_only_the_switch_with_a_dead_port_is_read_again(fabric):
    row = next(row for row, (guid, number) in enumerate(TARGETS.ends) if guid == 0x10)
    text = table(0x10, TARGETS.ends[row][1])
    fabric.answer(text)
    fabric.reader.latest(TARGETS)
    fabric.now = 100  # It takes that long.
    await fabric.reader.refresh.wait()
    (fabric.folder / "dump_fts").rename(fabric.folder / "ibroute")
    fabric.reader.expect_change()
    for now in (110, 120, 130):
        await fabric.at(now)
        fabric.reader.watch(TARGETS, np.array([row]), {(0x10, 0): b"\1"})
        await fabric.reader.recheck.wait()
    assert not fabric.dumps
    assert (fabric.reader.dump.began_at, fabric.reader.dump.read_at) == (0, {"mapped": 130})


@pytest.mark.parametrize(
    ("text", "then", "reason"),
    [
        ("", "echo Failed to discover fabric >&2; exit 255", "Failed to discover fabric"),
        ("", "", "it found no switch"),
        (table(0x10)[:-25], "", "cut short"),
    ],
    ids=["fails", "empty", "cut short"],
)
async def test_a_failure_keeps_the_last_tables(fabric, text, then, reason):
    first = await fabric.at(0)
    fabric.answer(text, then)
    assert await fabric.at(300) is first
    assert fabric.reader.note.startswith("keeping the last forwarding tables")
    assert reason in fabric.reader.note
    assert (fabric.reader.dump.began_at, fabric.reader.dump.read_at) == (300, {"mapped": 0})


async def test_a_dump_that_hangs_is_ended(fabric):
    fabric.reader = RouteReader(Tools(None, None, 1), lambda: 0, 300, 30, timeout=0.05)
    fabric.answer("", "exec sleep 600")
    assert await fabric.at(0) is None
    assert fabric.reader.note == "no forwarding tables: dump_fts was silent for 0.05 s"


async def test_output_of_many_megabytes_is_read_whole(fabric):
    one = table(0x10, 40000)
    fabric.answer("".join(one.replace("0010 (", f"{x:04x} (") for x in range(0x10, 0x41, 2)))
    first, last = (await fabric.at(0)).tables
    assert first.out_port.tolist() == last.out_port.tolist()
    assert last.out_port[1:].tolist() == [lid % 200 for lid in range(1, 40001)]
