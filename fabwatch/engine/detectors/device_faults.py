"""Reports the faults that only a log shows, such as hung firmware or a GPU off the bus.

No line says that such a fault is over. It lasts until the host restarts, the device is seen to
work again or someone repairs it.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from fabwatch.engine.ingest.counters import GAP_INTERVALS
from fabwatch.engine.ingest.logs.recent import Located
from fabwatch.engine.step import Detector, Step
from fabwatch.model.finding import Finding, Severity, Subject, TrafficEffect
from fabwatch.model.kinds import Kind
from fabwatch.model.log_line import LineType, Origin
from fabwatch.model.remedy import Remedy, Target, Verb, at_port
from fabwatch.model.rules import Rules
from fabwatch.model.state_codec import StateCodec
from fabwatch.util.arrays import Indices
from fabwatch.util.units import list_some


class _Row(NamedTuple):
    kind: Kind
    summary: str
    cause: str
    verbs: tuple[Verb, ...]
    aborts: bool = False  # A job that uses the device cannot go on.


# A host's first row here leads, since it can cause those below it.
# fmt: off
_FAULTS = {
    LineType.ADAPTER_HOT: _Row(
        Kind.DEVICE_FAULT, "Adapter {} of {} is too hot",
        "Too little air reaches the adapter. Its firmware stops if it stays this hot.",
        (Verb.CHECK_ADAPTER_COOLING, Verb.REPLACE_CARD)),
    LineType.FIRMWARE_HUNG: _Row(
        Kind.DEVICE_FAULT, "The firmware of adapter {} of {} has hung",
        "The adapter, and not its cable: its firmware stopped answering the driver.",
        (Verb.POWER_CYCLE, Verb.CHECK_ADAPTER, Verb.REPLACE_CARD), aborts=True),
    LineType.GPU_LOST: _Row(
        Kind.DEVICE_FAULT, "GPU {} of {} has fallen off the bus",
        "The GPU, its power or its PCIe link. Any NVLink errors that follow are its effects.",
        (Verb.POWER_CYCLE, Verb.RESEAT_TRAY), aborts=True),
    LineType.NVLINK_FATAL: _Row(
        Kind.DEVICE_FAULT, "An NVLink of {} on {} had a fatal error",
        "The link, or the GPU or switch at either end. It needs a reset before it works again.",
        (Verb.RESET_GPUS, Verb.RESEAT_TRAY), aborts=True),
    LineType.MODULE_HOT: _Row(
        Kind.OPTICS, "The module of {} on {} is too hot",
        "The module is overheating, and its adapter may have switched it off.",
        (Verb.CHECK_COOLING, Verb.REPLACE_MODULE)),
    LineType.FLAP_PROTECTION: _Row(
        Kind.FLAP, "{} flapped, and its switch keeps it down",
        "A marginal cable, connector or module.",
        (Verb.RESEAT_CABLE, Verb.REPLACE_CABLE)),
}
# fmt: on
OF_GPUS = LineType.GPU_LOST, LineType.NVLINK_FATAL
_ORDER = list(_FAULTS)


@dataclass(slots=True)
class _Fault:
    type: LineType
    node: str
    ports: tuple[int, ...]
    began: float
    last: float
    show_from: float
    uptime: float | None
    reason: str | None


class DeviceFaultDetector(Detector):
    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._faults: dict[tuple[LineType, int], _Fault] = {}

    def sync_state(self, codec: StateCodec) -> None:
        self._faults = codec.pairs("faults", tuple[LineType, int], _Fault, self._faults)

    def erase(self, ports: Indices) -> None:
        gone = set(ports.tolist())
        self._faults = {x: y for x, y in self._faults.items() if gone.isdisjoint(y.ports)}

    def update(self, step: Step) -> Iterator[Finding]:
        self.erase(step.renewed)
        for each in (x for x in step.lines.new if x.line.origin is not Origin.JOB):
            self._drop(partial(_is_ended_by, each))
            if each.line.type in _FAULTS and each.ports:
                self._add(step, each)
        self._drop(partial(self._is_over, step))
        if not self._faults:
            return
        by_subject: dict[tuple[Subject, Kind], list[_Fault]] = {}
        for fault in sorted(self._faults.values(), key=lambda x: (_ORDER.index(x.type), x.began)):
            if step.now >= fault.show_from and not step.rules.ignores(fault.ports):
                kind, port = _FAULTS[fault.type].kind, fault.ports[0]
                is_link = kind is not Kind.DEVICE_FAULT and not step.wiring.inside_host[port]
                is_link &= step.readings.seen_since(port, -math.inf)
                subject = step.subject(port) if is_link else _part(fault)
                by_subject.setdefault((subject, kind), []).append(fault)
        warned = {(x.subject, x.kind) for x in step.findings if x.severity is not Severity.INFO}
        found = [_finding(step, x[0], y) for x, y in by_subject.items() if x not in warned]
        yield from self._joined(found)

    def _drop(self, is_over: Callable[[_Fault], bool]) -> None:
        self._faults = {key: x for key, x in self._faults.items() if not is_over(x)}

    def _add(self, step: Step, each: Located) -> None:
        line, last = each.line, each.last_time
        if fault := self._faults.get(key := (line.type, min(each.ports))):
            fault.last, fault.reason = max(fault.last, last), fault.reason or line.reason
            return
        # An old line waits for readings, which may show that the device has recovered since.
        wait = GAP_INTERVALS * step.interval * (step.now - last > self._rules.logs.hold)
        times = each.time, last, step.now + wait
        self._faults[key] = _Fault(
            line.type, each.node, each.ports, *times, line.uptime, line.reason
        )

    def _is_over(self, step: Step, fault: _Fault) -> bool:
        readings, ports = step.readings, np.array(fault.ports)
        if step.now - max(fault.last, fault.show_from) >= self._rules.incident.forget_after:
            return True
        ends = np.union1d(ports, step.wiring.far[ports])
        up_at = step.down_log.state.up_at[ends].max()
        if fault.type is LineType.FLAP_PROTECTION:
            return bool(up_at > fault.last + self._rules.logs.max_skew)
        outage = step.down_log.restarts.outages.get(fault.node)
        if outage and outage.restarted and not outage.is_down and outage.down_until > fault.last:
            return True
        # Counters may go on for a while after the line, and a driver restarts firmware by itself.
        if up_at < fault.last + self._rules.logs.hold or not readings.working_gbps[ports].all():
            return False
        has_worked = readings.receiving[ports] | (readings.reset_by[ports] > fault.last)
        return not _FAULTS[fault.type].aborts or bool(has_worked.any())

    def _joined(self, findings: list[Finding]) -> Iterator[Finding]:
        """Make one finding of the same fault on many hosts at once, as when a switch tray fails."""
        rule, groups = self._rules.shared, list[list[Finding]]()
        for finding in sorted(findings, key=lambda x: (x.evidence["fault"], x.began_at, x.subject)):
            last = groups[-1][-1] if groups and finding.kind is Kind.DEVICE_FAULT else None
            is_alike = last and last.evidence["fault"] == finding.evidence["fault"]
            if last and is_alike and finding.began_at - last.began_at <= rule.together:
                groups[-1].append(finding)
            else:
                groups.append([finding])
        for group in groups:
            yield from [_shared(group)] if len(group) >= rule.links else group


def _is_ended_by(later: Located, fault: _Fault) -> bool:
    """Whether a line shows that the host has restarted, or that the link or module is back."""
    line = later.line
    if later.node != fault.node or later.time <= fault.last:
        return False
    if line.type in (LineType.BOOTED, LineType.NODE_REBOOTED):
        return True
    if line.uptime is not None and fault.uptime is not None and line.origin is Origin.KERNEL:
        return line.uptime < min(fault.uptime, later.time - fault.last)
    is_own = not set(fault.ports).isdisjoint(later.ports)
    return is_own and (fault.type, line.type) == (LineType.FLAP_PROTECTION, LineType.LINK_UP)


def _part(fault: _Fault) -> Subject:
    return Subject("node", f"{fault.node} {'GPUs' if fault.type in OF_GPUS else 'adapters'}")


def _device(step: Step, fault: _Fault) -> str:
    if fault.type is LineType.FLAP_PROTECTION:
        return step.wiring.link_name(fault.ports[0])
    return step.wiring.ports[fault.ports[0]].port.partition("/")[0]


def _finding(step: Step, subject: Subject, faults: list[_Fault]) -> Finding:
    wiring, lead, row = step.wiring, faults[0], _FAULTS[faults[0].type]
    devices: dict[LineType, dict[str, None]] = {}
    for fault in faults:
        devices.setdefault(fault.type, {})[_device(step, fault)] = None
    if LineType.GPU_LOST in devices:
        devices.pop(LineType.NVLINK_FATAL, None)
    links = tuple(dict.fromkeys(wiring.link_of.item(x) for each in faults for x in each.ports))
    failed_at = min((x.began for x in faults if _FAULTS[x.type].aborts), default=None)
    evidence = {"fault": lead.type, "state": "logged", "reason": lead.reason}
    return Finding(
        kind=row.kind,
        severity=Severity.WARNING,
        subject=subject,
        ports=tuple(dict.fromkeys(end for link in links for end in wiring.ends(link))),
        began_at=min(x.began for x in faults),
        summary=". ".join(
            _FAULTS[x].summary.format(list_some(list(y)), lead.node) for x, y in devices.items()
        ),
        cause=row.cause,
        remedies=at_port(wiring, lead.ports[0], *row.verbs),
        evidence={name: x for name, x in evidence.items() if x},
        harm=TrafficEffect(links, since=failed_at, down=failed_at is not None),
        last_seen_at=max(max(x.last, x.show_from) for x in faults),
        is_dated=True,
    )


def _shared(members: list[Finding]) -> Finding:
    first, hosts = members[0], [str(x.subject.name).rpartition(" ")[0] for x in members]
    name = f"{hosts[0]} and others"
    is_heat = first.evidence["fault"] is LineType.ADAPTER_HOT
    verb = Verb.CHECK_ROOM_COOLING if is_heat else Verb.CHECK_WHAT_HOSTS_SHARE
    return replace(
        first,
        subject=Subject("nodes", name),
        ports=tuple(port for each in members for port in each.ports),
        summary=f"{first.summary}, and {len(hosts) - 1:,} other hosts have the same fault",
        cause="They failed together, so the cause is likely to be something that they share.",
        remedies=(Remedy(verb, Target("nodes", name, list_some(hosts))),),
        evidence={**first.evidence, "hosts": len(hosts)},
        harm=None,
        members=tuple(members),
        last_seen_at=max(each.last_seen_at or 0 for each in members),
    )
