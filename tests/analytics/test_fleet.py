"""What fails most, from what the real engine found and the store kept."""

import sqlite3
from contextlib import closing
from dataclasses import replace

import pandas as pd
import pytest
from scipy.stats import chi2, nbinom

from fabwatch.analytics.fleet import fleet
from fabwatch.model.event_log import EntryType, LogEntry
from fabwatch.model.topology import Details, Link, Module
from fabwatch.report.fleet import fleet_lines
from fabwatch.store import link_inventory
from fabwatch.util.units import DAY, HOUR
from tests.support import rig as rigs
from tests.support.processes import fabwatch
from tests.support.rig import HALF, START, port
from tests.support.stage import Stage
from tests.support.stored_rig import StoredRig

LINKS = 24


@pytest.fixture
def rig(tmp_path):
    rig = StoredRig(tmp_path, interval=600)
    for number, link in enumerate(rig.plan.links):
        plug(rig, str(link.a), f"S{number + 1}", "P-odd" if number % 2 else "P-even")
    rig.load(0.5)
    yield rig
    rig.database.close()


def plug(rig, name, serial, part="P-even", **more):
    for end in rig.ends(name):
        rig.details[end] = Details(Module("Acme", part, serial, **more))


def flap(rig, name):
    rig.step(2, lambda: rig.bounce(name)).step()
    return next(x.id for x in rig.snapshot.incidents if name in map(str, x.ports))


def ask(rig, by="part", since=0):
    answer = fleet(rig.database, since, rig.now, by, slice(0, 100))
    assert list(fleet_lines(answer))
    return answer


def table(rig, by="part", *columns):
    return {x["name"]: tuple(x[y] for y in columns) for x in ask(rig, by)["groups"]}


def test_with_nothing_watched_it_says_so(rig):
    answer = ask(rig)
    assert (answer["all"], answer["groups"], answer["spares"]) == (None, [], [])
    assert "nothing can be said" in answer["summary"]


def test_a_rate_has_the_exact_poisson_range(rig):
    rig.step(4)
    flap(rig, "h1:mlx5_0")
    assert table(rig, "part", "links", "link_hours", "failures") == {
        "P-even": (12, 12, 1),
        "P-odd": (12, 12, 0),
    }
    answer = ask(rig)
    failed, quiet = answer["groups"]
    ends = chi2.ppf(0.025, 2) / 2, 1, chi2.ppf(0.975, 4) / 2
    assert [*failed["failures_per_link_year"].values()] == pytest.approx([x * 730.5 for x in ends])
    assert failed["mtbf_hours"]["expected"] == 12
    assert quiet["failures_per_link_year"]["high"] == pytest.approx(3.68888 * 730.5, rel=1e-4)
    assert quiet["mtbf_hours"]["expected"] is None
    assert "too few to tell" in answer["summary"]
    assert answer["spares"][0]["spares"] is None


def test_only_time_that_a_link_was_up_and_watched_counts(rig):
    assert ask(rig.step(7))["all"]["link_hours"] == LINKS
    rig.silent |= set(rig.ends("h1:mlx5_0"))
    rig.step(6)
    rig.down("h2:mlx5_0")
    rig.step()
    rig.step(6)
    before = ask(rig)["all"]["link_hours"]
    rig.step(6).restart(after=3 * DAY).step()
    assert ask(rig)["all"]["link_hours"] == pytest.approx(before + LINKS - 2)
    assert rig.database.rows("SELECT count(*) FROM links") == [(LINKS,)]


def test_a_period_takes_its_share_of_a_day(rig):
    rig.step(13)
    assert ask(rig, since=rig.now - HOUR / 2)["all"]["link_hours"] == pytest.approx(LINKS / 2)


def test_a_large_fabric_is_listed_over_several_steps(rig, monkeypatch):
    monkeypatch.setattr(link_inventory, "_MAX_LINKS_PER_STEP", 10)
    rig.step()
    assert [ask(rig.step())["all"]["links"] for _ in range(3)] == [10, 20, LINKS]


def test_a_failure_stays_with_the_module_that_was_taken_out(rig):
    rig.step(2)
    number = flap(rig, "h1:mlx5_0")
    plug(rig, "h1:mlx5_0", "S99", "P-new")
    rig.step().tell("repaired", number).step(10)
    assert table(rig, "part", "links", "failures") == {
        "P-even": (12, 1),
        "P-odd": (12, 0),
        "P-new": (1, 0),
    }
    assert table(rig, "age", "links") == {"under 1 month": (1,), "unknown": (LINKS,)}
    answer = ask(rig)
    assert answer["all"]["links"] == LINKS
    assert [(x["name"], x["repairs"], x["held"]) for x in answer["repairs"]] == [
        ("module replaced", 1, 1)
    ]
    spares = {x["part"]: (x["in_service"], x["replaced"], x["used"]) for x in answer["spares"]}
    assert spares == {"P-even": (11, 1, 1), "P-odd": (12, 0, 0), "P-new": (1, 0, 0)}


