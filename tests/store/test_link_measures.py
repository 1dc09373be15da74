"""The measures that the daemon stores for the risk model."""

import asyncio

import numpy as np
import pytest

from fabwatch.emulator.emulator import Emulator, link_physics
from fabwatch.emulator.scenario import load_scenario
from fabwatch.model.link_measures import LEVELS, MEASURES
from fabwatch.store.link_measures import decoded, measure_row, read_measures
from fabwatch.util.units import DAY, HOUR
from tests.support.monitoring import Driven
from tests.support.rig import Rig
from tests.support.stored_rig import StoredRig

SCENARIO = """
fabric = "hosts=8,rails=2,radix=8,ethernet=1"
interval = 60

[[fault]]
kind = "flap"
start = "10m"
every = "10m"
"""


def stored(database, now, name="h1:mlx5_0"):
    """Return a link's measures on a day. One with no row is left out."""
    query = "SELECT max(id) FROM links WHERE a_node || ':' || a_port = ?"
    ((link,),), day = database.rows(query, name), int(now // DAY)
    rows = read_measures(database, day, day)
    return {x: pytest.approx(decoded(x, y)[link], nan_ok=True) for (_, x), y in rows.items()}


@pytest.fixture
def rig(tmp_path):
    rig = StoredRig(tmp_path, interval=300)
    yield rig
    rig.database.close()


@pytest.mark.parametrize("name", MEASURES)
def test_a_byte_keeps_unknown_apart_from_the_lowest_value(name):
    lowest, step = MEASURES[name]
    values = np.array([np.nan, lowest, lowest - 99, lowest + 7.4 * step, 1e9], np.float32)
    expected = [np.nan, lowest, lowest, lowest + 7 * step, lowest + 254 * step]
    found = decoded(name, measure_row(0, name, values).values["data"])
    assert found == pytest.approx(expected, nan_ok=True)


def test_the_daemon_stores_what_an_emulated_fabric_measures(tmp_path):
    (tmp_path / "scenario.toml").write_text(SCENARIO)
    rig = Rig()
    emulator = Emulator(load_scenario(tmp_path / "scenario.toml"), 3, rig.now)
    wiring = emulator.fabric.wiring
    rig.plan, rig.batch = emulator.fabric.topology, lambda: emulator.sample(rig.now)

    async def run():
        monitor = Driven(rig, tmp_path)
        await monitor.steps(45)
        await monitor.close()
        return monitor

    records = asyncio.run(run()).records
    reader, day = records.reader(), int(rig.now // DAY)
    by_end = dict(reader.rows("SELECT a_identity, id FROM links"))
    ids = [by_end[wiring.ports[wiring.ends(x)[0]].identity] for x in wiring.links]
    found = {x: decoded(x, y)[ids] for (_, x), y in read_measures(reader, day, day).items()}
    usual = {x: y.reshape(-1, 2) for x, y in link_physics(wiring, 3).usual().items()}
    for name, expected, within in (
        ("log_ber", usual["log_ber"].max(axis=1), 0.5),
        ("better_log_ber", usual["log_ber"].min(axis=1), 0.5),
        ("fec_tail", usual["log_ber"].max(axis=1) + 14.6, 2.5),
        ("rx_dbm", usual["rx_dbm"].min(axis=1), 0.2),
        ("better_rx_dbm", usual["rx_dbm"].max(axis=1), 0.2),
        ("celsius", usual["celsius"].max(axis=1), 3.5),
    ):
        assert found[name] == pytest.approx(expected, abs=within, nan_ok=True), name
    downs = sum(x["times"] for x in records.link_events(0, rig.now + 1))
    assert sorted(found["bounces"]) == [0] * (len(ids) - 1) + [downs]
    assert downs >= 3


def test_what_is_not_read_is_unknown(rig):
    rig.set("h2:mlx5_0", rx_power_dbm=-2)
    rig.add("h2:mlx5_0", link_recoveries=5)
    rig.step().set_link("h3:mlx5_0", enabled=0, up=0)
    rig.step().now += DAY
    rig.step(2)
    unknown = dict.fromkeys(MEASURES.keys() - {"celsius", "fec_tail"}, np.nan)
    assert stored(rig.database, rig.now) == unknown | {"bounces": 0}
    assert stored(rig.database, rig.now, "h3:mlx5_0") == unknown
    known = {"rx_dbm": -2, "retrainings": 0, "bounces": 0}
    assert stored(rig.database, rig.now, "h2:mlx5_0") == unknown | known


def test_a_reading_that_stops_is_not_carried_into_later_days(tmp_path):
    rig = StoredRig(tmp_path, interval=HOUR)
    rig.set_link("h1:mlx5_0", rx_power_dbm=-2)
    rig.step(3)
    for end in rig.ends("h1:mlx5_0"):
        del rig.gauges[end]["rx_power_dbm"]
    rig.step(44)
    assert stored(rig.database, rig.now)["rx_dbm"] == np.nan
    rig.database.close()


def test_counts_and_averages_go_on_after_a_restart_and_counts_begin_again_each_day(rig):
    rig.set_link("h1:mlx5_0", rx_power_dbm=0)
    rig.add("h1:mlx5_0", link_recoveries=40)
    rig.step(2)
    for _ in range(2):
        rig.bounce("h1:mlx5_0")
        rig.step(4).add("h1:mlx5_0", link_recoveries=1)
        rig.step(2).restart().step()
    rig.set("h1:mlx5_0", rx_power_dbm=-1.5)
    today = stored(rig.database, rig.restart().step().now)
    assert (today["bounces"], today["retrainings"]) == (2, 2)
    assert -0.4 < today["rx_dbm"].expected < 0
    tomorrow = stored(rig.database, rig.restart(after=DAY).step(2).now)
    assert (tomorrow["bounces"], tomorrow["retrainings"]) == (0, 0)
    assert -0.8 < tomorrow["rx_dbm"].expected < today["rx_dbm"].expected


def test_a_restart_of_a_host_is_no_bounce(rig):
    rig.step(2).power_off("h1")
    rig.step().power_on("h1")
    rig.step(5)
    assert rig.records.link_events(0, rig.now)
    assert stored(rig.database, rig.now)["bounces"] == 0


def test_old_levels_are_kept_weekly_and_nothing_beyond_13_months(rig):
    today = int(rig.now // DAY)
    for day in range(today - 420, today):
        for name in ("log_ber", "bounces"):
            rig.database.write(*measure_row(day, name, np.zeros(3, np.float32)))
    kept = read_measures(rig.step().database, 0, today - 1)
    counts, levels = (sorted(today - x for x, y in kept if (y in LEVELS) == z) for z in (0, 1))
    assert counts == [*range(1, 398)]
    assert levels[:14] == [*range(1, 15)]
    assert set(np.diff(levels[14:])) == {7}
    assert levels[-1] > 390
