import pytest

from tests.support.rig import Rig, names

LINK = "h1:mlx5_0"


@pytest.mark.parametrize(
    ("down_at", "minutes", "expected"),
    [
        pytest.param({5}, 10, ["info"], id="one bounce is only recorded"),
        pytest.param({5, 40}, 45, ["warning"], id="a second within the hour warns"),
        pytest.param({5, 40}, 120, ["warning"], id="it stays open long enough to be seen"),
        pytest.param({5, 40}, 300, [], id="quiet hours clear it"),
        pytest.param({5, 100}, 105, ["info"], id="two far apart do not warn"),
        pytest.param({5, 400, 900}, 905, ["warning"], id="three in a day do"),
    ],
)
def test_lifecycle(down_at, minutes, expected):
    rig = Rig(interval=300).step()
    for minute in range(0, minutes, 5):
        if minute in down_at:
            rig.bounce(LINK)
        rig.step()
    assert rig.open == [("flap", severity) for severity in expected]


def test_a_slow_repeater_is_remembered_for_weeks():
    rig = Rig(interval=6 * 3600).step()
    for _ in range(5):
        assert rig.pages == []
        rig.bounce(LINK)
        rig.step(20)
    assert rig.pages == [("opened", "flap"), ("resolved", "flap")]


@pytest.mark.parametrize("interval", [1, 10, 60, 300])
def test_bounces_between_polls_count_and_name_both_ends(interval):
    rig = Rig(interval=interval).step()
    rig.bounce(LINK, times=2)
    rig.step()
    assert rig.open == [("flap", "warning")]
    assert names(rig.incident.ports) == {LINK, "l0:1"}
    assert rig.incident.opened_at == rig.now


def test_one_down_is_counted_once_however_it_is_seen():
    rig = Rig(interval=10).step()
    rig.set_link(LINK, up=0)
    rig.step()
    rig.add("l0:1", link_downs=1)
    rig.silent.add(LINK)
    rig.step(12)
    rig.up(LINK)
    rig.step()
    rig.silent.clear()
    rig.add(LINK, link_downs=1)
    rig.step(3)
    assert rig.open == [("flap", "info")]
    assert rig.incident.lead.evidence["downs"] == 1


def test_transitions_count_a_down_and_its_up_as_one():
    rig = Rig(interval=10)
    rig.counters = {name: {"link_transitions": 21} for name in rig.peer}
    rig.step()
    for up in (0, 1):
        rig.add(LINK, link_transitions=1)
        rig.step()
        rig.set(LINK, up=up)
        rig.step(2)
    assert rig.open == [("flap", "info")]
    rig.add(LINK, link_transitions=4)
    assert rig.step(2).incident.lead.evidence["downs"] == 3


def test_the_other_end_counts_when_one_is_saturated():
    rig = Rig()
    rig.counters[LINK]["link_downs"] = 255
    rig.step().bounce(LINK, times=2)
    assert ("flap", "warning") in rig.step(2).open


def test_polled_state_counts_when_both_ends_are_saturated():
    rig = Rig()
    rig.bounce(LINK, times=255)
    for up in (1, 0, 1, 0, 1):
        rig.set_link(LINK, up=up)
        rig.step()
    assert ("flap", "warning") in rig.open


def test_downs_across_a_long_gap_are_not_taken_as_close_together():
    rig = Rig().step()
    rig.now += 3 * 86400
    rig.bounce(LINK, times=2)
    assert rig.step(2).pages == []


@pytest.mark.slow
def test_an_administrative_shutdown_is_silent():
    rig = Rig(interval=10).step()
    for _ in range(3):
        rig.down(LINK)
        rig.set("l0:1", enabled=0)
        rig.minutes(7)
        rig.set("l0:1", enabled=1)
        rig.bounce(LINK)  # It bounces once more as it trains.
        rig.up(LINK)
        rig.minutes(5)
    assert rig.events == []


def test_clearing_counters_hides_no_flap():
    rig = Rig(interval=10).step()
    rig.counters = {name: dict.fromkeys(each, 0) for name, each in rig.counters.items()}
    assert rig.step().events == []
    rig.bounce(LINK, times=2)
    assert rig.step().open == [("flap", "warning")]


def test_a_port_with_no_known_peer_is_a_link_with_one_end():
    rig = Rig(plan=False).step()
    rig.add("l0:51", link_downs=2)
    assert names(rig.step(2).incident.ports) == {"l0:51"}


def _away(rig, name, seconds):
    rig.down(name)
    rig.step(seconds // rig.interval).up(name)
    rig.step(3)


def _switch_ports_alone():
    rig = Rig(plan=False, interval=10)
    rig.silent = {name for name in rig.peer if name.startswith("h")}
    return rig.step(2)


def test_an_unknown_peers_reboot_is_no_flap():
    rig = _switch_ports_alone()
    _away(rig, "l0:1", 120)
    for _ in range(2):
        rig.bounce("l0:1")
        rig.step(4)
    assert rig.pages == []
    assert "went down 3 times" in rig.incident.summary
    assert "probably as its unknown peer rebooted" in rig.incident.summary

    rig.minutes(12).bounce("l0:1")
    assert rig.step(3).pages == [("opened", "flap")]


def test_more_bounces_than_a_boot_has_are_a_flap():
    rig = _switch_ports_alone()
    _away(rig, "l0:1", 120)
    rig.step(5, lambda: rig.bounce("l0:1")).step(2)
    assert rig.pages == [("opened", "flap")]
    assert "reboot" not in rig.incident.summary


def test_a_few_brief_losses_to_an_unknown_peer_say_that_they_may_be_a_reboot():
    rig = _switch_ports_alone()
    rig.bounce("l0:1", 2)
    assert rig.step(3).pages == [("opened", "flap")]
    assert "may be a reboot of its unknown peer" in rig.incident.summary
    assert "See whether its peer rebooted" in rig.incident.lead.action


def test_a_long_flap_is_summarised_over_all_its_downs():
    rig = Rig(interval=600).step()
    rig.step(121, lambda: rig.bounce("l0:51"))
    assert rig.incident.summary.endswith("went down 121 times in 20 h")