def test_repairs_fail_come_back_or_wait(rig):
    rig.step(2)
    first = flap(rig, "h1:mlx5_0")
    rig.tell("repaired", first).step(3)
    flap(rig, "h1:mlx5_0")
    rig.tell("repaired", first).step(10)
    rig.tell("repaired", flap(rig, "h1:mlx5_0")).step()
    answer = ask(rig)
    assert answer["repairs"] == [
        {"name": "no new module seen", "repairs": 3, "held": 0}
        | {"failed": 1, "came_back": 1, "untested": 1}
    ]
    assert [(x["link"], x["outcome"]) for x in answer["failed_repairs"]] == [
        ("h1:mlx5_0 ↔ l0:1", "came_back"),
        ("h1:mlx5_0 ↔ l0:1", "failed"),
    ]


def test_a_link_that_trains_slower_stays_in_its_speed(rig):
    rig.step(2).set_link("h1:mlx5_0", **HALF)
    rig.step(8).restart().step(2)
    assert table(rig, "speed", "links", "failures") == {"400 Gb/s": (LINKS, 1)}


def test_new_firmware_starts_a_group_and_a_fact_that_is_learnt_does_not(rig):
    rig.step(4)
    plug(rig, "h1:mlx5_0", "S1", firmware="1.0")
    rig.step(3)
    plug(rig, "h1:mlx5_0", "S1", firmware="2.0")
    rig.step(3)
    hours = table(rig, "firmware", "link_hours")
    assert (hours["P-even 1.0"], hours["P-even 2.0"]) == ((1,), (0.5,))


def test_the_cable_list_counts_where_modules_say_nothing(rig):
    rig.details.clear()
    listed = Module("Listed", "DAC-2", length_m=2)
    links = [x._replace(module=listed, installed=START - 400 * DAY) for x in rig.plan.links]
    rig.plan = replace(rig.plan, links=(*links[:20], *rig.plan.links[20:]))
    rig.step(2)
    names = {"vendor": "Listed", "length": "2 m", "age": "1 to 2 years"}
    for by, name in (names | {"batch": "DAC-2 installed 2025-12"}).items():
        assert table(rig, by, "links") == {name: (20,), "unknown": (4,)}


def test_a_switch_that_takes_all_its_links_with_it_blames_no_part(rig):
    rig.step(2).step(2, lambda: [rig.bounce(x) for x in rig.ports_of("l0")[:5]]).step(2)
    assert [x.kind for x in rig.snapshot.incidents] == ["flap"]
    answer = ask(rig)
    assert (answer["all"]["failures"], answer["shared_failures"]) == (0, 1)


def test_a_fault_that_was_there_from_the_start_is_no_failure_in_the_period(rig):
    rig.set_link("h1:mlx5_0", **HALF, expected_speed_gbps=400)
    rig.step(8)
    assert rig.open == [("degraded", "critical")]
    assert ask(rig)["all"]["failures"] == 0


@pytest.mark.slow
def test_spares_cover_the_predicted_quarter(rig):
    rig.interval = HOUR
    rig.engine = rig.new_engine()
    rig.step(2)
    flap(rig, "h1:mlx5_0")
    flap(rig, "h2:mlx5_2")
    rig.step(7 * 24)
    hours = (rig.now - START) / HOUR - 1
    even = ask(rig)["spares"][0]
    assert even["expected"] == pytest.approx(2 * 91 * 24 / hours, abs=0.05)
    assert even["spares"] == nbinom.ppf(0.95, 2.5, hours / (hours + 91 * 24))


def test_time_that_was_not_watched_is_no_record(rig):
    rig.step(2)
    flap(rig, "h1:mlx5_0")
    flap(rig, "h2:mlx5_1")
    answer = ask(rig.restart(after=100 * DAY).step(2))
    assert answer["summary"].startswith("2 failures on 24 links in 80 min: one every 40 min.")
    assert answer["spares"][0]["spares"] is None


def test_ports_that_are_read_before_their_cabling_are_no_more_links(rig):
    cabling, rig.plan = rig.plan, None
    rig.step(2).discovered = cabling
    assert ask(rig.step(2))["all"]["links"] == LINKS


def test_a_link_keeps_its_past_through_a_new_adapter(rig, monkeypatch):
    def adapter(guid):
        own = port("h1:mlx5_0")._replace(guid=guid, number=1)
        monkeypatch.setattr(rigs, "port", lambda name: own if name == str(own) else port(name))
        rig.discovered = replace(cabling, links=(Link(own, port("l0:1")), *cabling.links[1:]))

    cabling, rig.plan = rig.plan, None
    adapter(1)
    rig.step(2).tell("repaired", flap(rig, "h1:mlx5_0")).step(10)
    adapter(2)
    flap(rig.step(2), "h1:mlx5_0")
    answer = ask(rig)
    assert (answer["all"]["links"], answer["all"]["failures"]) == (LINKS, 2)
    assert [x["outcome"] for x in answer["failed_repairs"]] == ["came_back"]


