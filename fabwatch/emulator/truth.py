"""The ground truth of each fault: what happened, and which reports of it are right."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from fabwatch.emulator import scenario
from fabwatch.emulator.faults import HARMLESS, Fault
from fabwatch.emulator.workload import EmulatedJob, EmulatedWorkload
from fabwatch.model.kinds import Kind
from fabwatch.model.topology import Port
from fabwatch.util.arrays import Bools, Indices
from fabwatch.util.units import iso_time

# The kinds of incident that name each kind of fault rightly, the best first.
_RIGHT_KINDS = {
    "flap": (Kind.FLAP,),
    "link_down": (Kind.LINK_DOWN,),
    "node_down": (Kind.NODE_DOWN, Kind.LINK_DOWN),
    "reboot": (Kind.NODE_DOWN, Kind.LINK_DOWN),
    "degraded": (Kind.DEGRADED,),
    "ber_drift": (Kind.BER_DRIFT, Kind.LINK_ERRORS),
    "link_errors": (Kind.LINK_ERRORS,),
    "integrity_errors": (Kind.LINK_ERRORS,),
    "buffer_overruns": (Kind.LINK_ERRORS,),
    "optics": (Kind.OPTICS,),
    "retraining": (Kind.RETRAINING,),
    "replays": (Kind.REPLAYS,),
    "silent_loss": (Kind.PACKET_LOSS,),
    "congestion": (Kind.CONGESTION,),
    "all_to_all": (Kind.CONGESTION,),
    "discards": (Kind.DISCARDS,),
    "vl15_dropped": (Kind.DISCARDS, Kind.SUBNET_MANAGER),
    "timeouts": (Kind.RETRANSMITS,),
    "relay_errors": (Kind.ROUTING,),
    "rx_constraint_errors": (Kind.PARTITION,),
    "tx_constraint_errors": (Kind.PARTITION,),
    "idle_rail": (Kind.IDLE_RAIL,),
    "unrouted": (Kind.IMBALANCE, Kind.ROUTING),
    "imbalance": (Kind.IMBALANCE,),
    "miswired": (Kind.MISWIRED,),
    "weak_module": (Kind.OUTLIER,),
}
_RIGHT_OPTICS_KINDS = {
    "loose_module": (Kind.BER_DRIFT, Kind.LINK_ERRORS),  # Its light is normal.
    "dead_lane": (Kind.OPTICS, Kind.DEGRADED),
}
# These lose no traffic, so they may be reported at any severity.
_MINOR = ("unrouted", "vl15_dropped", "rx_constraint_errors", "tx_constraint_errors")
_NODE_DOWN_SHARE = 0.75


class GroundTruth:
    """Describes faults. `names` has each port's name, and `origin` is the time of the start."""

    def __init__(self, workload: EmulatedWorkload, names: Sequence[Port], origin: float) -> None:
        self._workload, self._names, self._origin = workload, names, origin

    def describe(self, fault: Fault, elapsed: float) -> dict[str, Any]:
        spec, own = fault.spec, np.zeros(len(self._names), np.bool_)
        own[fault.ports] = own[fault.ports ^ 1] = True
        jobs = self._workload.during(spec.start, min(fault.end, elapsed))
        crossing = [each for each in jobs if (self._workload.used_by([each]) & own).any()]
        ports = fault.ports[:1] if isinstance(spec, scenario.Imbalance) else fault.ports
        ends = dict.fromkeys(end for port in ports.tolist() for end in (port, port ^ 1))
        symptoms = self._symptom_ports(fault, own, crossing)
        return {
            "kind": spec.kind,
            "harmless": spec.kind in HARMLESS,
            "cause_id": fault.cause_id,
            "expect": _expected(spec, hits_job=bool(crossing)),
            "right_kinds": list(map(str, _right_kinds(spec, self._fills_a_node(fault)))),
            "place": _place(spec),
            "start": self._time(spec.start),
            "end": self._time(fault.end if fault.end <= elapsed else None),
            "ports": [self._names[end].to_json() for end in ends],
            "faulty_ports": [self._names[port].to_json() for port in ports.tolist()],
            "symptom_ports": [self._names[port].to_json() for port in symptoms.tolist()],
            "jobs": [each.job.name for each in crossing],
            "first_uncorrected_at": self._time(fault.first_uncorrected),
            "settings": spec.model_dump(exclude={"kind", *scenario.FaultSpec.model_fields}),
        } | spec.model_dump(include={"name", "period", "active_for"})

    def _fills_a_node(self, fault: Fault) -> bool:
        """Return whether a shared fault takes most of a node's links."""
        if not fault.spec.shared_by:
            return False
        node = self._names[fault.ports[0]].node
        taken = sum(self._names[port].node == node for port in fault.ports.tolist())
        return taken > _NODE_DOWN_SHARE * sum(port.node == node for port in self._names)

    def _time(self, elapsed: float | None) -> str | None:
        return None if elapsed is None else iso_time(self._origin + elapsed)

    def _symptom_ports(self, fault: Fault, own: Bools, jobs: list[EmulatedJob]) -> Indices:
        """Return the ports of the other links that can wait, retry or time out because of it."""
        affected = self._workload.senders(own.astype(float), jobs) > 0
        if fault.tree:
            affected[fault.tree[0]] = True
        if fault.spec.kind == "all_to_all":
            affected |= self._workload.used_by([x for x in jobs if own[x.paths.adapters].any()])
        links = affected.reshape(-1, 2).any(1)
        return np.flatnonzero(links.repeat(2) & ~own)


def _expected(
    spec: scenario.AnyFault, hits_job: bool
) -> Literal["warning", "info", "at_most_one", "nothing"]:
    if spec.kind == "all_to_all" or (spec.kind == "reboot" and hits_job):
        return "at_most_one"
    if spec.kind in HARMLESS:
        return "nothing"
    return "info" if spec.kind in _MINOR else "warning"


def _right_kinds(spec: scenario.AnyFault, fills_a_node: bool) -> tuple[Kind, ...]:
    kinds = _RIGHT_KINDS.get(spec.kind, ())
    if isinstance(spec, scenario.Optics):
        return _RIGHT_OPTICS_KINDS.get(spec.cause, kinds)
    if spec.kind == "link_down" and spec.period:
        return (*kinds, Kind.FLAP)
    if spec.kind in ("link_down", "flap") and fills_a_node:  # It looks dead, or restarting.
        return (*kinds, Kind.NODE_DOWN)
    return kinds


def _place(spec: scenario.AnyFault) -> str:
    """Name the sort of thing that is at fault."""
    if spec.shared_by:
        return spec.shared_by
    if isinstance(spec, scenario.NodeOutageSpec):
        return "node" if spec.hosts == 1 else "hosts"
    if isinstance(spec, scenario.WarmRoom | scenario.Everywhere | scenario.LostSamples):
        return "fabric"
    if spec.kind == "all_to_all":
        return "job"
    if spec.links > 1:
        return "switch"
    return "adapter" if spec.kind in ("timeouts", "idle_rail") else "link"
