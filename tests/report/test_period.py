"""A daemon's report, from the real engine and store."""

import copy
import csv
import io
import json
import subprocess
from dataclasses import replace
from xml.etree import ElementTree

import pytest

from fabwatch.report.period_page import period_page
from fabwatch.report.period_text import report_lines
from fabwatch.report.spreadsheet import work_csv
from fabwatch.util.errors import InputError
from fabwatch.util.units import HOUR
from tests.support.fortnight import SERIAL, VENDOR, StoredRig, fortnight
from tests.support.pages import Page
from tests.support.processes import need
from tests.support.rig import HALF, job

RISKY = (
    *("17/1", "1E5", "007", "1-2", "12:30", "MAR1", "Sept-2", "TRUE", "(5)", ".5", "#N/A"),
    *("=1+1", "+1+1", "-1+1", "@SUM(1)", " =1+1", "\t=1+1", "a;=1+1", "a\n=1+1", 'a",=1+1'),
)


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    return fortnight(tmp_path_factory.mktemp("state"))


@pytest.fixture(scope="module")
def report(rig):
    return json.loads(json.dumps(rig.report(), allow_nan=False))


@pytest.mark.slow
def test_a_week_stands_beside_the_one_before(rig, report):
    now, before = report["period"], report["previous"]
    modelled = now["modelled"]["expected"], before["modelled"]["expected"]
    assert sum(modelled) == pytest.approx(rig.snapshot.impact.gpu_hours_lost.expected)
    # Half a link takes 0.3 / 1.3 of 512 GPUs, and a step of 1.25 s a fifth. From the first slow
    # sample to the last, that lasted 5 + 11 hours in this week, and 3 in the one before.
    assert modelled == pytest.approx((16 * 512 * 0.3 / 1.3, 3 * 512 * 0.3 / 1.3))
    assert 0 < before["observed"] < now["observed"] <= 16 * 512 / 5
    assert now["planned"] > 0
    assert before["planned"] == 0
    assert now["seen"] == 1
    assert before["seen"] == 1
    assert report["change"] == pytest.approx(modelled[0] - modelled[1])
    assert sum(x["modelled"]["expected"] for x in now["series"]) == pytest.approx(modelled[0])


@pytest.mark.slow
def test_the_work_list_has_what_is_open_or_only_paused_but_not_what_was_repaired(report):
    work = report["work"]
    assert [(x["kind"], x["state"]) for x in work] == [("degraded", "open"), ("flap", "cleared")]
    where = [work[0]["at"][name] for name in ("rack", "node", "panel", "serial")]
    assert where == ["R1", "h1", "mlx5_0", SERIAL]
    assert work[0]["far_end"]["node"] == "l0"


def test_repeat_offenders_and_time_to_repair(report):
    assert [(x["name"], x["incidents_before"], x["downs"]) for x in report["offenders"]] == [
        ("h1:mlx5_0 ↔ l0:1", 1, 0),
        ("l0:51 ↔ s1:1", 0, 3),
    ]
    repairs = report["period"]["repairs"]
    assert [repairs[x]["count"] for x in ("repaired", "cleared", "open")] == [1, 1, 1]
    assert repairs["repaired"]["median_seconds"] == 4 * HOUR  # From its second sample to its sixth.


def test_an_earlier_period_has_only_its_own_incidents(rig, report):
    earlier = rig.report(end="7d")
    assert earlier["period"] == report["previous"]
    assert len(earlier["incidents"]) == 1
    assert earlier["previous"]["seen"] < 0.02


def test_a_period_that_was_not_seen_gets_no_all_clear(rig):
    unseen = rig.report(start="60d", end="50d")
    text = "\n".join(line.text for line in report_lines(unseen))
    assert text.count("Unknown: fabwatch saw none of this period.") == 2
    assert Page(period_page(unseen)).text.count("Unknown: fabwatch saw none of this period.") == 3


