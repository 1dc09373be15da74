"""Limits for a class of links, and ignored links."""

import pickle
from dataclasses import replace

import pytest

from fabwatch.engine.impact.what_if import what_if
from fabwatch.model.topology import Details, Medium, Module, Tier
from fabwatch.util.errors import ParseError
from fabwatch.web.fitness import check
from fabwatch.web.views.states import monitoring_gaps
from tests.support.rig import HALF, Rig, job, names, rules

OWN, OTHER = "h1:mlx5_0", "h2:mlx5_1"
QUICK = {"link_down": {"after": "30s"}}


def ignoring(*nodes, **more):
    return Rig(override=[{"nodes": nodes, "ignore": True}], **more).step(3)


def reload(rig, *overrides):
    rig.rules = rules(override=overrides)
    return rig.restart().step()


def selected(rig):
    wiring = rig.snapshot.wiring
    return {str(wiring.ports[wiring.ends(link)[0]]) for link in rig.snapshot.ignored_links}


def warned(rig):
    return {str(x.ports[0]) for x in rig.snapshot.incidents if x.severity != "info"}


@pytest.mark.parametrize(
    ("selector", "links"),
    [
        ({"nodes": "H1"}, {"h1:mlx5_0", "h1:mlx5_1"}),
        ({"nodes": ["h[2-3]:mlx5_0"]}, {"h2:mlx5_0", "h3:mlx5_0"}),
        ({"nodes": ["l1:?"]}, {"h1:mlx5_1", "h2:mlx5_1", "h3:mlx5_1"}),
        ({"rack": "R*"}, {"h3:mlx5_0", "h3:mlx5_1"}),
        ({"rack": "R[5-12]"}, {"h3:mlx5_0", "h3:mlx5_1"}),
        ({"rack": ["R[07-09]", "Hall R7"]}, set()),
        ({"rack": "R7", "nodes": "l0"}, {"h3:mlx5_0"}),
        ({"tier": ["scale-across", "front-end"]}, {OWN}),
        ({"tier": "scale-out", "nodes": "h1"}, {"h1:mlx5_1"}),
        ({"medium": "copper"}, {OWN, OTHER}),
        ({"part": "mms4x00"}, {OTHER}),
        ({"part": ["MCP7*"]}, {OWN}),
        ({"speed_gbps": 200}, {"h3:mlx5_1"}),
        ({"speed_gbps": [100, 800]}, set()),
    ],
)
def test_a_link_must_match_every_selector_at_either_end(selector, links):
    rig = Rig(hosts=3, rails=2, override=[{**selector, "ignore": True}])
    first, *others = rig.plan.links
    first = first._replace(
        tier=Tier.SCALE_ACROSS, medium=Medium.COPPER, module=Module(part="MCP7Y")
    )
    nodes = tuple(x._replace(rack="R7") if x.name == "h3" else x for x in rig.plan.nodes)
    rig.plan = replace(rig.plan, nodes=nodes, links=(first, *others))
    rig.details["l1:2"] = Details(Module(part="MMS4X00", medium=Medium.COPPER))
    rig.set_link("h3:mlx5_1", speed_gbps=212.5)
    assert selected(rig.step()) == links
    assert len(rig.snapshot.ignored) == 2 * len(links)
    assert list(rig.snapshot.rules.unmatched()) == ["rules.override[1] matches no link"] * (
        not links
    )


def test_a_link_that_trains_slower_stays_in_its_class_across_a_restart():
    rig = Rig(override=[{"speed_gbps": 200, "ignore": True}, {"speed_gbps": 400, **QUICK}]).step(3)
    rig.set_link(OWN, **HALF)
    assert rig.step(3).restart().step(7).open == [("degraded", "warning")]
    assert rig.snapshot.rules.matching(rig.incident.lead.ports[0]) == [2]


