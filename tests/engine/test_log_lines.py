"""Log lines date and explain what counters show, and count only where no counter does."""

import random

import pytest

from fabwatch.engine.ingest.logs.locate import OF_DEVICES
from fabwatch.model.batch import Batch, SourceInfo
from fabwatch.model.log_line import Endpoint, LineType, LogLine, Origin
from fabwatch.util.units import iso_time
from tests.support.rig import Rig, job

DOWN, UP, TRAP = LineType.LINK_DOWN, LineType.LINK_UP, LineType.LINK_CHANGED


def log(rig, type, name, after=1.0, origin=Origin.SWITCH, pci=None, **more):
    """Log a line `after` seconds into the next interval, and return its time."""
    node, _, port = name.partition(":")
    at, time = Endpoint(node, port or None, pci), rig.now + after
    rig.lines.append(LogLine(type, origin, f"{name} {type}", at, time=time, **more))
    return time


def logged(rig):
    return [(x.text, x.time) for x in rig.log if x.type == "log_line"]


class LogsOnly(Rig):
    def batches(self):
        lines, self.lines = self.lines, []
        return [Batch(SourceInfo("log"), (), self.now, lines=lines)]


def test_a_bounce_that_every_log_and_counter_shows_is_one_down_at_the_logged_time():
    rig = Rig().step(3)
    at = log(rig, DOWN, "l0:1", 12.5, reason="mac_local_fault")
    log(rig, DOWN, "h1:mlx5_0", 12.6, Origin.KERNEL)
    log(rig, TRAP, "l0", 12.55, Origin.MANAGER)
    log(rig, UP, "l0:1", 15)
    rig.bounce("l0:1")
    (bounce,) = rig.step().snapshot.bounces
    assert (bounce.times, bounce.to_json()["time"]) == (1, iso_time(at))
    incident = rig.step(3).incident
    assert (incident.severity, incident.began_at) == ("info", at)
    assert incident.lead.evidence["downs"] == 1
    assert incident.lead.evidence["last_down_at"] == iso_time(at)
    assert incident.lead.cause.endswith("l0:1 logged: mac_local_fault.")
    assert [text for text, _ in logged(rig)] == [
        "l0:1 link_down",
        "h1:mlx5_0 link_down",
        "l0:1 link_up",
    ]


@pytest.mark.parametrize("skew", [-7200, -45, 0, 45, 7200])
@pytest.mark.parametrize("late", [0, 1, 10])
def test_no_clock_or_delay_makes_a_line_a_second_count(skew, late):
    rig = Rig().step(3)
    at = rig.now + 30
    rig.bounce("l0:51")
    rig.step(late)
    log(rig, DOWN, "l0:51", at + skew - rig.now)
    log(rig, UP, "l0:51", at + skew + 2 - rig.now)
    assert rig.step(10).incident.lead.evidence["downs"] == 1
    assert not rig.pages
    is_dated = rig.incident.lead.evidence["last_down_at"] == iso_time(at + skew)
    assert is_dated == (abs(skew) < 60)


def test_a_trap_dates_a_down_only_if_no_other_link_of_its_switch_changed():
    rig = Rig().step(3)
    at = log(rig, TRAP, "l0", 7, Origin.MANAGER)
    log(rig, TRAP, "l0", 9, Origin.MANAGER)
    rig.bounce("l0:51")
    assert rig.step(2).incident.began_at == at
    assert logged(rig) == [("l0 link_changed", at)]

    rig = Rig().step(3)
    log(rig, TRAP, "l0", 7, Origin.MANAGER)
    log(rig, TRAP, "l0", 40, Origin.MANAGER)
    rig.bounce("l0:51")
    rig.bounce("l0:1")
    assert [x.logged_at for x in rig.step().snapshot.bounces] == [None, None]


