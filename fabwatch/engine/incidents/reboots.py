"""Excuses the downs of a reboot that shows only in part.

Sparse samples can catch just some of a host's links. With no cabling, nothing ties a switch's port
to its host. In both cases, other hosts that went away at the same time are the evidence.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from fabwatch.engine.common.port_arrays import Part
from fabwatch.engine.incidents.clusters import sample_slack
from fabwatch.engine.ingest.claims.bounds import PER_DOWN
from fabwatch.engine.step import Step
from fabwatch.model.finding import Finding, Severity
from fabwatch.model.kinds import Kind
from fabwatch.model.remedy import Remedy, Verb, port_target
from fabwatch.model.rules import Rules
from fabwatch.model.state_codec import StateCodec
from fabwatch.model.wiring import NO_PEER
from fabwatch.util.arrays import which
from fabwatch.util.records import replace


class LikelyReboots(Part):
    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        # By a host, or NO_PEER for any port with no cabling, and when its links went down.
        self._is_reboot: dict[tuple[int, float], bool] = {}

    def sync_state(self, codec: StateCodec) -> None:
        self._is_reboot = codec.pairs("is_reboot", tuple[int, float], bool, self._is_reboot)

    def excuse(self, step: Step, findings: Iterable[Finding]) -> Iterator[Finding]:
        """Make a link's downs `info`, for as long as they fit a reboot that others show."""
        known, self._is_reboot, wiring = self._is_reboot, {}, step.wiring
        findings = list(findings)
        for finding in findings:
            if self._fits_a_boot(step, finding):
                port = finding.ports[0]
                host = wiring.node_of.item(port) if wiring.on_host[port] else NO_PEER
                key = host, finding.began_at
                if key in known:
                    is_reboot = known[key]
                elif host != NO_PEER:
                    is_reboot = self._its_job_rebooted(step, host, finding, findings)
                else:
                    is_reboot = self._idle_hosts_left(step, finding)
                known[key] = self._is_reboot[key] = is_reboot
                if is_reboot:
                    finding = replace(
                        finding,
                        severity=Severity.INFO,
                        summary=f"{finding.summary}, probably as a host rebooted",
                        cause="Other hosts went away at that time, and no job failed.",
                        remedies=(Remedy(Verb.IGNORE_IF_PLANNED, port_target(wiring, port)),),
                    )
                elif finding.kind is Kind.FLAP and _awaits_other_links(step, port):
                    finding = replace(finding, severity=Severity.INFO)
            yield finding

    def _fits_a_boot(self, step: Step, finding: Finding) -> bool:
        if not finding.kind.traits.drops_link or finding.severity is Severity.INFO or step.is_final:
            return False
        rule, wiring, port = self._rules.node_down, step.wiring, finding.ports[0]
        if finding.kind is Kind.LINK_DOWN:
            is_edge = wiring.on_host[port] or wiring.peer[port] == NO_PEER
            return bool(is_edge and step.now - finding.began_at < rule.longest_reboot)
        # Where samples are missing, its last down may have come long before it was seen.
        history = step.down_log.histories.get(wiring.link_of.item(port))
        last = history.losses[-1].after if history and history.losses else step.now
        lasted = last - finding.began_at
        is_brief = lasted < rule.longest_reboot + sample_slack(self._rules.shared, step, finding)
        return bool(
            wiring.on_host[port] and is_brief and finding.evidence["downs"] <= rule.boot_downs
        )

    def _its_job_rebooted(
        self, step: Step, host: int, finding: Finding, findings: list[Finding]
    ) -> bool:
        """Whether its job had just ended, and another of that job's hosts went away then."""
        began, slack = finding.began_at, sample_slack(self._rules.shared, step, finding)
        outages, wiring = step.down_log.restarts.outages, step.wiring

        def went_away(node: int) -> bool:
            if outage := outages.get(wiring.nodes[node].name):
                return abs(outage.by - began) <= slack
            # A host with one link has no outage, only that link's downs.
            ports = wiring.ports_of(node)
            links = wiring.link_of[ports[~wiring.inside_host[ports]]].tolist()
            if len(links) != 1:
                return False
            down, link = step.down_log.state.down.get(links[0]), step.subject(links[0])
            times = [x.began_at for x in findings if x.kind is Kind.FLAP and x.subject == link]
            return any(abs(x - began) <= slack for x in times + ([down.since] if down else []))

        return any(
            went_away(other)
            for x in step.placement.traffic.on_host.get(host, ())
            if -slack / 2 <= began - x.ended <= self._rules.node_down.after_job + slack
            and not x.job.failed
            for other in x.hosts.tolist()
            if other != host
        )

    def _idle_hosts_left(self, step: Step, finding: Finding) -> bool:
        """Whether as many hosts' ports fell silent as went down then, and no job lost a host."""
        wiring, began, rule = step.wiring, finding.began_at, self._rules.shared
        slack, heard = sample_slack(rule, step, finding), step.readings.heard
        uncabled = (wiring.peer == NO_PEER) & ~wiring.inside_host
        left = which(uncabled & wiring.on_host & (heard >= began - slack) & (heard < began + slack))
        left = left[step.now - heard[left] > slack / 2]
        downs = step.down_log.state.down.items()
        down = sum(uncabled[x] and abs(each.since - began) <= slack for x, each in downs)
        hosts = np.unique(wiring.node_of[left]).tolist()
        jobs = (x for host in hosts for x in step.placement.traffic.on_host.get(host, ()))
        return len(left) >= down and not any(
            x.ran_in(began - slack, began) and (x.job.failed or x.ended > began + rule.together)
            for x in jobs
            if not x.assumed
        )


def _awaits_other_links(step: Step, port: int) -> bool:
    """Whether the host may have rebooted, and its other links' counts are just late to show it."""
    wiring, history = step.wiring, step.down_log.histories.get(step.wiring.link_of.item(port))
    if not history or not history.losses:
        return False
    last, spacing = history.losses[-1], float(step.readings.spacing[[port, wiring.far[port]]].min())
    if step.now - last.noticed >= 1.5 * spacing:
        return False
    ports = wiring.ports_of(wiring.node_of[port])
    ports = ports[(ports != port) & ~wiring.inside_host[ports]]
    ports = np.concatenate([ports, wiring.far[ports]])
    for track in filter(None, map(step.readings.counters.get, PER_DOWN)):
        doubts = track.check.peek(ports)  # A reading that is left out holds no downs to wait for.
        read_at = np.maximum(track.at[ports], np.where(doubts["held"], -np.inf, doubts["at"]))
        if ((read_at > -np.inf) & (read_at < last.by - spacing / 2)).any():
            return True
    return False
