"""Nothing is deleted, ended or charged because the host's clock jumps."""

import math
import shutil
from dataclasses import replace
from datetime import datetime
from itertools import pairwise

import numpy as np
import pytest

from fabwatch.collectors.infiniband.inventory import Inventory
from fabwatch.formats.infiniband.ib_names import Namer
from fabwatch.formats.infiniband.ibnetdiscover import Discovery, parse_ibnetdiscover
from fabwatch.model.controls import Remark, Silence
from fabwatch.model.state_codec import StateCodec
from fabwatch.store.checkpoint import Checkpoint
from fabwatch.util.units import DAY, HOUR, MINUTE
from tests.store import format_1
from tests.support.discovery import WHOLE
from tests.support.host_clock import Host
from tests.support.monitoring import monitoring
from tests.support.rig import START, Rig

YEARS = 730 * DAY


@pytest.fixture
def host(tmp_path):
    return Host(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("jump", [YEARS, -30])
async def test_a_short_jump_is_ignored_and_logged(host, jump, caplog):
    async with host.running():
        await host.gather_a_past()
        past, lost = host.past(), host.lost
        for host.error in (jump, 0):
            await host.run(40)
            assert host.monitor.snapshot.time == host.true
            assert host.past() == past
        assert 0 < lost < host.lost < 3 * lost
    assert past["silenced"] == ["flap"]
    assert past["bounces"] == 3
    assert past["history"] is True
    assert [state for _, _, state, _ in past["incidents"]] == ["open", "open", "resolved"]
    assert ("jumped 730 days forward" if jump > 0 else "jumped 30 s back") in caplog.text
    assert "is back after 40 s: the jump was ignored" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("jump", [YEARS, -8 * HOUR])
async def test_a_jump_that_lasts_is_followed_there_and_back(host, jump):
    async with host.running():
        await host.gather_a_past()
        past, lost = host.past(), host.lost
        host.error = jump
        await host.run(90)
        assert host.monitor.snapshot.time == host.true + jump
        assert host.monitor.snapshot.silences[0].holds_at(host.true + jump + HOUR)
        host.adapters.bounce(0)
        await host.run(20)
        host.error = 0
        await host.run(30)
        assert host.monitor.snapshot.time == host.true
        assert host.past() == past | {"bounces": 4}
        assert lost < host.lost < 4 * lost


@pytest.mark.slow
@pytest.mark.parametrize("jump", [HOUR, -HOUR])
async def test_a_silence_ends_when_it_would_have_once_the_clock_is_back(host, jump):
    async with host.running():
        await host.run(10)
        day = Silence(0, START - DAY, START + DAY, Remark(START), kinds=("flap",))
        await host.monitor.add_silence(day)
        for host.error in (jump, 0):
            await host.run(90)
            assert host.monitor.snapshot.silences[0].ends == START + DAY + host.error


@pytest.mark.slow
async def test_a_step_back_that_lasts_keeps_baselines_and_totals(host):
    async with host.running():
        await host.gather_a_past()
        for device in range(4):  # Only its past shows that each is slow.
            host.adapters.train(device, 2)
        await host.run(3 * MINUTE)
        slow, lost = host.slow_links(), host.lost
        host.error = -8 * HOUR
        await host.run(10 * MINUTE)
        assert host.monitor.snapshot.time == host.true - 8 * HOUR
        assert host.slow_links() == slow
        assert host.lost > lost
    assert len(slow) == 4


@pytest.mark.slow
async def test_a_step_back_keeps_faults_of_light_and_ber_and_no_date_ahead(tmp_path):
    folder, rig = shutil.copytree(format_1.FOLDER, tmp_path / "state"), format_1.rig_at_the_end()
    rig.now, rig.jobs = START - DAY, ()
    async with monitoring(rig, folder) as monitor:
        await monitor.steps(12)
        kinds = {each.kind for each in monitor.snapshot.incidents if not each.cleared_at}
    assert kinds == {"ber_drift", "optics"}
    with np.load(folder / "engine.npz") as stored:
        times = [stored[name] for name in stored if stored[name].dtype == np.float64]
    assert not any(((each >= START) & (each < START + DAY)).any() for each in times)


def test_a_cable_that_is_down_is_still_asked_about_after_a_step_back(tmp_path):
    before, after, arrays = Inventory(Namer(), DAY), Inventory(Namer(), DAY), {}
    ports = before.merge(parse_ibnetdiscover(WHOLE), START).ports
    before.sync_state(StateCodec(arrays, loading=False).within("sources/infiniband"))
    checkpoint = Checkpoint(tmp_path)
    checkpoint.write(START, lambda: arrays, final=True)
    checkpoint.align(START - HOUR, None)
    checkpoint.load(lambda codec: after.sync_state(codec.within("sources/infiniband")))
    assert after.merge(Discovery(), START - HOUR).ports == ports != ()


@pytest.mark.slow
async def test_a_restart_is_not_taken_for_the_return_of_a_clock_that_was_fast(host, caplog):
    async with host.running():
        await host.run(10)
        host.error = -10 * MINUTE
        await host.run(8 * MINUTE)
    async with host.running():
        assert host.monitor.now() == host.true + host.error
    assert "was saved under a wrong clock" not in caplog.text


@pytest.mark.slow
async def test_a_step_back_does_not_return_to_the_state_from_before_an_old_stop(host):
    async with host.running():
        await host.run(10)
    host.true += 10 * MINUTE
    async with host.running():
        await host.gather_a_past()
        host.true += 2 * DAY
        await host.run(10)
        events, lost = host.monitor.records.link_events(0, math.inf), host.lost
        host.error = -8 * MINUTE
        await host.run(90)
        assert host.monitor.records.link_events(0, math.inf) == events
        assert host.lost > lost


@pytest.mark.slow
async def test_link_events_from_under_a_wrong_clock_get_their_true_times(host):
    async with host.running():
        await host.run(10)
        host.error = YEARS
        await host.run(90)
        host.adapters.bounce(0)
        bounced_at = host.true
        await host.run(10 * MINUTE)
        host.error = 0
        await host.run(90)
        (event,) = host.monitor.records.link_events(0, math.inf)
    assert event["times"] == 1
    assert abs(datetime.fromisoformat(event["time"]).timestamp() - bounced_at) <= 20


@pytest.mark.slow
@pytest.mark.parametrize(
    ("jump", "corrected"),
    [(YEARS, "at the next start"), (8 * HOUR, "while it runs"), (-YEARS, "while it runs")],
)
async def test_a_start_under_a_wrong_clock_loses_nothing(host, jump, corrected, caplog):
    async with host.running():
        await host.gather_a_past()
        past, lost = host.past(), host.lost
    host.error = jump
    async with host.running():
        await host.run(10)
    async with host.running():
        await host.run(10)
        host.adapters.bounce(0)
        await host.run(7 * MINUTE)  # Long enough for what seems old to resolve.
        if corrected == "while it runs":
            host.error = 0
            await host.run(80)
            assert host.monitor.snapshot.time == host.true
    host.error = 0
    async with host.running():
        await host.run(20)
        assert host.monitor.snapshot.time == host.true
        assert host.past() == past | {"bounces": 4}
        assert len(host.monitor.records.link_events(0, math.inf)) == 2
        assert lost <= host.lost < 10 * lost
    assert "was saved under a wrong clock" in caplog.text


@pytest.mark.slow
async def test_a_clock_that_is_corrected_just_after_the_start_is_followed_at_once(host):
    async with host.running():
        await host.run(10)
    host.error = YEARS
    async with host.running():
        await host.run(10)
        host.error = 0
        await host.run(10)
        assert host.monitor.snapshot.time == host.true


@pytest.mark.slow
async def test_a_true_stop_is_not_undone_by_a_later_jump(host):
    async with host.running():
        await host.run(10)
    host.true += 10 * MINUTE
    async with host.running():
        await host.gather_a_past()
        past = host.past()
    for host.error in (-8 * HOUR, 0):
        async with host.running():
            await host.run(20)
            found = host.past() if not host.error else None
    assert found == past


@pytest.mark.slow
async def test_the_file_from_before_a_gap_goes_after_a_week(host):
    for days, files in ((0, 1), (30, 2)):
        host.true += days * DAY
        async with host.running():
            await host.run(10)
        assert len(list(host.folder.glob("state/*.npz"))) == files
    async with host.running():
        host.true += 7 * DAY
        await host.run(10)
    assert len(list(host.folder.glob("state/*.npz"))) == 1


@pytest.mark.slow
async def test_a_clock_a_little_behind_the_state_does_not_blind_it(host):
    async with host.running():
        await host.run(20)
    host.error = -4 * MINUTE
    async with host.running():
        host.adapters.bounce(0, 3)
        await host.run(20)
        assert [each.kind for each in host.monitor.snapshot.incidents] == ["flap"]


@pytest.mark.parametrize("jump", [-1, -4 * MINUTE])
def test_a_small_step_back_is_slewed_away(host, jump):
    clock, times = host.clock(), []
    host.error = jump
    for _ in range(600):
        host.true += 10
        clock.check()
        times.append(clock.now())
    assert min(b - a for a, b in pairwise(times)) >= 9.5
    assert times[-1] == host.true + jump


async def test_a_start_under_an_earlier_clock_on_new_cabling_keeps_the_checkpoint(tmp_path, caplog):
    rig = Rig()
    async with monitoring(rig, tmp_path) as monitor:
        await monitor.steps(3)
    rig.now -= 30 * DAY
    rig.plan = replace(rig.plan, links=rig.plan.links[1:])
    async with monitoring(rig, tmp_path) as monitor:
        await monitor.steps(2)
    assert "failed" not in caplog.text
    assert not list(tmp_path.glob("*.damaged*"))
