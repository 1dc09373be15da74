"""Finds live links between switches that carry nothing, while the links beside them are busy."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from fabwatch.engine.common.port_arrays import Part
from fabwatch.engine.common.statistics import Persistence
from fabwatch.engine.detectors.load_samples import LoadSamples
from fabwatch.engine.step import Step
from fabwatch.model.finding import Finding, Severity, Subject
from fabwatch.model.kinds import Kind
from fabwatch.model.remedy import Remedy, Target, Verb, at_port
from fabwatch.model.rules import Rules
from fabwatch.model.topology import Tier
from fabwatch.util.arrays import Bools, Indices, anywhere, which, without
from fabwatch.util.units import list_some, plural, rounded

_SAMPLES = 3


class UnusedLinks(Part):
    def __init__(self, rules: Rules) -> None:
        self._busy, self._unused = rules.impact.busy, Persistence()

    def parts(self) -> dict[str, Part]:
        return {"unused": self._unused}

    def update(self, step: Step, samples: LoadSamples, bundle: Indices) -> Bools:
        """Judge each bundle's links. Return both ends of those that look unused in this sample."""
        wiring, readings, every = step.wiring, step.readings, step.rules.every
        holds = np.zeros(readings.size, np.bool_)
        self._unused.fit(readings.size)
        # Only a bundle with a nearly idle link, at either end, needs a closer look.
        quiet = which((readings.smooth_load < every.unused_link.idle_share) & ~wiring.on_host)
        quiet = quiet[readings.working_gbps[quiet] > 0]
        suspects = bundle[np.concatenate((quiet, wiring.far[quiet], self._unused.held))]
        if not (suspects := suspects[suspects > 0]).size and not self._unused.held.size:
            return holds
        is_suspect = np.zeros(readings.size + 1, np.bool_)
        is_suspect[suspects] = True
        ports = which(is_suspect.take(bundle))
        live = (wiring.climb[ports] >= 0) & (readings.working_gbps[ports] > 0)
        live &= samples.known[ports] & samples.known[wiring.far[ports]]
        ports = ports[live & ~wiring.has_tier[Tier.FRONT_END][ports]]
        group, rules = bundle[ports], step.rules.at(ports)
        rule = rules.unused_link
        loads = readings.smooth_load[ports], readings.smooth_load[wiring.far[ports]]
        size = np.bincount(group)[group]
        means = [(np.bincount(group, x)[group] - x) / np.maximum(size - 1, 1) for x in loads]
        mean = np.maximum(*means)
        least = np.minimum(rules.imbalance.least_load, rule.least_total / np.maximum(size - 1, 1))
        is_loaded = mean >= least
        # The way back may carry only acknowledgements, so both are held against the busier way.
        out, back = (x < rule.idle_share * mean for x in loads)
        if anywhere(is_loaded & (out | back)):
            # Where hashing leaves some links empty one way, it leaves a few empty both ways.
            one_way = (out & ~back & (means[0] >= least)) | (back & ~out & (means[1] >= least))
            by_chance, empty = (np.bincount(group, x)[group] for x in (one_way, out & back))
            is_few = empty <= np.maximum(rule.most_idle * size, 1)
            unused = is_loaded & out & back & is_few & (by_chance == 0)
            if anywhere(lone := one_way & (by_chance == 1) & (empty == 0)):
                senders = np.where(out, ports, wiring.far[ports])
                unused[lone] = self._stopped_mid_job(step, senders[lone])
            if anywhere(unused):
                holds[self._routable(step, ports[unused])] = True
        if anywhere(size == 1) and anywhere(stopped := self._stopped_alone(step, ports, size == 1)):
            is_loaded |= stopped
            holds[self._routable(step, ports[stopped])] = True
        self._unused.needs(every.unused_link.hold, _SAMPLES, every.imbalance.hold)
        if not anywhere(holds) and not self._unused.held.size:
            return holds
        judged = np.zeros(readings.size, np.bool_)
        judged[ports] = samples.fresh[ports] & (is_loaded | (np.maximum(*loads) > self._busy))
        fresh = samples.fresh
        idle = which(holds)
        self._unused.update(idle[judged[idle]], judged, samples.spans, step.now, lambda x: fresh[x])
        if (held := self._unused.held).size:
            self._unused.forget(without(held, ports))
        holds[wiring.far[idle]] = True
        return holds

    def _stopped_alone(self, step: Step, ports: Indices, is_alone: Bools) -> Bools:
        """A link with no parallel one has only its past: it stopped, and no other did with it."""
        load, busy_at = step.readings.smooth_load, step.placement.busy_at
        idle = (
            np.maximum(load[ports], load[step.wiring.far[ports]])
            < step.rules.at(ports).unused_link.idle_share * self._busy
        )
        if anywhere(stopped := is_alone & idle):
            stopped[stopped] = self._stopped_mid_job(step, ports[stopped])
            times, own = np.sort(busy_at[ports[idle]]), busy_at[ports[stopped]]
            hold = step.rules.at(ports[stopped]).unused_link.hold
            first, last = (times.searchsorted(own + x * hold) for x in (-0.5, 0.5))
            stopped[stopped] = last - first <= 2  # Its own two ends.
        return stopped

    def _stopped_mid_job(self, step: Step, senders: Indices) -> Bools:
        """Whether ports fell silent while the jobs stayed the same. New flows are hashed anew."""
        stopped_at, jobs = step.placement.busy_at[senders], step.placement.traffic.jobs
        changes = np.sort([time for x in jobs for time in (x.started, x.ended)])
        hold = step.rules.at(senders).unused_link.hold
        before, after = (changes.searchsorted(stopped_at + x * hold) for x in (-0.5, 0.5))
        stopped: Bools = (stopped_at > -np.inf) & (before == after)
        return stopped

    def _routable(self, step: Step, ports: Indices) -> Indices:
        """Leave out the links that the forwarding tables do use, or that lead nowhere."""
        wiring, forwarding = step.wiring, step.placement.traffic.forwarding
        if forwarding:
            ports = ports[~(forwarding.routed[ports] & forwarding.routed[wiring.far[ports]])]
        near, far = wiring.node_of[ports], wiring.node_of[wiring.far[ports]]
        is_busy = np.zeros(len(wiring.nodes), np.bool_)
        is_busy[wiring.node_of[step.readings.smooth_load > self._busy]] = True
        # An idle switch that joins leaves is a spine. Any other may be a leaf with no hosts yet.
        pairs = np.unique((far * len(is_busy) + near)[wiring.levels[near] == 1])
        joins_leaves = np.bincount(pairs // len(is_busy), minlength=len(is_busy)) > 1
        routable: Indices = ports[(is_busy | joins_leaves)[far]]
        return routable

    def findings(self, step: Step, bundle: Indices) -> Iterator[Finding]:
        """Report each unused link, or its switch if that has several."""
        wiring = step.wiring
        unused = step.rules.watched(self._unused.active_ports)
        if not unused.size:
            return
        by_link = {wiring.link_of.item(x): x for x in unused.tolist()}
        ends = {
            x: wiring.node_of[[wiring.far[x], x]].tolist()  # The upper switch wins a tie.
            for x in by_link.values()
        }
        counts = Counter(node for nodes in ends.values() for node in nodes)
        by_node: dict[int, list[int]] = {}
        for port, nodes in ends.items():
            by_node.setdefault(max(nodes, key=counts.__getitem__), []).append(port)
        for node, ports in by_node.items():
            yield self._finding(step, bundle, wiring.nodes[node].name, ports)

    def _finding(self, step: Step, bundle: Indices, switch: str, ports: list[int]) -> Finding:
        wiring, load, first = step.wiring, step.readings.smooth_load, ports[0]
        beside = wiring.ports_of(wiring.node_of[first])
        beside = beside[(bundle[beside] == bundle[first]) & ~self._unused.active[beside]]
        loads = np.fmax(load[beside], load[wiring.far[beside]])[
            step.readings.working_gbps[beside] > 0
        ]
        mean = float(np.nansum(loads) / max(len(loads), 1))
        against = f", against {mean:.0%} on {plural(len(loads), 'parallel link')}"
        names = [wiring.link_name(port) for port in ports]
        if len(ports) == 1:
            quiet = [x for x in wiring.ends(first) if not load[x] > self._busy]
            sender = quiet[0] if len(quiet) == 1 else first
            subject, remedies = step.subject(first), at_port(wiring, sender, Verb.CHECK_ROUTES)
            way = f" from {wiring.ports[sender].node}" * (len(quiet) == 1)
            summary = f"{names[0]} is up and carries nothing{way}"
        else:
            subject = Subject("node", switch)
            remedies = (Remedy(Verb.CHECK_ROUTES, Target("node", switch)),)
            summary = f"{len(ports)} links of {switch} are up and carry nothing: {list_some(names)}"
        return Finding(
            kind=Kind.ROUTING,
            severity=Severity.INFO,
            subject=subject,
            ports=tuple(end for port in ports for end in wiring.ends(port)),
            began_at=float(self._unused.since[ports].min()),
            summary=summary + (against if loads.size else ", though it did under the same jobs"),
            cause="No route uses it, or a routing session on it is down, so its capacity is idle.",
            remedies=remedies,
            magnitude=len(ports),
            evidence={"unused_links": names, "parallel_load": rounded(mean)},
        )
