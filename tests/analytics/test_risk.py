"""What fails next: what the model may know, when it is shown, and its work list."""

import csv
import io
import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from fabwatch.analytics.risk import risk
from fabwatch.analytics.signs import SIGNS, Past
from fabwatch.model.risk import Suspect
from fabwatch.model.topology import Details, Module
from fabwatch.report.risk import risk_lines
from fabwatch.report.spreadsheet import risk_csv
from fabwatch.store.database import Database
from fabwatch.util.units import DAY, HOUR, WEEK
from fabwatch.web.risk import _work_list
from tests.benchmarks.risk_score import END, ask, forecast, write
from tests.support.rig import HALF, Rig, job
from tests.support.stage import Stage
from tests.support.stored_rig import StoredRig

# A small fabric that fails often has a large one's history, and is quicker to write.
BUSY = {"fabric": "hosts=64,rails=4", "days": 180, "rate": 0.8}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("past")
    write(folder, 1, 0.9, **BUSY)
    return folder


def edited(folder, copy, *statements):
    shutil.copytree(folder, copy)
    with closing(sqlite3.connect(copy / "fabwatch.db")) as connection, connection:
        for statement in statements:
            connection.execute(statement)
    return copy


def weeks(folder, now=END):
    with closing(Database(folder)) as database:
        return list(Past(database, now).weeks())


def test_with_precursors_the_model_is_shown_with_its_score_and_its_reasons(folder):
    answer, suspects = ask(folder)
    model, rule = answer["model"], answer["plain_rule"]
    assert (answer["method"], answer["why_not_model"]) == ("model", None)
    assert all(model[x] == rule[x] for x in ("weeks", "listed", "failures"))
    assert model["precision"] > 1.5 * rule["precision"] > 0
    assert model["recall"] == pytest.approx(model["hits"] / model["failures"], abs=1e-4)
    assert f"{model['hits']} of the {model['listed']} links" in answer["summary"]
    assert all(x.reasons for x in suspects)
    assert any("in a week" in reason for reason in suspects[0].reasons)
    assert 0.5 < np.mean([x.chance for x in suspects]) / model["precision"] < 2
    assert answer["gpu_hours_per_failure"] == pytest.approx(20, rel=0.3)


@pytest.mark.parametrize("relapse", [0, 0.4])
def test_with_no_precursors_the_plain_rule_is_shown_and_says_why(relapse):
    for seed in range(2):
        answer = forecast(seed, 0, relapse=relapse, **BUSY)
        assert (answer["method"], answer["why_not_model"]) == ("plain_rule", "no_better")
        assert "did not clearly beat" in answer["summary"]


def test_with_a_month_of_history_the_plain_rule_is_shown_with_what_it_has_scored(folder):
    answer, suspects = ask(folder, END - 150 * DAY)
    assert (answer["why_not_model"], answer["p_value"]) == ("too_little_history", None)
    assert answer["plain_rule"]["weeks"] in range(1, 4)
    assert all(x.reasons[0].startswith("it last failed") and x.chance for x in suspects)
    assert len(suspects) >= 10


def test_nothing_that_is_stored_later_changes_what_was_known_in_a_week(folder, tmp_path):
    *_, week = weeks(folder, END - 10 * WEEK)
    cut = edited(
        *(folder, tmp_path / "cut"),
        f"DELETE FROM link_measures WHERE at > {week.start}",
        "DROP TRIGGER events_no_early_delete",
        f"DELETE FROM events WHERE at >= {week.start}",
    )
    same = weeks(cut)[-1]
    assert week.warned.any()
    assert not same.warned.any()
    assert np.array_equal(week.links, same.links)
    assert np.array_equal(week.signs, same.signs, equal_nan=True)


def test_a_week_that_was_not_watched_is_left_out(folder, tmp_path):
    starts = [x.start for x in weeks(folder)]
    day = starts.pop(5) // DAY
    gap = f"DELETE FROM link_days WHERE day BETWEEN {day + 1} AND {day + 3}"
    assert [x.start for x in weeks(edited(folder, tmp_path / "gap", gap))] == starts


def test_failures_whose_cost_is_unknown_are_not_taken_as_free(folder, tmp_path):
    unpriced = "UPDATE incidents SET json = json_set(json, '$.impact.priced', json('false'))"
    assert ask(edited(folder, tmp_path / "blind", unpriced))[0]["gpu_hours_per_failure"] is None