def test_an_earlier_bounce_at_the_same_switch_leaves_a_later_trap_to_its_own_down():
    rig = Rig(interval=10).step(3)
    for second in (7, 7.3):
        log(rig, TRAP, "s1", second, Origin.MANAGER)
    rig.bounce("l0:51")
    rig.silent |= {"l1:51", "s1:2"}  # So this link's window takes in the other's traps.
    at = log(rig.step(2), TRAP, "s1", 4, Origin.MANAGER)
    rig.silent.clear()
    rig.bounce("l1:51")
    assert [x.logged_at for x in rig.step().snapshot.bounces] == [at]


def test_a_hosts_line_with_an_unknown_port_name_makes_no_second_link():
    rig = Rig().step(3)
    ports = len(rig.snapshot.wiring)
    for _ in range(2):
        log(rig, UP, "h1:ibp3s0", 1, Origin.KERNEL, "0000:03:00.0")
        at = log(rig, DOWN, "h1:ibp3s0", 5, Origin.KERNEL, "0000:03:00.0")
        rig.bounce("l0:1")
        rig.step(5)
    assert rig.incident.lead.evidence["downs"] == 2
    assert rig.incident.lead.evidence["last_down_at"] == iso_time(at)
    assert len(rig.snapshot.wiring) == ports


def test_lines_that_no_counter_bears_out_raise_nothing():
    rig = Rig().step(3)
    for type in [*LineType] * 2:
        if type not in {*OF_DEVICES, LineType.FLAP_PROTECTION, LineType.ROUTING_FALLBACK}:
            log(rig, type, "l0:1")
            rig.step()
    assert not rig.minutes(10).events


def test_a_jobs_output_raises_nothing_and_dates_nothing_but_is_on_the_timeline():
    rig = Rig().step(3)
    for type in LineType:
        log(rig, type, "h1:mlx5_0", origin=Origin.JOB, reason="call me", pci="0000:03:00.0")
        log(rig, type, "stranger:mlx5_0", origin=Origin.JOB, pci="0000:03:00.0")
    assert not rig.step(10).events
    log(rig, DOWN, "h1:mlx5_0", origin=Origin.JOB, reason="call me")
    rig.bounce("l0:1")
    lead = rig.step(2).incident.lead
    assert not lead.is_dated
    assert "call me" not in lead.cause
    assert [x.after["origin"] for x in rig.log if x.type == "log_line"] == ["job"]
    assert "stranger" not in rig.snapshot.wiring.node_index


def test_a_storm_adds_few_entries_and_says_how_many_it_left_out():
    rig = Rig().step(3)
    for _ in range(12):
        for second in range(50):
            log(rig, LineType.LINK_ERROR, "l0:1", second)
        rig.bounce("l0:1")
        rig.step()
    entries = [x for x in rig.log if x.type == "log_line"]
    assert len(entries) == 21
    assert entries[-1].after["skipped"] > 400
    assert len(rig.incident.lead.evidence["log"]) == 5


def test_a_restart_repeats_no_entry():
    rig = Rig().step(3)
    at = log(rig, DOWN, "l0:1")
    rig.down("l0:1")
    incident = rig.step(2).restart().minutes(6).incident
    assert (incident.kind, incident.lead.began_at) == ("link_down", at)
    assert logged(rig) == [("l0:1 link_down", at)]
    assert incident.lead.evidence["log"][0]["time"] == iso_time(at)


def without_admin_state():
    rig = Rig()
    for gauges in rig.gauges.values():
        del gauges["enabled"]
    return rig.step(3)


def test_a_logged_shutdown_explains_a_down_until_the_link_is_up_again():
    rig = without_admin_state()
    log(rig, LineType.ADMIN_DOWN, "l0:1")
    rig.down("l0:1")
    assert not rig.minutes(20).events
    rig.up("l0:1")  # No line says so.
    rig.minutes(5).down("l0:1")
    assert rig.minutes(7).pages == [("opened", "link_down")]


def test_a_link_that_is_enabled_and_stays_down_warns():
    rig = without_admin_state()
    log(rig, LineType.ADMIN_DOWN, "l0:1")
    rig.down("l0:1")
    log(rig.minutes(20), LineType.ADMIN_UP, "l0:1")
    assert not rig.minutes(3).pages
    assert rig.minutes(4).pages == [("opened", "link_down")]


