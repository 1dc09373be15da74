"""Excuses a switch's ports while hosts reboot, where no cabling says which host is on which."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from fabwatch.engine.common.port_arrays import Part
from fabwatch.engine.incidents.clusters import sample_slack
from fabwatch.engine.step import Step
from fabwatch.model.finding import Finding, Severity
from fabwatch.model.kinds import Kind
from fabwatch.model.rules import Rules
from fabwatch.model.state_codec import StateCodec
from fabwatch.model.wiring import NO_PEER
from fabwatch.util.arrays import which


class UncabledReboots(Part):
    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._is_reboot: dict[float, bool] = {}  # By the time at which ports went down.

    def sync_state(self, codec: StateCodec) -> None:
        self._is_reboot = codec.pairs("is_reboot", float, bool, self._is_reboot)

    def excuse(self, step: Step, findings: Iterable[Finding]) -> Iterator[Finding]:
        """Make a port's outage `info`, for as long as a reboot that explains it could last."""
        known, self._is_reboot = self._is_reboot, {}
        for finding in findings:
            began = finding.began_at
            if (
                finding.kind is Kind.LINK_DOWN
                and step.now - began < self._rules.node_down.longest_reboot
                and step.wiring.peer[finding.ports[0]] == NO_PEER
                and not step.wiring.on_host[finding.ports[0]]
            ):
                if began not in known:
                    known[began] = not step.is_final and self._idle_hosts_left(step, finding)
                self._is_reboot[began] = known[began]
                if known[began]:
                    summary = f"{finding.summary}, probably as its unknown peer reboots"
                    finding = replace(finding, severity=Severity.INFO, summary=summary)
            yield finding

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