def test_a_week_of_the_real_engine_has_only_links_whose_outcome_is_known(tmp_path):
    rig = StoredRig(tmp_path, interval=HOUR)
    rig.now = (rig.now // WEEK * 7 + 10.5) * DAY  # A Sunday's noon.
    for name in rig.peer:
        rig.set(name, rx_power_dbm=0)
    rig.set("h2:mlx5_0", rx_power_dbm=-2)
    rig.step(2).set_link("h1:mlx5_0", **HALF)
    rig.step(24).set_link("h4:mlx5_0", enabled=0, up=0)
    rig.set_link("h2:mlx5_0", **HALF)
    rig.step(7 * 24)
    names = dict(rig.database.rows("SELECT id, a_node || ':' || a_port FROM links"))
    (week,) = Past(rig.database, rig.now).weeks()
    rig.database.close()
    assert set(names.values()) - {names[x] for x in week.links} == {"h1:mlx5_0", "h4:mlx5_0"}
    assert [names[x] for x in week.links[week.warned]] == ["h2:mlx5_0"]
    signs = dict(zip(SIGNS, week.signs[:, week.warned].ravel().tolist(), strict=True))
    assert (signs["dimness"], signs["bounces"], signs["failures"]) == (pytest.approx(2), 0, 0)
    assert np.isnan([signs[x] for x in ("ber", "light_fall", "retrainings")]).all()


def test_with_nothing_stored_it_lists_nothing_and_says_why(tmp_path):
    with closing(Database(tmp_path)) as database:
        answer, suspects = risk(database, END, np.array([1]))
    assert (answer["why_not_model"], answer["plain_rule"]) == ("too_little_history", None)
    assert suspects == []


@pytest.mark.slow
def test_a_new_site_gets_the_links_that_failed_before_and_not_those_that_are_failing(tmp_path):
    rig = Rig(interval=600)
    rig.details["h1:mlx5_0"] = Details(Module("=cmd()", "P-1", "0012"))
    with Stage(tmp_path, rig.step().snapshot) as stage:

        def steps(count, each=None):
            for _ in range(count):
                known = len(rig.events)
                stage.store(rig.step(1, each).snapshot, rig.events[known:])

        steps(2)
        for name in ("h1:mlx5_0", "h2:mlx5_1", "h3:mlx5_2"):
            rig.set_link(name, **HALF)
            steps(3)
        for name in ("h1:mlx5_0", "h2:mlx5_1"):
            rig.set_link(name, lanes=4, speed_gbps=400)
        steps(6)
        stage.published.update(rig.snapshot)
        first, answer = stage.ask("risk", limit=1)[1], stage.ask("risk")[1]
    assert (first["total"], first["next_offset"], len(first["links"])) == (2, 1, 1)
    assert [x["link"] for x in answer["links"]] == ["h2:mlx5_1 ↔ l1:2", "h1:mlx5_0 ↔ l0:1"]
    assert answer["links_judged"] == 23
    text = "\n".join(x.text for x in risk_lines(answer))
    assert "too little history" in text
    assert "chance not yet measured; GPU-hours at risk: unknown" in text
    _, row = csv.DictReader(io.StringIO(risk_csv(answer)))
    assert (row["vendor"], row["serial"], row["far_node"]) == ("'=cmd()", "'0012", "l0")
    assert (row["chance"], row["gpu_hours_at_risk"], row["gpus"]) == ("", "", "")


def work_list(rig, mean_cost, chances):
    wiring = rig.step().snapshot.wiring
    links = {str(wiring.ports[wiring.ends(x)[0]]): x for x in wiring.links.tolist()}
    suspects = {links[name]: Suspect(0, chance, []) for name, chance in chances.items()}
    hosts = np.array([x for name, x in links.items() if name[0] == "h"])
    items = _work_list(rig.rules, rig.snapshot, suspects, hosts, mean_cost)
    return [(x["at"]["node"], x["gpus"], x["gpu_hours_at_risk"]) for x in items]


def test_the_list_is_ranked_by_chance_times_cost_and_an_idle_link_is_not_free():
    big = job(nodes=("h1", "h2"), gpus=512)
    chances = {"h4:mlx5_0": 0.5, "h1:mlx5_0": 0.2}
    # The mean link has 256 GPUs on it, so a failure costs 1.5 or 0.5 times the mean.
    assert work_list(Rig(jobs=(big,)), 100, chances) == [("h1", 512, 30), ("h4", 0, 25)]
    assert work_list(Rig(jobs=(big,)), None, chances) == [("h1", 512, None), ("h4", 0, None)]
    assert work_list(Rig(), 100, chances) == [("h4", None, 50), ("h1", None, 20)]
    misnamed = replace(big, nodes=("a", "b"))
    assert work_list(Rig(jobs=(misnamed,)), 100, chances) == [("h4", None, 50), ("h1", None, 20)]