def test_flap_protection_warns_at_once_and_says_how_to_end_it():
    rig = Rig().step(3)
    log(rig, LineType.FLAP_PROTECTION, "l0:51")
    rig.set_link("l0:51", up=0, enabled=0)
    assert rig.step().pages == [("opened", "flap")]
    assert "clear the flap protection that keeps l0:51 down" in rig.incident.lead.action
    rig.set_link("l0:51", up=1, enabled=1)
    assert rig.minutes(10).pages[1:] == [("resolved", "flap")]


def test_a_link_that_counts_no_downs_takes_them_from_the_log_once():
    rig = Rig()
    for counters in rig.counters.values():
        del counters["link_downs"]
    log(rig.step(3), DOWN, "l0:51")
    log(rig, DOWN, "s1:1")
    rig.set_link("l0:51", up=0)
    log(rig.step(), UP, "l0:51")
    log(rig, UP, "s1:1")
    rig.up("l0:51")
    assert rig.step(3).incident.lead.evidence["downs"] == 1
    log(rig, DOWN, "l0:51", 10)  # Between two polls.
    log(rig, UP, "l0:51", 12)
    assert rig.step(3).incident.lead.evidence["downs"] == 2


@pytest.mark.parametrize("seed", range(10))
def test_where_only_logs_see_a_link_each_down_counts_once(seed):
    rng, rig = random.Random(seed), LogsOnly(interval=10).step()
    downs = 0
    for _ in range(6):
        for bounce in range(count := rng.randrange(4)):
            for end in ("l0:51", "s1:1"):
                log(rig, DOWN, end, 1 + 3 * bounce + rng.random() / 10)
                log(rig, UP, end, 2 + 3 * bounce + rng.random() / 10)
        again, downs = list(rig.lines), downs + count
        rig.step(rng.randrange(1, 20))
        rig.lines = again  # A second log has the same lines.
        rig.step()
        if rng.random() < 0.3:
            rig.restart()
    assert rig.step(3).incident.lead.evidence["downs"] == downs
    assert rig.pages == [("opened", "flap")]
    rig.interval = 120  # Nothing is logged from here on.
    assert rig.minutes(6 * 60).pages[1:] == [("resolved", "flap")]


def test_a_logged_down_that_lasts_is_a_link_down_and_is_never_taken_for_a_reading():
    rig = LogsOnly(plan=False).step()
    at = log(rig, DOWN, "leaf1:Ethernet4")
    log(rig, UP, "leaf1:Ethernet8")
    incident = rig.minutes(7).incident
    assert (incident.kind, incident.began_at) == ("link_down", at)
    assert [str(rig.snapshot.wiring.ports[x]) for x in rig.snapshot.unseen_ports] == [
        "leaf1:Ethernet8"
    ]
    log(rig, UP, "leaf1:Ethernet4")
    assert rig.minutes(7).pages == [("opened", "link_down"), ("resolved", "link_down")]


def test_a_switch_that_logs_its_downs_has_not_gone_away():
    rig = LogsOnly(plan=False).step()
    for port in range(4):
        log(rig, DOWN, f"leaf1:Ethernet{port}")
    assert rig.minutes(7).pages == [("opened", "link_down")]


@pytest.mark.parametrize(
    "lines",
    [
        pytest.param([(DOWN, {})], id="an empty cage, as the driver loads"),
        pytest.param([(UP, {})] * 3, id="up again and again"),
        pytest.param([(DOWN, {"uptime": 20}), (UP, {"uptime": 24})] * 3, id="three boots"),
        pytest.param([(UP, {"pci": None}), (DOWN, {"pci": None})] * 3, id="a container's link"),
    ],
)
def test_a_kernels_harmless_lines_raise_nothing(lines):
    rig = LogsOnly(plan=False).step()
    for type, more in lines:
        log(rig, type, "h1:eth1", origin=Origin.KERNEL, **{"pci": "0000:01:00.1"} | more)
        rig.step()
    assert not rig.minutes(20).events


