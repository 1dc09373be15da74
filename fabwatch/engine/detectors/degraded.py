"""Detects a link that runs narrower or slower than it should, and a GPU with inactive links."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from fabwatch.engine.common.episodes import Episodes, Recurrence
from fabwatch.engine.common.port_arrays import Part, PortArrays, column
from fabwatch.engine.detectors.slow_links import SAME_SPEED, PeerComparison, SlowLinks
from fabwatch.engine.ingest.gauges import GaugeTrack
from fabwatch.engine.ingest.readings import Readings
from fabwatch.engine.step import Detector, Step
from fabwatch.model.estimate import Range
from fabwatch.model.finding import Finding, Severity, TrafficEffect
from fabwatch.model.kinds import Kind
from fabwatch.model.remedy import Verb, at_port
from fabwatch.model.rules import Rules
from fabwatch.model.state_codec import StateCodec
from fabwatch.model.topology import Tier
from fabwatch.util.arrays import NO_PORTS, Bools, Floats, Indices, anywhere, grown, is_in, which
from fabwatch.util.identity import IdentityWatcher
from fabwatch.util.units import MINUTE, plural, rounded

_EXPECTED = "expected_speed_gbps", "expected_lanes"
_COMPARED = "speed_gbps", "lanes", "max_speed_gbps", *_EXPECTED
_USUAL_SHARE = 0.75
_REPAIRS = Verb.RESEAT_CABLE, Verb.REPLACE_CABLE


class DegradedDetector(PortArrays, Detector):
    best_gbps = column(np.float32, np.nan)
    best_lanes = column(np.float32, np.nan)
    better_samples = column(np.uint8, 0)  # In a row, above its best.
    remaining = column(np.float32, 1)
    samples = column(np.int32, 0)
    since = column(np.float64, np.nan)
    inactive_samples = column(np.int32, 0)
    inactive_since = column(np.float64, np.nan)

    def __init__(self, rules: Rules) -> None:
        super().__init__()
        self._needed_for_best = rules.bad_readings.samples
        self._settings, self._must_compare = IdentityWatcher(), False
        self._short: Indices = NO_PORTS  # Below their speed, or their peers'.
        self._found: dict[tuple[int, float], Finding] = {}  # By port and start, for these speeds.
        self._described = IdentityWatcher()
        self._peers = PeerComparison()
        self._slower: dict[int, Finding] = {}  # By link: those that are slower than their peers.
        self._episodes = Episodes(lambda x: x.degraded.recurs)  # Their sizes are the shares lost.

    def parts(self) -> dict[str, Part]:
        return {"episodes": self._episodes}

    def sync_state(self, codec: StateCodec) -> None:
        super().sync_state(codec)
        if codec.loading:
            self._short = which(self.samples > 0)

    def update(self, step: Step) -> Iterator[Finding]:
        readings = step.readings
        self.fit(readings.size)
        self.forget(step.recabled)
        self._must_compare |= step.recabled.size > 0
        self._episodes.expire(step.rules, step.now, step.renewed)
        if self._described.changed(step.wiring):
            self._found = {}
        tracks = map(readings.gauges.get, ("speed_gbps", "lanes"))
        if sampled := [track for track in tracks if track and track.sampled]:
            speed, lanes = sampled[0], sampled[-1]
            if changed := self._settings.changed(
                step.wiring, step.rules, *map(readings.setting, _COMPARED)
            ):
                slow = self._peers.slow_links(readings)
                self._slower = {each.links[0]: _slower_than_peers(step, each) for each in slow}
            if changed or self._must_compare:
                self._compare(step, speed.fresh | lanes.fresh)
            if self._short.size or self._episodes.ongoing:
                self._count(step, speed.fresh | lanes.fresh)
                self._add_episodes(step, speed, lanes)
        ports = self._confirmed(step, self.samples, self._short)
        # NaN sorts last, so an end with no speed of its own is never chosen over the other.
        worst_last = ports[self.remaining[ports].argsort(kind="stable")][::-1].tolist()
        worst = {step.wiring.link_of.item(port): port for port in worst_last}
        for link, port in worst.items():
            if readings.not_down.item(port) and link not in step.down_log.state.down:
                if finding := self._found.get(key := (port, self.since.item(port))):
                    yield finding
                elif self.remaining[port] < SAME_SPEED:
                    yield self._found.setdefault(key, self._finding(step, link, port))
                elif finding := self._slower.get(link):
                    harm = finding.harm and replace(finding.harm, since=key[1])
                    yield self._found.setdefault(key, replace(finding, began_at=key[1], harm=harm))
        recurring = self._episodes.recurring.items()
        for link, recurs in {step.wiring.link_of.item(x): y for x, y in recurring}.items():
            if link not in worst and link not in step.down_log.state.down:
                yield _slow_at_times(step, link, recurs)
        if not step.readings.gauges.keys().isdisjoint(_EXPECTED):
            yield from self._inactive(step)

    def _add_episodes(self, step: Step, speed: GaugeTrack, lanes: GaugeTrack) -> None:
        def is_fresh(port: int) -> bool:
            return bool(speed.fresh.item(port) or lanes.fresh.item(port))

        self._episodes.end(lambda x: is_fresh(x) and self.remaining[x] >= SAME_SPEED)
        for port in self._short[self.remaining[self._short] < SAME_SPEED].tolist():
            if not (is_fresh(port) and step.readings.not_down.item(port)):
                continue
            at = max(speed.at.item(port), lanes.at.item(port))
            span = min([x.span.item(port) for x in (speed, lanes) if x.fresh.item(port)])
            warned = self.samples.item(port) >= step.rules.of(port).degraded.samples
            # One sample just after a down may have caught the link while it trained.
            if warned or step.down_log.disturbed_at.item(port) < at - span - MINUTE:
                self._episodes.add(
                    step.rules, port, at, span, 1 - self.remaining.item(port), warned
                )

    def _confirmed(self, step: Step, samples: NDArray[np.int32], ports: Indices) -> Indices:
        """Return those of the ports that have enough bad samples in a row."""
        if not ports.size:
            return ports
        needed = step.rules.at(ports).degraded.samples
        own = samples[ports]
        confirmed: Indices = ports[(own >= needed) | ((own > 0) & step.readings.final[ports])]
        return confirmed

    def _inactive(self, step: Step) -> Iterator[Finding]:
        """Find GPU links that were never up, though their source expects them to be."""
        readings, wiring = step.readings, step.wiring
        if not (up := readings.gauges.get("up")):
            return
        inactive = (up.value == 0) & (readings.latest("enabled") != 0) & wiring.inside_host
        inactive &= np.fmax(*map(readings.latest, _EXPECTED)) > 0
        inactive &= step.down_log.state.up_at == -np.inf
        self.inactive_since[inactive & (self.inactive_samples == 0)] = step.now
        self.inactive_samples = np.where(inactive, self.inactive_samples + up.fresh, 0)
        devices: dict[str, list[int]] = {}
        for port in self._confirmed(step, self.inactive_samples, which(inactive)).tolist():
            devices.setdefault(str(wiring.ports[port]).rpartition("/")[0], []).append(port)
        for device, ports in devices.items():
            yield _short_of_links(step, device, ports, float(self.inactive_since[ports].min()))

    def _compare(self, step: Step, fresh: Bools) -> None:
        speed, lanes = step.readings.latest("speed_gbps"), step.readings.latest("lanes")
        self._raise_best(step, speed, lanes, fresh)
        by_speed = speed / self._expected_gbps(step.readings, self.best_gbps)
        meets_plan = speed >= step.wiring.planned_gbps * SAME_SPEED
        by_lanes = lanes / self.best_lanes
        by_lanes[meets_plan & (speed < self.best_gbps * SAME_SPEED)] = 1  # Split on purpose.
        was_short, self.remaining = self.remaining < SAME_SPEED, np.fmin(by_speed, by_lanes)
        short = self.remaining < SAME_SPEED
        self.samples[short & ~was_short] = 0  # Time spent merely slower than peers does not count.
        short[[end for finding in self._slower.values() for end in finding.ports]] = True
        self.samples *= short
        self._short, self._must_compare = which(short), anywhere(self.better_samples > 0)
        self._found = {}

    def _count(self, step: Step, fresh: Bools) -> None:
        ports = self._short
        samples, far, is_fresh = self.samples[ports], step.wiring.far[ports], fresh[ports]
        self.since[ports[samples == 0]] = step.now
        self.samples[ports] = samples + is_fresh
        # An end that is polled less often must not hold the finding after the other has recovered.
        if anywhere(behind := fresh[far] > is_fresh):
            self.samples[ports[behind & ~is_in(far, ports)]] = 0

    def _raise_best(self, step: Step, speed: Floats, lanes: Floats, fresh: Bools) -> None:
        """Raise each port's best, if the other end agrees. With no other end, it must last."""
        far = step.wiring.far
        is_alone = (step.wiring.peer < 0) | (np.isnan(speed[far]) & np.isnan(lanes[far]))
        faster = speed > self.best_gbps / SAME_SPEED
        better = faster | (lanes > self.best_lanes)
        is_wrong = better & ((speed > speed[far] / SAME_SPEED) | (lanes > lanes[far]))
        self.better_samples = (self.better_samples + fresh) * (better & is_alone)
        is_wrong |= better & is_alone & (self.better_samples < self._needed_for_best)
        speed, lanes = (np.where(is_wrong, np.float32(np.nan), x) for x in (speed, lanes))
        # The same speed on fewer, faster lanes is no loss.
        self.best_lanes = np.where(faster & ~is_wrong, lanes, np.fmax(self.best_lanes, lanes))
        if "expected_lanes" in step.readings.gauges:
            self.best_lanes = np.fmax(self.best_lanes, step.readings.latest("expected_lanes"))
        self.best_gbps = np.fmax(self.best_gbps, speed)

    def expected_gbps(self, readings: Readings) -> Floats:
        """Return the speed that each port should have, even before this step has judged it."""
        best = grown(self.best_gbps, readings.size, np.nan)
        first = readings.latest("speed_gbps")
        return self._expected_gbps(readings, np.where(best > 0, best, first))

    def _expected_gbps(self, readings: Readings, best: Floats) -> Floats:
        far, planned = readings.wiring.far, readings.wiring.planned_gbps
        allowed = readings.latest("max_speed_gbps")
        both_allow = np.where(readings.wiring.peer >= 0, np.minimum(allowed, allowed[far]), np.nan)
        if "expected_speed_gbps" in readings.gauges:
            both_allow = np.fmax(both_allow, readings.latest("expected_speed_gbps"))
        else:
            both_allow = np.fmax(both_allow, _usual_nvlink_gbps(readings))
        seen = np.fmax(best, best[far])
        return np.where(np.isnan(planned), np.fmax(seen, both_allow), planned)

    def _finding(self, step: Step, link: int, port: int) -> Finding:
        wiring, readings = step.wiring, step.readings
        remaining = float(self.remaining[port])
        speed, lanes = (float(readings.latest(name)[port]) for name in ("speed_gbps", "lanes"))
        expected = speed / remaining
        summary = f"{wiring.link_name(link)} runs at {remaining:.0%} of its speed"
        if not np.isnan(speed):
            summary = f"{wiring.link_name(link)} runs at {speed:g} of {expected:.0f} Gb/s"
        narrow = lanes < self.best_lanes[port]
        if narrow:
            summary += f", on {lanes:g} of {plural(int(self.best_lanes[port]), 'lane')}"
        cause = "The link trained below its rate: a poor signal, the wrong cable, or a setting."
        since = float(self.since[port])
        return Finding(
            kind=Kind.DEGRADED,
            severity=Severity.WARNING,
            subject=step.subject(link),
            ports=wiring.ends(link),
            began_at=since,
            summary=summary,
            cause="Lanes failed to train: a damaged or badly seated cable." if narrow else cause,
            remedies=at_port(wiring, wiring.ends(link)[0], *_REPAIRS),
            evidence={
                "speed_gbps": rounded(speed),
                "expected_gbps": rounded(expected),
                "lanes": rounded(lanes),
                "most_lanes_seen": rounded(float(self.best_lanes[port])),
            },
            magnitude=1 - remaining,
            harm=TrafficEffect((link,), since, capacity_lost=Range.exactly(1 - remaining)),
        )


