"""Answers `what-if` from a snapshot: is it safe to take these links or switches down now?"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fabwatch.engine.impact.removal import Safety, Situation, assess, has_no_master
from fabwatch.engine.impact.traffic.flows import PlacedJob, Traffic
from fabwatch.engine.impact.traffic.paths import Paths
from fabwatch.engine.impact.traffic.workloads import workload_of
from fabwatch.model.api import OversubscriptionJson, WhatIfJson
from fabwatch.model.cost import Cost
from fabwatch.model.estimate import NOTHING
from fabwatch.model.names import links_of
from fabwatch.model.rules import Rules
from fabwatch.model.snapshot import Snapshot
from fabwatch.model.topology import Port
from fabwatch.util.arrays import Doubles, Floats
from fabwatch.util.units import iso_time, list_some, plural, rounded

_RELIED_ON = frozenset({"pricing", "jobs", "flap"})


def what_if(
    rules: Rules,
    snapshot: Snapshot,
    targets: Sequence[str],
    is_plan: bool = False,
    isolated: Sequence[Port] | str = (),
) -> WhatIfJson:
    """Assess taking the targets down. With `is_plan`, the snapshot is only a cabling file.

    `isolated` has the ports that anyone has isolated, or else says why they are unknown.
    """
    wiring, now = snapshot.wiring, snapshot.time
    links = sorted({link for target in targets for link in links_of(snapshot, target)})
    paths = Paths(wiring)
    situation = situation_of(rules, snapshot, paths)
    situation = situation.with_isolated(isolated)
    running, gbps = list(situation.traffic.jobs), situation.gbps
    situation = replace(situation, up=None if is_plan else situation.up).with_assumed_job(rules)
    removal, notes = assess(rules, situation, links), _notes(snapshot, links, running)
    safety, reasons = removal.safety, removal.reasons
    # While one of these parts fails, the list of jobs or of flapping links is out of date.
    if safety is not Safety.UNSAFE and (failed := _RELIED_ON.intersection(snapshot.failed_parts)):
        safety = Safety.UNKNOWN
        reasons = [f"part of fabwatch is failing: {list_some(sorted(failed))}"]
    if count := np.count_nonzero(
        (gbps == 0)[wiring.links] & (snapshot.working_gbps[wiring.links] > 0)
    ):
        notes.append(f"Isolated by others, and counted as down: {plural(int(count), 'link')}.")
    if is_plan:
        notes.append("No link was read: all are taken to be up, and at their planned speeds.")
    if removal.adapters_cut_off.size and safety is not Safety.UNSAFE:
        hosts = sorted({wiring.ports[port].node for port in removal.adapters_cut_off})
        notes.append(
            f"Drain {list_some(hosts)} first, so that no job starts there with a link missing."
        )
    after = np.where(np.isin(wiring.link_of, links), np.float32(0), gbps)
    lost = sum((loss * placed.job.gpus for placed, loss in removal.losses.items()), NOTHING)
    cost = Cost(lost, price=rules.impact.price).to_json()
    money = cost["money"]
    ranked = sorted(removal.losses.items(), key=lambda x: -x[1].expected * x[0].job.gpus)
    return {
        "time": iso_time(now),
        "targets": list(targets),
        "links": len(links),
        "safe": safety is Safety.SAFE,
        "verdict": safety,
        "reasons": reasons,
        "jobs": [
            {
                "job": placed.job.name,
                "title": placed.job.title,
                "gpus": placed.job.gpus,
                "aborted": placed in removal.aborted,
                "utilization_loss": loss.to_json(),
            }
            for placed, loss in ranked
        ],
        "gpus_lost": cost["gpus_lost"],
        "money": money and {"currency": money["currency"], "per_hour": money["per_hour"]},
        "hosts_cut_off": removal.hosts_cut_off,
        "adapters_cut_off": [wiring.ports[port].to_json() for port in removal.adapters_cut_off],
        "oversubscription": _worst_oversubscription(paths, gbps, after),
        "bisection_gbps": {
            "before": _bisection_gbps(paths, gbps),
            "after": _bisection_gbps(paths, after),
        },
        "notes": notes,
    }


def situation_of(rules: Rules, snapshot: Snapshot, paths: Paths) -> Situation:
    now, gbps = snapshot.time, snapshot.working_gbps
    running = [
        PlacedJob(run.job, workload_of(rules, run.job), run.hosts, now, run.unmatched)
        for run in snapshot.jobs
        if run.running
    ]
    findings = [each for incident in snapshot.incidents for each in incident.findings]
    # A subnet with no master counts as unmanaged even while a standby may still take over.
    no_master = any(x.managers is not None and not x.masters for x in snapshot.subnets)
    return Situation(
        now=now,
        traffic=Traffic(paths, running),
        gbps=gbps,
        up=snapshot.gauges.get("up", np.full_like(gbps, np.nan)),
        unseen=snapshot.unseen_ports,
        enabled=snapshot.gauges.get("enabled"),
        isolated=set(snapshot.isolated),
        findings=findings,
        subnets=snapshot.subnets,
        silences=snapshot.silences,
        has_job_source=snapshot.schedule is not None,
        jobs_stale=snapshot.jobs_stale,
        unmanaged=snapshot.gauges.get("active") if no_master or has_no_master(findings) else None,
    )


def _notes(snapshot: Snapshot, links: list[int], running: list[PlacedJob]) -> list[str]:
    notes = []
    if down := int(np.count_nonzero(snapshot.working_gbps[links] == 0)):
        notes.append(f"Already down: {plural(down, 'link')} of these.")
    if snapshot.schedule is None:
        hosts = "the hosts that carry traffic" if running else "every host"
        notes.append(f"There is no job source: one job is assumed across {hosts}.")
    if snapshot.jobs_stale:
        notes.append("The scheduler does not answer, so these are the jobs that it last listed.")
    if failing := [source.name for source in snapshot.sources if not source.up]:
        notes.append(f"Failing sources: {list_some(failing)}.")
    if unmatched := [host for placed in running for host in placed.unmatched]:
        notes.append(
            f"No known port belongs to {list_some(unmatched)}: their links are not counted."
        )
    return notes


def _worst_oversubscription(
    paths: Paths, gbps: Floats, after: Floats
) -> OversubscriptionJson | None:
    """Describe the most oversubscribed switch, among those that get worse if any do."""
    before, then = (_oversubscription(paths, each) for each in (gbps, after))
    candidates = then > before if (then > before).any() else ~np.isnan(then)
    if not candidates.any():
        return None
    node = int(np.where(candidates, then, -1).argmax())
    name = paths.wiring.nodes[node].name
    return {"switch": name, "before": rounded(before[node]), "after": rounded(then[node])}


def _bisection_gbps(paths: Paths, gbps: Floats) -> float:
    """Return the most that one half of the hosts can send to the other.

    The worst of all halvings cannot be found in reasonable time. This one keeps the hosts of a leaf
    together, which in a tree is the worst.
    """
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import maximum_flow

    wiring, (ports, source, target) = paths.wiring, paths.edges
    size, host_of = len(wiring.nodes), wiring.node_of[paths.adapters]
    by_name = np.argsort(np.argsort([node.name for node in wiring.nodes]))
    first_leaf = np.full(size, size)
    np.minimum.at(first_leaf, host_of, by_name[paths.leaf_of])
    hosts = np.unique(host_of)
    hosts = hosts[np.lexsort((by_name[hosts], first_leaf[hosts]))]
    sends = np.isin(host_of, hosts[: len(hosts) // 2])
    start, end = size, size + 1
    rows = np.concatenate([source, np.where(sends, start, paths.leaf_of)])
    columns = np.concatenate([target, np.where(sends, paths.leaf_of, end)])
    rates = gbps[np.concatenate([ports, paths.adapters])].round().astype(np.int32)
    graph = coo_array((rates, (rows.astype(np.int32), columns.astype(np.int32))), (size + 2,) * 2)
    return float(maximum_flow(graph.tocsr(), start, end).flow_value)


def _oversubscription(paths: Paths, gbps: Floats) -> Doubles:
    """Divide each node's bandwidth towards the hosts by its uplinks'. NaN for a top switch."""
    wiring, (ports, source, _) = paths.wiring, paths.edges
    size, down = len(wiring.nodes), wiring.climb[ports] < 0
    below = np.bincount(paths.leaf_of, gbps[paths.adapters], size)
    below = below + np.bincount(source[down], gbps[ports[down]], size)
    above = np.bincount(source[~down], gbps[ports[~down]], size)
    has_uplinks = np.bincount(source[~down], minlength=size) > 0
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(has_uplinks, below / above, np.nan)