@pytest.mark.parametrize(
    "asked", [{"start": "soon"}, {"start": "1d", "end": "2d"}, {"start": "2099-01-01"}]
)
def test_a_bad_period_is_refused(rig, asked):
    with pytest.raises(InputError, match="start"):
        rig.report(**asked)


def test_a_switch_that_is_down_sends_the_technician_to_the_switch(tmp_path):
    rig = StoredRig(tmp_path, jobs=(job(),))
    rig.plan = replace(rig.plan, nodes=tuple(x._replace(rack=x.name) for x in rig.plan.nodes))
    rig.minutes(5).power_off("l1")
    (item,) = rig.minutes(15).report()["work"]
    assert item["kind"] == "node_down"
    assert item["at"]["rack"] == "l1"
    assert item["at"]["port"] is None


def test_a_fault_of_unknown_cost_is_not_free(tmp_path):
    rig = StoredRig(tmp_path)
    rig.counters = {name: {} for name in rig.counters}  # No traffic is known, and no job.
    rig.minutes(5).set("h1:mlx5_0", **HALF)
    report = rig.minutes(5).report()
    assert report["work"][0]["gpu_hours_lost"] is None
    assert "leaves out 1 incident of unknown cost" in Page(period_page(report)).text
    (lost,) = (line.text for line in report_lines(report) if "Lost, modelled" in line.text)
    assert lost.split()[2] == "unknown"


@pytest.mark.slow
def test_a_period_that_was_seen_in_part_gets_no_all_clear(tmp_path):
    rig = StoredRig(tmp_path, jobs=(job(),)).minutes(120)
    for start, is_clear in (("1h", True), ("7d", False)):
        text = " ".join(line.text for line in report_lines(rig.report(start=start)))
        assert ("Nothing needs a technician" in text) == is_clear
        assert ("Cannot tell: none was found, but fabwatch saw only" in text) != is_clear


def test_the_table_fits_80_columns_but_for_its_sentences(report):
    lines = [line.lead + line.text for line in report_lines(report)]
    assert any(line.split()[2:6] == ["R1", "h1", "mlx5_0", SERIAL] for line in lines)
    assert all(len(line) <= 80 for line in lines if not line.endswith("."))


def test_the_page_is_self_contained_and_names_stay_text(report):
    page = Page(period_page(report | {"fabric": '</title><script>"\ud800'}))
    assert page.charts == ["GPU-hours in each 6 h, UTC"]
    for words in (VENDOR, "</title><script>", "more than in the period before", "lanes: 2"):
        assert words in page.text


def risky_csv(report):
    work = [copy.deepcopy(report["work"][0]) for _ in RISKY]
    for item, text in zip(work, RISKY, strict=True):
        item["at"]["serial"] = text
    return work_csv({"work": work})


def test_the_csv_guards_only_what_a_spreadsheet_would_change(report):
    first, second = csv.DictReader(io.StringIO(work_csv(report)))
    assert first["rack"] == "R1"
    assert first["panel"] == "mlx5_0"
    assert first["serial"] == "'1E5"
    assert second["rank"] == "2"
    assert second["serial"] == ""
    assert ";=" not in risky_csv(report)


def test_a_real_spreadsheet_keeps_every_serial_as_text(report, tmp_path):
    (tmp_path / "work.csv").write_text(risky_csv(report), "utf-8-sig")
    convert = need("ssconvert", "gnumeric"), "-T", "Gnumeric_XmlIO:sax:0", "work.csv", "work.xml"
    subprocess.run(convert, cwd=tmp_path, check=True, capture_output=True)
    cells = ElementTree.parse(tmp_path / "work.xml").findall(".//{*}Cell")
    (column,) = (cell.get("Col") for cell in cells if cell.text == "serial")
    serials = [cell for cell in cells if cell.get("Col") == column][1:]
    assert [cell.get("ValueType") for cell in serials] == ["60"] * len(RISKY)  # Strings.
    assert [cell.text.lstrip("'") for cell in serials[:15]] == list(RISKY[:15])