@pytest.mark.parametrize("uptime", [None, 900_000])
@pytest.mark.parametrize("minutes_down", [0, 2])
def test_a_ports_first_logged_bounce_counts(uptime, minutes_down):
    rig = LogsOnly(plan=False, interval=10).step()
    at = log(rig, DOWN, "h1:eth0", 1, Origin.KERNEL, "0000:01:00.0", uptime=uptime)
    log(rig.minutes(minutes_down), UP, "h1:eth0", 2, Origin.KERNEL, "0000:01:00.0")
    incident = rig.step(3).incident
    assert (incident.lead.evidence["downs"], incident.began_at) == (1, at)


def test_a_boot_explains_a_few_downs_and_no_more():
    rig = LogsOnly(plan=False, interval=10).step()

    def bounce():
        for type in (DOWN, UP):
            log(rig, type, "h1:eth0", 1 + (type is UP), Origin.KERNEL, "0000:01:00.0")

    log(rig, UP, "h1:eth0", 1, Origin.KERNEL, "0000:01:00.0")
    log(rig.minutes(30), LineType.BOOTED, "h1", origin=Origin.KERNEL)
    assert not rig.step().step(3, bounce).step().events
    log(rig, LineType.BOOTED, "h1", 0, Origin.JOB)  # A user cannot excuse more.
    assert rig.step(3, bounce).step(2).pages == [("opened", "flap")]


@pytest.mark.parametrize("apart", [0, 1e-5, 0.02])
def test_every_down_of_a_storm_counts(apart):
    rig = LogsOnly(plan=False, interval=10).step()
    for _ in range(3):
        for count in range(200):
            log(rig, DOWN, "leaf1:Ethernet4", 1 + 2 * count * apart)
            log(rig, UP, "leaf1:Ethernet4", 1 + (2 * count + 1) * apart)
        rig.step()
    assert rig.step(2).incident.lead.evidence["downs"] == 600


def test_a_port_that_the_kernel_logs_under_two_names_is_one_link():
    rig = LogsOnly(plan=False).step()
    for type in (UP, DOWN, UP, DOWN, UP):
        for name in ("h1:eth0", "h1:mlx5_0"):
            log(rig, type, name, 1, Origin.KERNEL, "0000:01:00.0")
        rig.step()
    assert rig.step().incident.summary.startswith("h1:eth0 went down 2 times")


def test_hosts_that_log_a_down_in_one_second_are_one_incident():
    rig = LogsOnly(plan=False, interval=10).step()
    for host in ("h1", "h2", "h3"):
        log(rig, DOWN, f"{host}:eth0", 1, Origin.KERNEL, "0000:01:00.0")
    assert {x.node for x in rig.step(3).incident.ports} == {"h1", "h2", "h3"}
    assert not rig.pages
    assert rig.minutes(6).pages == [("opened", "link_down")]


def test_a_switch_that_only_the_managers_log_names_gets_its_short_name():
    rig = LogsOnly(plan=False).step()
    at = Endpoint("MF0;leaf7:MQM9700/U1", "61", guid=0xB0CF0E03)
    rig.lines = [LogLine(DOWN, Origin.MANAGER, "down", at, time=rig.now)]
    assert rig.step(2).incident.summary.startswith("leaf7:61 went down once")


def test_a_logged_state_is_dropped_once_a_source_reads_the_host():
    rig = LogsOnly(plan=False).step()
    log(rig, UP, "h1:ens1", 1, Origin.KERNEL, "0000:01:00.0")
    log(rig, DOWN, "h1:ens1", 2, Origin.KERNEL, "0000:01:00.0")
    rig.step().__class__ = Rig
    assert not rig.minutes(20).pages


def test_a_jobs_verdict_has_the_logged_time():
    rig = Rig(jobs=(job(),))
    rig.load(0.5)
    at = log(rig.step(3), DOWN, "l0:1", 12.5)
    rig.bounce("l0:1")
    (run,) = rig.step(2).snapshot.jobs
    assert [x.to_json()["time"] for x in run.bounces] == [iso_time(at)]
