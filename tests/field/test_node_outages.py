"""A node that goes away, beside the events that look like it, when samples are sparse or lost."""

import pytest

from fabwatch.model.job import Outcome
from tests.support.field import Field


@pytest.mark.parametrize("interval", [10, 60, 300])
@pytest.mark.parametrize(("hosts", "kind"), [(4, "flap"), (8, "node_down")])
def test_a_switch_that_answers_and_keeps_some_links_has_not_gone(hosts, kind, interval):
    field = Field(hosts=8, interval=interval, hours=0.6)
    board = [f"l0:{port}" for port in (*range(1, hosts + 1), 51, 52, 53, 54)]
    for minute in (10, 30):
        field.outage(board, minute, minute)
    assert {each for each, _ in field.run().warned} == {kind}


@pytest.mark.parametrize(("downs", "kinds"), [(3, []), (9, ["flap"])])
@pytest.mark.parametrize("interval", [60, 300])
def test_a_link_that_is_unread_through_a_reboot_shares_in_it(interval, downs, kinds):
    field = Field(hosts=8, rails=4, interval=interval, hours=1)
    field.jobs = []
    field.outage(["h3"], 20, 25)
    field.count("link_downs")[field.at(25), field.ends("h3:mlx5_1")] += downs - 1
    field.silent[field.during(15, 35), field.ends("h3:mlx5_1")] = True
    assert [kind for kind, _ in field.run(link_down={"after": "1h"}).warned] == kinds


@pytest.mark.parametrize(("outcome", "pages"), [(Outcome.COMPLETED, 0), (Outcome.FAILED, 1)])
def test_a_bounce_just_before_a_reboot_does_not_date_it(outcome, pages):
    field = Field(hosts=8, rails=4, interval=300, hours=1)
    field.outage(["h3:mlx5_1"], 20, 20)
    field.end_job("first", 23, outcome=outcome)
    field.power_off(["h2", "h3", "h4"], 24, 32)
    assert len(field.run().pages) == pages


@pytest.mark.parametrize("interval", [60, 300])
def test_a_host_that_has_just_booted_is_not_down_again_when_its_switches_fail(interval):
    field = Field(hosts=8, interval=interval, hours=1)
    field.end_job("first", 18, outcome=Outcome.COMPLETED)
    field.power_off(["h3"], 20, 25)
    field.power_off(["l0", "l1"], 33)
    findings = [x for each in field.run().last.incidents for x in each.findings]
    assert {x.subject.name for x in findings if x.severity != "info"} == {"outage"}


@pytest.mark.parametrize(("back_at", "pages"), [(28, 0), (None, 1)])
def test_a_host_is_overdue_only_once_it_is_seen_to_stay_down(back_at, pages):
    field = Field(hosts=8, interval=300, hours=1.2)
    field.end_job("first", 19, outcome=Outcome.COMPLETED)
    field.power_off(["h3"], 20, back_at)
    field.silent[field.during(25, 50)] = True
    assert sum(x.kind == "node_down" for x in field.run().pages) == pages