def test_for_each_key_the_last_match_wins():
    first = {"nodes": "h*", "link_down": {"after": 30}, "optics": {"fade_db": 1}, "ignore": True}
    last = {"nodes": "h1", "link_down": {"after": "1h"}, "ignore": False}
    rig = Rig(override=[first, last], optics={"samples": 9}).step()
    wiring = rig.snapshot.wiring

    def of(name):
        port = list(map(str, wiring.ports)).index(name)
        own = rig.snapshot.rules.of(port)
        return (
            own.link_down.after,
            own.optics.fade_db,
            own.optics.samples,
            port in rig.snapshot.ignored,
        )

    assert of("l0:1") == (3600, 1, 9, False)
    assert of(OTHER) == (30, 1, 9, True)
    assert of("l0:51") == (300, 3, 9, False)


def gauge(**values):
    return lambda rig, name: rig.set(name, **values)


def slow(rig, name):
    rig.set_link(name, **HALF)


def rate(**values):
    return lambda rig, name: rig.rate(name, **values)


# fmt: off
LIMITS = {  # An override, a fault, the minutes that it lasts, and the one link that then warns.
    "link_down.after": (QUICK, Rig.down, 3, OWN),
    "flap.windows": ({"flap": {"windows": [{"downs": 1, "within": "1h"}]}}, Rig.bounce, 3, OWN),
    "degraded.samples": ({"degraded": {"samples": 9}}, slow, 4, OTHER),
    "ber_drift.rise_decades": ({"ber_drift": {"rise_decades": 0.6}}, gauge(raw_ber=6e-9), 14, OWN),
    "symbol": ({"technology": {"pam4_100g": {"symbol": 1e-9}}}, rate(symbol_errors=7), 8, OTHER),
    "optics.fade_db": ({"optics": {"fade_db": 1.5, "clear_db": 1}}, gauge(rx_power_dbm=-2), 5, OWN),
    "max_celsius": ({"optics": {"max_celsius": 80}}, gauge(temperature_celsius=75), 5, OTHER),
    "counter.floor": ({"counter": {"tx_discards": {"floor": 99}}}, rate(tx_discards=50), 9, OTHER),
    "rates.hold": ({"rates": {"hold": "1h"}}, rate(tx_discards=50), 7, OTHER),
}
# fmt: on


@pytest.mark.parametrize(("limit", "fault", "minutes", "warns"), LIMITS.values(), ids=LIMITS)
def test_one_fault_on_two_links_is_judged_by_the_limits_of_each(limit, fault, minutes, warns):
    rig = Rig(override=[{"nodes": "h1", **limit}])
    for name in rig.peer:
        rig.set(name, raw_ber=1e-9, rx_power_dbm=0, temperature_celsius=45)
        rig.rate(name, tx_discards=0)
    rig.step(17)
    for name in (OWN, OTHER):
        fault(rig, name)
    assert warned(rig.minutes(minutes)) == {warns}


def test_a_rate_just_at_its_limit_is_not_over_it():
    rig = Rig(override=[{"nodes": "h1", "counter": {"tx_discards": {"floor": 0.1}}}])
    for name in rig.peer:
        rig.add(name, tx_discards=0)
    assert rig.step(9, lambda: rig.add(OWN, tx_discards=6)).open == []


def test_an_ignored_link_raises_nothing_and_is_still_down_to_what_if():
    rig = ignoring("l0:51", OWN, jobs=(job(),))
    for name in ("l0:51", OWN):
        rig.bounce(name, 3)
        rig.down(name)
    snapshot = rig.minutes(10).snapshot
    assert rig.events == []
    assert len(snapshot.down_links) == 2
    assert monitoring_gaps(snapshot) == []
    (host,) = check(snapshot, ["h1"])["hosts"]
    assert host["status"] == "ok"
    assert "ignored: mlx5_0" in host["summary"]
    assert what_if(rig.rules, snapshot, ["l0:52"])["verdict"] == "unsafe"


def test_an_ignored_host_may_go_off_or_silent():
    rig = ignoring("h1", "h2")
    rig.power_off("h1")
    rig.silent |= set(rig.ports_of("h2"))
    assert rig.minutes(20).events == []
    assert {x["status"] for x in check(rig.snapshot, ["h[1-2]"])["hosts"]} == {"ok"}