def _usual_nvlink_gbps(readings: Readings) -> Floats:
    """For each GPU's NVLink, the speed of most of its host's. It is NaN elsewhere."""
    wiring, speed = readings.wiring, readings.latest("speed_gbps")
    usual = np.full_like(speed, np.nan)
    if (ports := which(wiring.on_host & wiring.has_tier[Tier.SCALE_UP] & (speed > 0))).size:
        hosts, fastest = wiring.node_of[ports], np.zeros(len(wiring.nodes), np.float32)
        np.maximum.at(fastest, hosts, speed[ports])
        is_fast = speed[ports] >= SAME_SPEED * fastest[hosts]
        mostly = (np.bincount(hosts, is_fast) > _USUAL_SHARE * np.bincount(hosts))[hosts]
        usual[ports[mostly]] = fastest[hosts[mostly]]
    return usual


def _slow_at_times(step: Step, link: int, recurs: Recurrence) -> Finding:
    wiring = step.wiring
    return Finding(
        kind=Kind.DEGRADED,
        severity=Severity.WARNING,
        subject=step.subject(link),
        ports=wiring.ends(link),
        began_at=recurs.since,
        summary=(
            f"{wiring.link_name(link)} slowed {recurs.text},"
            f" to as little as {1 - recurs.peak:.0%} of its speed"
        ),
        cause="The link keeps training below its rate: a poor signal, or a badly seated cable.",
        remedies=at_port(wiring, wiring.ends(link)[0], *_REPAIRS),
        evidence=recurs.evidence,
        magnitude=recurs.peak,
        harm=TrafficEffect((link,)),
    )


