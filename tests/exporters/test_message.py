import pytest

from fabwatch.model.estimate import Range
from fabwatch.model.finding import Severity
from fabwatch.model.snapshot import SourceHealth
from fabwatch_exporters.receivers.escaping import escape_mentions
from fabwatch_exporters.receivers.message import digest, message
from tests.support.alerts import PAGE, alert, life, slow_link
from tests.support.rig import START, Rig, job

BY = {"at": "2027-01-15T09:00:00Z", "by": "night shift", "comment": "new cable"}


def test_it_says_which_link_what_is_wrong_the_cost_and_one_action():
    incident = slow_link(cable="C-0417")
    incident["ports"][0]["rack"] = "A1"
    incident["ports"][1] |= {"rack": "B7", "label": "1/1"}
    told = message(alert(incident))
    assert told.title == "Critical: degraded link on east (incident 1)"
    what, where, cost, action = told.lines
    assert what == "h1:mlx5_0 ↔ l0:1 runs at 200 of 400 Gb/s, on 2 of 4 lanes"
    assert where == "Where: h1:mlx5_0 (rack A1) ↔ l0:1 (rack B7, panel 1/1), cable C-0417"
    assert cost.startswith("Cost: 512 GPUs of train losing 23%")
    assert cost.endswith("GPU-hours lost so far.")
    assert action.startswith("Action: Drain h1 first")
    assert told.url == f"{PAGE}#incident-1"


def test_the_ends_are_told_once():
    assert not any(line.startswith("Where") for line in message(alert(slow_link())).lines)
    assert message(alert(slow_link(summary="Slow"))).lines[1] == "Where: h1:mlx5_0 ↔ l0:1"


def test_a_failed_switch_is_placed_by_rack_and_not_by_port():
    rig = Rig().step()
    rig.power_off("s1")
    incident = rig.minutes(10).incident.to_json()
    for port in incident["ports"]:
        port["rack"] = "S" if port["node"] == "s1" else "L"
    assert message(alert(incident)).lines[1] == "Where: 8 ports in racks L, S"


def test_blindness_has_a_cause_and_no_cost():
    rig = Rig().step()
    rig.sources = (SourceHealth("fabric", START, rig.now, error="no port answered"),)
    lines = message(alert(rig.minutes(10).incident.to_json())).lines
    assert [line.split()[0] for line in lines] == ["Source", "Cause:", "Action:"]


@pytest.mark.slow
def test_an_escalation_says_so_even_if_someone_has_acknowledged_it():
    incident = life()[1] | {"state": "acknowledged", "acknowledged": BY}
    told = message(alert(incident, "escalated", was=Severity.WARNING))
    assert told.title.startswith("Now critical: flapping link")
    assert "Acknowledged by night shift (new cable)." in told.lines
    assert message(alert(incident, "acknowledged")).title.startswith("Acknowledged: ")


def test_a_resolved_incident_has_a_final_cost_and_no_action():
    told = message(alert(life()[2], "resolved"))
    assert told.title.startswith("Resolved: ")
    assert told.lines[1].startswith("It was open for ")
    assert told.lines[-1].endswith("GPU-hours lost.")


def test_an_incident_that_was_not_seen_to_recover_is_closed_and_not_green():
    ended = alert(life()[2] | {"unverified": "its link was removed"}, "resolved")
    assert message(ended).title.partition(":")[0] == "Closed"
    assert message(ended).tone == "info"
    assert "1 closed" in digest([ended, alert(slow_link(id=2))]).lines[0]


def test_a_merged_incident_does_not_read_as_mended():
    told = message(alert(life()[2] | {"merged_into": 9}, "resolved"))
    assert told.title.startswith("Merged: ")
    assert told.lines[-1].endswith("part of incident 9.")


@pytest.mark.parametrize(("state", "said"), [("failed", True), ("testing", False)])
def test_a_repair_that_failed_is_told(state, said):
    lines = message(alert(slow_link(repair=BY | {"state": state}))).lines
    assert ("The repair by night shift did not hold (new cable)." in lines) == said


@pytest.mark.parametrize("incident", [None, slow_link()], ids=["of a window", "of a repair"])
def test_a_report_is_its_own_text(incident):
    told = message(alert(incident, "report", text=("It is over", "One.", "", "Two.")))
    assert told.title == "It is over (east)"
    assert told.lines == ("One.", "Two.")


def test_a_report_with_a_long_title_keeps_its_verdict():
    title = f"Maintenance of {'leaf01, ' * 30}has ended: 2 links came back worse"
    assert message(alert(type="report", text=(title,))).lines[0].endswith("came back worse")


@pytest.mark.parametrize(
    "text", ["h1:mlx5_0 ↔ l0:1: lane 2", "intel:Ethernet1/1", "at 2027-01-15T08:04:00Z", "h1.lab"]
)
def test_ordinary_names_can_be_copied(text):
    assert escape_mentions(text) == text


def test_a_digest_has_each_incident_once_as_it_was_last():
    warning, critical, resolved = life()
    other = slow_link(id=2)
    report = alert(type="report", text=("Maintenance ended", "Nothing is worse."))
    told = digest([alert(warning), alert(other), report, alert(critical), alert(resolved)])
    assert told.title == "2 incidents and 1 report on east"
    assert told.head[0] == "1 critical, 1 resolved."
    states = [line.partition(":")[0] for line in told.items]
    assert states == ["• Critical", "• Maintenance ended", "• Resolved"]
    assert told.items[0].endswith("512 GPUs of train losing 23%")
    assert told.tone == "critical"
    assert told.url == PAGE


def test_one_incident_is_told_in_full_however_many_alerts_waited():
    alerts = [alert(each) for each in life()]
    assert digest(alerts) == message(alerts[-1])


@pytest.mark.slow
def test_a_digest_adds_up_the_cost_and_keeps_the_order_of_the_page():
    jobs = [job(f"j{n}", (f"h{2 * n + 1}", f"h{2 * n + 2}"), 64 * 2**n) for n in range(3)]
    rig = Rig(hosts=6, jobs=tuple(jobs)).step()
    for end in ("h1:mlx5_0", "h5:mlx5_1", "h3:mlx5_2"):
        rig.set_link(end, lanes=2, speed_gbps=200)
    incidents = rig.minutes(60).snapshot.incidents
    told = digest([alert(each.to_json()) for each in reversed(incidents)])
    assert [line.split()[2] for line in told.items] == ["h5:mlx5_1", "h3:mlx5_2", "h1:mlx5_0"]
    gpus = sum(each.impact.gpus_lost.expected for each in incidents)
    hours = sum(each.impact.gpu_hours_lost.expected for each in incidents)
    assert f"work of {gpus:.0f} GPUs is being lost; {hours:.0f} GPU-hours" in told.head[1]


def test_a_digest_adds_up_money_and_does_not_count_the_unknown_as_free():
    incidents = [slow_link(id=number) for number in range(3)]
    for each in incidents:
        each["impact"]["money"] = {"currency": "EUR", "lost": Range(9, 20, 30).to_json()}
    incidents[2]["impact"]["priced"] = False
    cost = digest([alert(each) for each in incidents]).head[1]
    assert "about 40 EUR" in cost
    assert cost.endswith("1 not priced.")