def test_an_ignored_link_does_not_tip_a_shared_incident():
    def slow_links(rig):
        for host in "123":
            rig.set_link(f"h{host}:mlx5_0", **HALF)
        return sorted(len(x.ports) for x in rig.step(5).snapshot.incidents)

    assert slow_links(Rig(hosts=8).step(3)) == [6]
    assert slow_links(ignoring("h1", hosts=8)) == [2, 2]


def test_a_switch_that_fails_is_reported_without_its_ignored_links():
    rig = ignoring("h1")
    rig.power_off("l0")
    assert rig.step(3).incident.kind == "node_down"
    assert names(rig.incident.ports) & {OWN, "h2:mlx5_0"} == {"h2:mlx5_0"}


def test_an_open_incident_ends_with_no_claim_of_recovery_and_can_come_back():
    rig = Rig().step(3)
    rig.down(OWN)
    number = rig.minutes(7).incident.id
    assert reload(rig, {"nodes": "h1", "ignore": True}).open == []
    (ended,) = rig.snapshot.resolved
    assert ended.summary.endswith("(not seen to recover: an override in the config now ignores it)")
    assert reload(rig).incident.id == number


def test_a_member_that_is_ignored_leaves_its_shared_incident_and_has_not_recovered():
    rig = Rig(hosts=8).step(3)
    for host in "1234":
        rig.set_link(f"h{host}:mlx5_0", **HALF)
    assert len(rig.step(5).incident.ports) == 8
    lead = reload(rig, {"nodes": "h1", "ignore": True}).incident.lead
    assert (len(lead.members), lead.recovered) == (3, ())
    assert reload(rig, {"nodes": "h*", "ignore": True}).open == []
    assert "not seen to recover" in rig.snapshot.resolved[0].summary


@pytest.mark.parametrize(
    ("override", "error"),
    [
        ({"link_down": {"aftr": 3}}, r"\[2\].link_down.aftr'; did you mean 'after'"),
        ({"link_down": {"after": "soon"}}, r"\[2\].link_down.after: expected a duration"),
        ({"link_down": 3}, r"\[2\].link_down: input should be a valid dictionary"),
        ({"flap": {"windows": []}}, "at least 1 item"),
        ({"optics": {"fade_db": float("nan")}}, "finite"),
        ({"counter": {"tx_discards": {"floor": -1}}}, "greater than or equal to 0"),
        ({"counter": {"rx_replays": {"stall": {"low": 9}}}}, "low <= expected <= high"),
        ({"technology": {"pam8": {"symbol": 1}}}, "no technology is named 'pam8'"),
        ({"tier": "core", "ignore": True}, "scale-up"),
        ({"racks": "A", "ignore": True}, "did you mean 'rack'"),
        ({"nodes": [], "ignore": True}, "at least 1 item"),
        ({"nodes": "h[3-1]", "ignore": True}, r"override\[2\].nodes: .* is not a range"),
        ({"flap": {}}, "it changes nothing"),
    ],
)
def test_a_bad_override_is_refused_by_its_number(override, error):
    with pytest.raises(ParseError, match=error):
        rules(override=[{"nodes": "a", "ignore": True}, {"nodes": "b"} | override])


def test_an_override_must_select_and_can_go_to_another_process():
    with pytest.raises(ParseError, match="select its links by nodes or rack"):
        rules(override=[{"ignore": True}])
    given = rules(override=[{"nodes": "a", **QUICK}])
    assert pickle.loads(pickle.dumps(given)) == given


def test_a_link_with_a_laxer_flap_limit_is_promised_no_warning_at_its_next_down():
    rig = Rig(override=[{"nodes": "h1", "flap": {"windows": [{"downs": 9, "within": "1h"}]}}])
    rig.step().bounce(OWN, 3)
    assert "If it keeps going down" in rig.step(2).incident.lead.action