def _slower_than_peers(step: Step, slow: SlowLinks) -> Finding:
    wiring, (link, *others) = step.wiring, slow.links
    expected = slow.usual_gbps or 4 * slow.gbps
    shortfall = 1 - slow.gbps / expected
    width = "" if np.isnan(slow.lanes) else f" on {plural(int(slow.lanes), 'lane')}"
    peers = f"run at {expected:g}" if slow.usual_gbps else "have 4"
    summary = f"{wiring.link_name(link)} runs at {slow.gbps:g} Gb/s{width}, where its peers {peers}"
    if slow.is_assumed:
        peers = f"{round(slow.lanes / (1 - shortfall))}"
        summary = f"{wiring.link_name(link)} runs{width}, where its peers have {peers}"
    if others:
        summary += f". So do {len(others):,} more, such as {wiring.link_name(others[0])}"
    speeds = {"speed_gbps": rounded(slow.gbps), "expected_gbps": rounded(expected)}
    harm = TrafficEffect((link,), step.now, capacity_lost=Range.exactly(shortfall))
    return Finding(
        kind=Kind.DEGRADED,
        severity=Severity.WARNING if slow.is_fault else Severity.INFO,
        subject=step.subject(link),
        ports=wiring.ends(link),
        affected_ports=tuple(others),
        began_at=step.now,
        summary=summary,
        cause="It trained below its peers: a poor signal, the wrong cable, or a port setting.",
        remedies=at_port(wiring, wiring.ends(link)[0], Verb.CHECK_INTENDED_SPEED, *_REPAIRS),
        evidence={"lanes": rounded(slow.lanes)} if slow.is_assumed else speeds,
        magnitude=shortfall,
        harm=harm if slow.is_fault else None,
    )


def _short_of_links(step: Step, device: str, ports: list[int], since: float) -> Finding:
    what = f"{step.wiring.ports[ports[0]]} is inactive"
    if len(ports) > 1:
        what = f"{device} has {len(ports)} inactive links"
    return Finding(
        kind=Kind.DEGRADED,
        severity=Severity.WARNING,
        subject=step.subject(ports[0]),
        ports=tuple(ports),
        began_at=since,
        summary=f"{what}, so the GPU has fewer links up than it should",
        cause="The link has never been seen up, so it failed to train.",
        remedies=at_port(step.wiring, ports[0], Verb.RESET_GPU),
        evidence={"inactive_links": len(ports)},
        magnitude=len(ports),
        harm=TrafficEffect(tuple(ports), since, capacity_lost=Range.exactly(1), down=True),
    )
