"""The API's answer to `fabwatch check`: are these hosts' links fit for a new job?"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from fabwatch.engine.detectors.degraded import SAME_SPEED
from fabwatch.formats import hostlist
from fabwatch.model.controls import RepairState
from fabwatch.model.errors import InputError
from fabwatch.model.finding import PHYSICAL, Finding, Kind, Severity
from fabwatch.model.snapshot import Snapshot
from fabwatch.model.units import iso_time, some

MOST_HOSTS = 50_000
_HOSTS_OWN_CONGESTION = ("slow_receiver", "pause_storm")


class _Fault(NamedTuple):
    ports: Sequence[int]
    severity: Severity
    summary: str
    incident: int | None = None


def check(snapshot: Snapshot, lists: Sequence[str]) -> dict[str, Any]:
    names = dict.fromkeys(name for each in lists for name in hostlist.expand(each, MOST_HOSTS))
    if not 0 < len(names) <= MOST_HOSTS:
        raise InputError(f"give from 1 to {MOST_HOSTS:,} hosts")
    wiring, faults = snapshot.wiring, dict[int | None, list[_Fault]]()
    for fault in (*_raised(snapshot), *_unconfirmed(snapshot)):
        for end in {wiring.node_of.item(port) for port in fault.ports}:
            faults.setdefault(end, []).append(fault)
    hosts = []
    for name in names:
        node = wiring.find_node(name)
        status, summary = "ok", "no fault on its links would harm a new job"
        found = sorted(faults.get(node, ()), key=lambda fault: -fault.severity.level)
        if node is None:
            status, summary = "unknown", "no known port belongs to it"
        elif found:
            status, summary = found[0].severity, found[0].summary
        elif (blind := np.intersect1d(wiring.ports_of(node), snapshot.unseen_host_ports)).size:
            ports = some([wiring.ports[port].port for port in blind])
            status, summary = "unknown", f"fabwatch cannot read {ports}"
        incidents = list(dict.fromkeys(fault.incident for fault in found if fault.incident))
        hosts.append({"host": name, "status": status, "summary": summary, "incidents": incidents})
    return {"time": iso_time(snapshot.time), "hosts": hosts}


def _raised(snapshot: Snapshot) -> Iterator[_Fault]:
    for incident in snapshot.incidents:
        # One link of a shared fault may be only `info` by itself, and is still part of it.
        for finding in filter(_would_harm_a_new_job, incident.findings):
            summary = incident.summary if finding is incident.lead else finding.summary
            yield _Fault(finding.ports, incident.severity, summary, incident.id)


def _unconfirmed(snapshot: Snapshot) -> Iterator[_Fault]:
    """An incident waits to be sure, and waits again after a repair. A new job would not."""
    wiring = snapshot.wiring
    for link in snapshot.down_links:
        yield _Fault(wiring.ends(link), Severity.WARNING, f"{wiring.link_name(link)} is down")
    for incident in snapshot.resolved:
        on_test = incident.repair and incident.repair.state is RepairState.TESTING
        for finding in incident.findings if on_test else ():
            expected = finding.evidence.get("expected_gbps") or 0
            for port in finding.ports:
                if 0 < (gbps := snapshot.working_gbps.item(port)) < expected * SAME_SPEED:
                    text = f"{wiring.link_name(port)} still runs at {gbps:g} of {expected:g} Gb/s"
                    yield _Fault((port,), Severity.WARNING, text, incident.id)


def _would_harm_a_new_job(finding: Finding) -> bool:
    """Congestion that a job's own traffic causes goes with that job."""
    if finding.kind is Kind.CONGESTION:
        return finding.evidence["root"] in _HOSTS_OWN_CONGESTION
    lasting = finding.kind in PHYSICAL or finding.kind in (Kind.NODE_DOWN, Kind.MISWIRED)
    return lasting and finding.severity is not Severity.INFO
