import asyncio
import itertools
import os
import time
from collections import Counter
from contextlib import asynccontextmanager

import pytest

from fabwatch.collectors.base import CollectorContext
from fabwatch.collectors.mlxlink.collector import MlxlinkSettings
from fabwatch.collectors.mlxlink.poller import PollQueue
from fabwatch.collectors.mlxlink.tool import PollTarget, Tool, panel_place
from fabwatch.formats.infiniband.ibnetdiscover import Device
from fabwatch.model.topology import Port, PortType
from fabwatch.util.errors import SetupError, SourceError
from tests.support.mlxlink import StandIn, gather, output
from tests.support.processes import PATIENCE, need

STOPS = [PollTarget(Port(f"s{n // 10}", str(n)), f"lid-{n // 10}") for n in range(100)]


@pytest.mark.parametrize(
    ("device_id", "ports", "number", "place"),
    [
        (0xD2F2, 65, 33, "17/1"),
        (0xD2F2, 65, 64, "32/2"),
        (0xD2F2, 129, 5, "2/1"),
        (0xD2F2, 129, 8, "2/2/2"),
        (0xD2F0, 41, 33, "33"),
        (0xD2F0, 81, 33, "17"),
        (0xD2F0, 81, 34, "17/2"),
        (0xCF08, 37, 33, "33"),
        (0xD2F4, 145, 33, None),
    ],
)
def test_a_switch_port_goes_by_its_place_on_the_panel(device_id, ports, number, place):
    assert panel_place(Device("", True, ports, device_id), number) == place


def turns(queue, seconds):
    for now in seconds:
        if stop := queue.next(now):
            queue.done(stop)
            yield stop


def test_suspects_go_first_and_leave_half_of_the_turns_to_the_rest():
    queue = PollQueue(revisit=5)
    queue.set_targets(STOPS)
    queue.prioritize([Port("elsewhere", "1"), *(stop.port for stop in STOPS[70:])])
    visited = list(turns(queue, range(200)))
    assert visited[0] == STOPS[70]
    assert set(visited) == set(STOPS)
    assert Counter(visited)[STOPS[70]] > 30


def test_no_port_is_visited_too_soon_and_new_cabling_does_not_start_the_round_again():
    queue = PollQueue(revisit=1000)
    queue.set_targets(STOPS[:90])
    queue.prioritize([STOPS[0].port])
    visited = list(turns(queue, range(50)))
    queue.set_targets(STOPS)
    assert Counter([*visited, *turns(queue, range(50, 500))]) == Counter(STOPS)


def test_a_switch_is_asked_about_one_port_at_a_time():
    queue = PollQueue(revisit=1)
    queue.set_targets(STOPS)
    assert sorted(x.device for x in iter(lambda: queue.next(0), None)) == sorted(
        {stop.device for stop in STOPS}
    )


@pytest.fixture
def tool(tmp_path, monkeypatch):
    return StandIn(tmp_path, monkeypatch)


@asynccontextmanager
async def local(tmp_path, clock=lambda: 0.0, **keys):
    for index in range(3):
        (tmp_path / f"sys/mlx5_{index}/ports/1").mkdir(parents=True)
        (tmp_path / f"sys/mlx5_{index}/node_guid").write_text(f"0000:0000:0000:001{index}")
    keys = {"scope": "local", "host": "gpu01", "ports_per_second": 200} | keys
    settings = MlxlinkSettings(root=tmp_path / "sys", **keys)
    collector = settings.build("mlxlink", CollectorContext(clock, 10))
    try:
        yield collector
    finally:
        await collector.close()


async def test_one_bad_adapter_hides_no_other_and_an_excluded_one_is_never_asked(tmp_path, tool):
    tool.set("mlx5_0", output())
    async with local(tmp_path, exclude=["*_2"]) as collector:
        batch = await collector.collect()
        assert "raw BER of 2 of 2 ports can be read, each about every 60 s" in collector.note
        async with asyncio.timeout(PATIENCE):
            while "cannot read" not in collector.note:
                await collector.collect()
    assert batch.ports == (Port("gpu01", "mlx5_0", 0x10, 1, type=PortType.ADAPTER),)
    assert batch.counters["corrected_bits"].raw[0] == 100
    assert batch.details[0].module.serial == "S1"
    assert not {*batch.counters, *batch.gauges} & {"up", "link_downs", "raw_ber"}
    assert (
        "1 gave error counts on their last poll; cannot read gpu01:mlx5_1: Fail" in collector.note
    )
    assert not any("mlx5_2" in call for call in tool.calls)


async def test_each_row_has_the_time_of_its_own_visit(tmp_path, tool):
    for index in range(3):
        tool.set(f"mlx5_{index}", output())
    async with local(tmp_path, itertools.count().__next__, revisit="1d") as collector:
        assert len({at for batch in await gather(collector, 3) for at in batch.time}) == 3


@pytest.mark.slow
async def test_visits_come_no_faster_than_the_cap(tmp_path, tool):
    for index in range(3):
        tool.set(f"mlx5_{index}", output())
    began = time.monotonic()
    async with local(tmp_path, time.time, revisit="1ms", ports_per_second=20) as collector:
        await gather(collector, 6)
    assert len(tool.calls) <= 1 + 20 * (time.monotonic() - began)


async def test_a_device_with_no_histogram_is_asked_for_it_once(tool):
    tool.set("lid-0", output())
    refusal = "echo '-E- FEC Histogram is not supported for the current device' >&2; exit 1"
    tool.set("lid-0", refusal, "with-histogram")
    reader = Tool(("mlxlink",), 60)
    for _ in range(2):
        assert (await reader.read(STOPS[0])).counters["corrected_bits"][0] == 100
    assert ["histogram" in call for call in tool.calls] == [True, False, False]


async def test_what_was_read_before_a_failure_is_kept(tool):
    tool.set("lid-0", output(status={"code": 1, "message": "No histogram info available"}))
    assert (await Tool(("mlxlink",), 60).read(STOPS[0])).counters["corrected_bits"][0] == 100


async def test_a_missing_tool_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", os.devnull)
    async with local(tmp_path) as collector:
        with pytest.raises(SetupError, match="mstflint"):
            await collector.collect()


async def test_the_real_tool_takes_every_flag_and_its_complaint_is_passed_on():
    reader = Tool((need("mstlink", "mstflint"),), 60)
    with pytest.raises(SourceError, match=r'^Failed to open device: "lid-5,absent_0,1"'):
        await reader.read(PollTarget(STOPS[0].port, "lid-5,absent_0,1", "17/1"))


async def test_with_no_readable_port_the_first_call_says_why(tmp_path, tool):
    async with local(tmp_path) as collector:
        with pytest.raises(SourceError, match=r"of the 3 to poll: gpu01:mlx5_\d: Failed to open"):
            await collector.collect()