@pytest.mark.parametrize(("then", "failures"), [("nothing", 0), ("a repair", 1), ("a flap", 1)])
def test_a_reboot_is_no_failure_of_a_hosts_only_link(tmp_path, then, failures):
    rig = StoredRig(tmp_path, rails=1, interval=300)
    with closing(rig.database):
        rig.load(0.5)
        rig.step(3).power_off("h1")
        assert rig.step(4).open == [("link_down", "warning")]
        rig.power_on("h1")
        rig.tell("repaired") if then == "a repair" else rig.step()
        rig.step(4).step(2 * (then == "a flap"), lambda: rig.bounce("h1:mlx5_0"))
        assert ask(rig.step(2))["all"]["failures"] == failures


def test_a_removed_link_needs_no_spare(rig):
    def in_service(kind):
        rig.records.event_log.append(LogEntry(rig.now, kind, ports=(port("h1:mlx5_0"),)))
        return {x["part"]: x["in_service"] for x in ask(rig.step())["spares"]}

    rig.step(2)
    assert in_service(EntryType.LINK_REMOVED) == {"P-even": 11, "P-odd": 12}
    assert in_service(EntryType.LINK_ADDED) == {"P-even": 12, "P-odd": 12}


def test_a_clock_that_is_set_back_hides_nothing(rig, tmp_path):
    flap(rig.step(2), "h1:mlx5_0")
    rig.records.event_log.append(LogEntry(rig.now, EntryType.MASTER_CHANGED, text="A change."))
    rig.step().restart(after=-3 * DAY).engine = rig.new_engine()
    rig.engine.restore_incidents(rig.now, [], 1)
    flap(rig.step(2), "h2:mlx5_1")
    with Stage(tmp_path, rig.snapshot) as stage:
        whole = stage.ask("fleet")[1]["all"]
        assert (whole["links"], whole["failures"]) == (LINKS, 2)
        assert whole["link_hours"] == pytest.approx(LINKS * 9 / 6)
        assert stage.ask("fleet", until=rig.now)[1]["all"]["failures"] == 1
        assert stage.ask("changes")[1]["counts"] == {"master_changed": 1}
        assert fabwatch("export", "--out", tmp_path / "out", "--url", stage.url).returncode == 0
    events = pd.read_parquet(tmp_path / "out/events.parquet")
    assert events["incident_id"][events["type"] == "opened"].tolist() == [1, 2]


def test_the_repair_of_a_link_that_was_never_up_counts(rig):
    rig.set_link("h1:mlx5_0", up=0)
    rig.step(3).tell("repaired").up("h1:mlx5_0")
    answer = ask(rig.step(10))
    assert (answer["all"]["failures"], answer["repairs"][0]["held"]) == (0, 1)


def test_modules_that_correct_the_cable_list_were_not_replaced(rig):
    modules, rig.details = rig.details, {}
    listed = (x._replace(module=Module("Acme", "P-even", f"OLD{x.b}")) for x in rig.plan.links)
    rig.plan = replace(rig.plan, links=tuple(listed))
    rig.step(2).details = modules
    assert [(x["in_service"], x["used"]) for x in ask(rig.step(2))["spares"]] == [(12, 0)] * 2


def test_a_fault_that_four_one_ended_links_share_blames_no_part(tmp_path):
    rig = StoredRig(tmp_path, interval=600, plan=False)
    rig.silent = {x for x in rig.peer if not x.startswith("l0:")}
    rig.step(2).step(2, lambda: [rig.bounce(x) for x in rig.ports_of("l0")[:4]]).step(2)
    answer = ask(rig)
    rig.database.close()
    assert (answer["all"]["failures"], answer["shared_failures"]) == (0, 1)


@pytest.mark.parametrize(
    ("table", "damage", "links"),
    [
        ("link_days", "seconds = x'01'", LINKS),
        ("link_measures", "data = x'01'", LINKS),
        ("links", "since = 'x' WHERE id = 2", LINKS - 1),
    ],
)
def test_a_damaged_row_is_left_out(rig, tmp_path, caplog, table, damage, links):
    flap(rig.step(2), "h1:mlx5_0")
    with closing(sqlite3.connect(tmp_path / "fabwatch.db")) as connection, connection:
        connection.execute(f"UPDATE {table} SET {damage}")
    whole = ask(rig.restart().step(2))["all"]
    assert (whole["links"], whole["failures"], caplog.records) == (links, 1, [])
