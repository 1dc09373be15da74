"""Detects a host that leaves idle a rail which its job's other hosts use.

A rail is the adapters that have one name, such as every host's `mlx5_3`.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fabwatch.engine.common.peers import port_names
from fabwatch.engine.common.port_arrays import Part
from fabwatch.engine.common.statistics import Persistence
from fabwatch.engine.detectors.load_samples import LoadSamples
from fabwatch.engine.impact.traffic.flows import PlacedJob
from fabwatch.engine.step import Detector, Step
from fabwatch.model.estimate import Range
from fabwatch.model.finding import Finding, Severity, Subject, TrafficEffect
from fabwatch.model.kinds import Kind
from fabwatch.model.remedy import Verb, at_port
from fabwatch.model.rules import Rules
from fabwatch.model.topology import Tier
from fabwatch.model.wiring import NO_PEER, Wiring
from fabwatch.model.wording import part_text
from fabwatch.util.arrays import Bools, Floats, Indices, anywhere, which
from fabwatch.util.identity import IdentityWatcher
from fabwatch.util.units import list_some, rounded

_SAMPLES = 3
_TWO_GPUS_ON_ONE = 0.5  # The bandwidth that a job loses when two GPUs share an adapter.


class _IdleRail(NamedTuple):
    port: int
    placed: PlacedJob
    users: int  # The job's hosts that use the rail...
    usual_gbps: float  # ...and the mean that they send on it.
    doubled: int | None  # The adapter that has taken over.
    share: float  # Of the job's rails, those that this host leaves idle.


class IdleRailDetector(Detector):
    def __init__(self, rules: Rules, samples: LoadSamples) -> None:
        self._rule, self._busy = rules.idle_rail, rules.impact.busy
        self._idle, self._samples = Persistence(), samples
        self._cabling = IdentityWatcher()
        self._on_rail: Bools = np.zeros(0, np.bool_)
        self._latest: dict[int, _IdleRail] = {}

    def parts(self) -> dict[str, Part]:
        return {"idle": self._idle}

    def erase(self, ports: Indices) -> None:
        super().erase(ports)
        for port in ports.tolist():
            self._latest.pop(port, None)

    def update(self, step: Step) -> Iterator[Finding]:
        if self._samples.take(step):
            self._evaluate(step)
        by_job: dict[object, list[_IdleRail]] = {}
        for port, each in list(self._latest.items()):
            is_lost = not step.readings.working_gbps[port] or not self._samples.is_known(step, port)
            if is_lost or not _still_runs(step, each) or not self._idle.credit[port]:
                del self._latest[port]
                self._idle.forget(np.array([port]))
            elif self._idle.active[port] and not step.rules.ignores((port,)):
                key = step.wiring.ports[port].node if each.placed.assumed else each.placed.job.key
                by_job.setdefault(key, []).append(each)
        return (self._finding(step, sorted(each)) for each in by_job.values())

    def _evaluate(self, step: Step) -> None:
        wiring, readings, fresh = step.wiring, step.readings, self._samples.fresh
        self._idle.fit(readings.size)
        if self._cabling.changed(wiring):
            self._on_rail = _on_rail(wiring)
        usable = self._on_rail & self._samples.known & (readings.working_gbps > 0)
        for finding in step.findings:  # Swapped cables put adapters of one name on two rails.
            if finding.kind is Kind.MISWIRED:
                usable[list(finding.ports)] = False
        rule, ports = step.rules.every.idle_rail, which(usable)
        gbps = readings.smooth_load[ports] * readings.bit_rate[ports] / np.float32(1e9)
        hosts, top = wiring.node_of[ports], np.zeros(len(wiring.nodes), np.float32)
        np.maximum.at(top, hosts, gbps)
        sends = np.zeros(len(top), np.bool_)
        sends[hosts[(readings.smooth_load >= rule.least_load)[ports]]] = True
        unused = gbps <= self._rule.idle_share * top[hosts]
        holds, on_host = set[int](), step.placement.traffic.on_host
        suspects = set(hosts[unused & sends[hosts]].tolist())
        for placed in {x for host in suspects for x in on_host.get(host, ())}:
            if (
                placed.ended == math.inf
                and len(placed.hosts) > 1
                and placed.workload.profile.lockstep
            ):
                for each in self._idle_rails(step, placed, usable, sends):
                    self._latest[each.port] = each
                    holds.add(each.port)
        idle = np.array(sorted(holds), np.intp)
        self._idle.needs(rule.hold, _SAMPLES)
        if not idle.size and not self._idle.held.size:
            return
        # A host that sends nothing, as in a checkpoint, says nothing for or against.
        judged = fresh & sends[wiring.node_of]
        self._idle.update(
            idle[fresh[idle]], judged, self._samples.spans, step.now, lambda x: fresh[x]
        )

    def _idle_rails(
        self, step: Step, placed: PlacedJob, usable: Bools, sends: Bools
    ) -> Iterator[_IdleRail]:
        wiring, readings, traffic = step.wiring, step.readings, step.placement.traffic
        ports = traffic.ports(placed)
        ports = ports[usable[ports]]
        if placed in traffic.sharing:
            shared = [x for x in placed.hosts.tolist() if _running(traffic.on_host[x]) > 1]
            ports = ports[~np.isin(wiring.node_of[ports], shared)]
        names = port_names(wiring)
        ports = ports[np.bincount(names[ports])[names[ports]] > 1]
        if not ports.size:  # Its hosts have no names in common.
            return
        (hosts, row), (rails, column) = _ranks(wiring.node_of[ports]), _ranks(names[ports])
        index = np.zeros((len(hosts), len(rails)), np.intp)
        sent = np.full(index.shape, np.nan, np.float32)
        index[row, column] = ports
        sent[row, column] = readings.smooth_load[ports] * readings.bit_rate[ports] / 1e9
        top = np.fmax.reduce(sent, axis=1, keepdims=True)
        used = (sent > self._rule.idle_share * top) & sends[hosts, None]
        for peers, suspects in self._peer_groups(placed, sent, used):
            for each in self._compare(placed, index[peers], sent[peers], used[peers], suspects):
                if each.doubled is not None or self._is_plainly_idle(step, each):
                    yield each

    def _peer_groups(
        self, placed: PlacedJob, sent: Floats, used: Bools
    ) -> Iterator[tuple[Indices, Bools]]:
        """Yield hosts that should send alike, and which of them to judge."""
        if not placed.assumed:
            yield np.arange(len(sent)), used.sum(axis=1) > 0
            return
        # With no job list, hosts that send as much are taken to be one job. Two of them that use
        # the same rails may be a job of their own.
        patterns, pattern = np.unique(used, axis=0, return_inverse=True)
        total, margin = np.nansum(sent, axis=1), self._rule.same_total
        order = np.lexsort((total, pattern))
        is_close = (np.diff(pattern[order]) == 0) & (
            np.diff(total[order]) < 2 * margin * total[order[1:]]
        )
        for host in order[~(np.append(is_close, False) | np.append(False, is_close))].tolist():
            uses_more = (patterns >= used[host]).all(axis=1)[pattern] & (pattern != pattern[host])
            peers = which(uses_more & (abs(total - total[host]) < margin * total[host]))
            if len(peers) > 1:
                peers = np.append(peers, host)
                yield peers, peers == host

    def _compare(
        self, placed: PlacedJob, index: Indices, sent: Floats, used: Bools, suspects: Bools
    ) -> Iterator[_IdleRail]:
        """Find the idle rails in a table of Gb/s by host and rail."""
        rule, users = self._rule, used.sum(axis=0)
        usual = np.where(used, sent, 0).sum(axis=0) / np.maximum(users, 1)
        others = np.maximum((sent >= 0).sum(axis=0) - 1, 1)
        common = users >= rule.used_by * others
        # Storage and management adapters carry less than the job's rails do.
        in_job = common & (usual >= rule.like_others * usual[common].max(initial=0))
        idle = in_job & (sent < rule.idle_share * usual)
        rails, job = int(in_job.sum()), placed.job
        # A host that was given fewer GPUs rightly uses fewer rails.
        is_whole = len(job.nodes) > 2 and job.gpus % (len(job.nodes) * max(rails, 1)) == 0
        for host in which(suspects & idle.any(axis=1)).tolist():
            own = np.where(used[host], sent[host], 0)
            working = own >= rule.like_others * usual[in_job].mean()
            # A host of another build uses as many adapters, under other names.
            if not 0 < working.sum() < np.count_nonzero(in_job & (sent[host] >= 0)):
                continue
            single = own[working].min() if working.sum() > 1 else usual[idle[host]].mean()
            doubled = index[host, own.argmax()] if own.max() >= rule.doubled * single else None
            if doubled is not None or is_whole:
                share = float(idle[host].sum() / rails)
                for rail in which(idle[host]).tolist():
                    usage = int(users[rail]), float(usual[rail])
                    yield _IdleRail(int(index[host, rail]), placed, *usage, doubled, share)

    def _is_plainly_idle(self, step: Step, rail: _IdleRail) -> bool:
        """False if a frozen counter, a blocked link or an idle switch could explain it."""
        wiring, load, port = step.wiring, step.readings.smooth_load, rail.port
        stalls = step.readings.counters.get("tx_stall_seconds")
        if stalls and stalls.saturated[port]:  # It may be waiting all the time.
            return False
        if (far := wiring.peer.item(port)) != NO_PEER:
            beside = wiring.ports_of(wiring.node_of[far])
            received = load[far] * step.readings.bit_rate[far] / 1e9
            receives = received > self._rule.idle_share * rail.usual_gbps
            if receives or not anywhere(load[beside] > self._busy):
                return False
        blocking = (x for x in step.findings if x.harm and x.harm.since is not None)
        return not any(wiring.link_of[port] in x.harm.links for x in blocking if x.harm)

    def _finding(self, step: Step, rails: list[_IdleRail]) -> Finding:
        wiring, first, ports = step.wiring, rails[0], [each.port for each in rails]
        names = [str(wiring.ports[port]) for port in ports]
        hosts, job = sorted({wiring.ports[port].node for port in ports}), first.placed.job
        subject = step.subject(first.port)
        if len(ports) > 1:
            subject = Subject("job", job.name) if len(hosts) > 1 else Subject("node", hosts[0])
        whose = "that send as much" if first.placed.assumed else f"of job {job.name}"
        summary = (
            f"{list_some(names)} {'sends' if len(ports) == 1 else 'send'} nothing, while the other"
            f" hosts {whose} send {first.usual_gbps:,.0f} Gb/s on that rail"
        )
        doubled = None if first.doubled is None else str(wiring.ports[first.doubled])
        began_at, share = float(self._idle.since[ports].min()), max(x.share for x in rails)
        lost = max(share, _TWO_GPUS_ON_ONE)
        return Finding(
            kind=Kind.IDLE_RAIL,
            severity=Severity.WARNING,
            subject=subject,
            ports=tuple(end for port in ports for end in wiring.ends(port)),
            began_at=began_at,
            summary=summary + (f". {doubled} carries its traffic too" if doubled else ""),
            cause=(
                f"The GPUs of {list_some(hosts)} are probably mapped to the wrong adapters. The"
                " whole job waits for the GPUs that share one."
            ),
            remedies=at_port(wiring, first.port, Verb.CHECK_RAIL_MAP),
            harm=TrafficEffect(
                tuple(wiring.link_of[ports].tolist()), began_at, Range(share, lost, lost)
            ),
            magnitude=share,
            evidence={
                "idle_adapters": names,
                "doubled_adapter": doubled,
                "hosts_using_rail": first.users,
                "their_gbps": rounded(first.usual_gbps),
                **({"shared": part_text(*subject)} if len(ports) > 1 else {}),
            },
        )


def _ranks(numbers: NDArray[Any]) -> tuple[Indices, Indices]:
    """Return the distinct numbers in order, and the place of each number among those."""
    distinct = np.array(sorted(set(numbers.tolist())))
    return distinct, distinct.searchsorted(numbers)


def _running(jobs: list[PlacedJob]) -> int:
    return sum(each.ended == math.inf for each in jobs)


def _still_runs(step: Step, rail: _IdleRail) -> bool:
    jobs = step.placement.traffic.on_host.get(step.wiring.node_of.item(rail.port), ())
    return any(x.job.key == rail.placed.job.key and x.ended == math.inf for x in jobs)


def _on_rail(wiring: Wiring) -> Bools:
    """Ports inside a host or on another network are on no rail."""
    apart = wiring.inside_host | wiring.has_tier[Tier.SCALE_UP] | wiring.has_tier[Tier.FRONT_END]
    on_rail: Bools = wiring.current & ~apart & (wiring.on_host | (wiring.peer == NO_PEER))
    return on_rail
