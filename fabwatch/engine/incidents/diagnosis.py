"""Names the cause of a physical fault, the end at which to act, and the remedies to try.

The optical signatures follow the CorrOpt study (Zhuo et al., SIGCOMM 2017).
"""

import math
from collections.abc import Callable, Iterator
from enum import StrEnum
from itertools import compress
from typing import NamedTuple

import numpy as np

from fabwatch.engine.detectors.optics import HEAT, heat_limit
from fabwatch.engine.incidents.shared_parts import IN_MODULE, is_switch, is_wide, shared_target
from fabwatch.engine.ingest.optical_levels import BIAS, RX, TX
from fabwatch.engine.step import Step
from fabwatch.model.finding import Finding, Severity, Subject
from fabwatch.model.kinds import Kind
from fabwatch.model.remedy import Remedies, Remedy, Verb, at_port, port_target
from fabwatch.model.rules.links import OpticsRule
from fabwatch.model.topology import NO_DETAILS, Circuit, Medium, PortType
from fabwatch.model.wiring import Wiring
from fabwatch.util.memoize import memoized
from fabwatch.util.records import replace
from fabwatch.util.units import rounded

_DEAD_DB = 15  # No fade is this deep on a lane that still works.


class Cause(StrEnum):
    OVERHEATING = "overheating"
    DEAD_LANE = "dead_lane"
    FAILING_LASER = "failing_laser"
    DAMAGED_FIBRE = "damaged_fibre"
    DIRTY_CONNECTOR = "dirty_connector"
    LOOSE_MODULE = "loose_module"


_EXPLANATIONS: dict[Cause, tuple[str, tuple[Verb, ...]]] = {
    Cause.OVERHEATING: (
        "The module at {end} is overheating.",
        (Verb.CHECK_COOLING, Verb.REPLACE_MODULE),
    ),
    Cause.DEAD_LANE: (
        "Dead lane: one laser at {end} has gone dark while the others work.",
        (Verb.REPLACE_MODULE, Verb.MOVE_TO_SPARE_PORT),
    ),
    Cause.FAILING_LASER: (
        "Failing laser: the sending module, at {end}, gives less light or needs more current.",
        (Verb.REPLACE_MODULE,),
    ),
    Cause.DAMAGED_FIBRE: (
        "Damaged fibre: the lasers are fine, but light is lost in both directions or cut off.",
        (Verb.CHECK_FOR_BEND, Verb.REPLACE_CABLE),
    ),
    Cause.DIRTY_CONNECTOR: (
        "Dirty connector: light is lost only on its way into {end}.",
        (Verb.CLEAN_CONNECTORS,),
    ),
    Cause.LOOSE_MODULE: (
        "Loose or bad module: the light is normal in both directions.",
        (Verb.RESEAT_MODULES, Verb.REPLACE_MODULES),
    ),
}

_OF_THE_PATH = None, Cause.DAMAGED_FIBRE, Cause.DIRTY_CONNECTOR
_SPARE, _MODULES = Remedy(Verb.MOVE_TO_SPARE_PORT), Remedy(Verb.REPLACE_MODULES)
_LINE = Verb.CHECK_LINE, Verb.CLEAN_AND_CHECK_MODULE

# By diagnosis or by hardware: the remedies to try, in order, after each failed repair.
_STEPS: dict[str | None, Remedies] = {
    Cause.DIRTY_CONNECTOR: (
        Remedy(Verb.REPLACE_CABLE, detail=": an end face may be scratched"),
        _MODULES,
        _SPARE,
    ),
    Cause.DAMAGED_FIBRE: (
        Remedy(Verb.REPLACE_CABLE, detail=", by another route and past any patch panel"),
        _MODULES,
    ),
    Cause.FAILING_LASER: (_SPARE,),
    Cause.DEAD_LANE: (_SPARE,),
    Cause.OVERHEATING: (Remedy(Verb.REPLACE_MODULE), _SPARE),
    "shared_component": (Remedy(Verb.REPLACE_SHARED_PART),),
    "rack": (Remedy(Verb.REPLACE_EACH_CABLE),),
    "optical_line": (_MODULES,),
    "chassis": (),
    "pcie": (Remedy(Verb.RESEAT_CARD), Remedy(Verb.REPLACE_CARD)),
    "nvlink": (Remedy(Verb.RESEAT_TRAY),),
    None: (Remedy(Verb.REPLACE_CABLE_AND_MODULES), _SPARE),
}


class _End(NamedTuple):
    """One end of a link, with its worst lanes' changes in decibels. NaN is unknown."""

    port: int
    far: int
    is_hot: bool
    sent: float
    bias: float
    received: float
    far_sent: float
    path_loss: float  # On the way in.


def diagnose(step: Step, is_apart_from_heat: Callable[[Subject], bool]) -> Iterator[Finding]:
    """Yield the step's findings, with a better cause and remedies for each hardware fault."""
    is_hardware = list(map(is_hardware_fault, step.findings))
    faults = compress(step.findings, is_hardware)
    ends = _ends(step, [x for y in faults if y.severity is not Severity.INFO for x in y.ports])
    is_any_hot = any(end.is_hot for end in ends.values())
    for finding, is_diagnosed in zip(step.findings, is_hardware, strict=True):
        if is_diagnosed:
            if ends and finding.severity is not Severity.INFO:
                may_be_heat = is_any_hot and (
                    HEAT in finding.evidence or not is_apart_from_heat(finding.subject)
                )
                finding = _explain(step, finding, [ends[x] for x in finding.ports], may_be_heat)
            if not _has_plain_cable(step.wiring, finding.ports[0]):
                finding = _tailor_to_link(step, finding)
            if finding.kind.traits.drops_link:
                finding = _with_down_reason(step, finding)
        yield finding


def is_hardware_fault(finding: Finding) -> bool:
    """Whether a cable or module is to be diagnosed. Init, a missing device or a log rule it out."""
    is_known = finding.evidence.get("state") in ("init", "missing", "logged")
    return finding.kind.traits.physical and not is_known


def _ends(step: Step, listed: list[int]) -> dict[int, _End]:
    """Read these ports' optics all at once. The result is empty if no source reads any."""
    has_heat = HEAT in step.readings.gauges
    if not (listed and (has_heat or step.light.levels)):
        return {}
    ports, worst = np.array(listed), step.light.worst
    far, hot = step.wiring.far[ports], step.readings.latest(HEAT)[ports] > heat_limit(step, ports)
    own = (worst(value, ports) for value in (TX, BIAS, RX))
    ends = {}
    for port, peer, is_hot, sent, bias, received, far_sent in zip(
        listed, far.tolist(), hot.tolist(), *own, worst(TX, far), strict=True
    ):
        far_sent = math.nan if peer == port else far_sent
        loss = (0 if math.isnan(far_sent) else far_sent) - received
        ends[port] = _End(port, peer, is_hot, sent, bias, received, far_sent, loss)
    return ends


def _explain(step: Step, finding: Finding, ends: list[_End], may_be_heat: bool) -> Finding:
    """Give a warning the cause and remedies that both ends' optics point to, if any."""
    wiring, suspect, light = step.wiring, ends[0].port, {}
    for end in ends:
        name = str(wiring.ports[end.port])
        light[name] = {"tx_change_db": rounded(end.sent), "rx_change_db": rounded(end.received)}
        if name == finding.evidence.get("receiver"):
            suspect = end.port
    if not (verdict := _verdict(step.rules.of(suspect).optics, ends, suspect, may_be_heat)):
        return finding
    cause, port = verdict
    # A link that is down keeps its last light reading, which says nothing of a pulled cable.
    if not finding.kind.traits.may_be_loose and cause is Cause.LOOSE_MODULE:
        return finding
    act_at, reason, remedies = _explanation(wiring, cause, port)
    if cause is Cause.DIRTY_CONNECTOR and math.isnan(ends[finding.ports.index(port)].far_sent):
        reason += " The far laser is not measured, and could be fading instead."
    evidence = {**finding.evidence, "diagnosis": cause, "act_at": act_at, "light": light}
    return replace(finding, cause=reason, remedies=remedies, evidence=evidence)


@memoized
def _explanation(wiring: Wiring, cause: Cause, end: int) -> tuple[str, str, Remedies]:
    (reason, verbs), name = _EXPLANATIONS[cause], str(wiring.ports[end])
    return name, reason.format(end=name), at_port(wiring, end, *verbs)


def _verdict(
    rule: OpticsRule, ends: list[_End], suspect: int, may_be_heat: bool
) -> tuple[Cause, int] | None:
    for end in ends if may_be_heat else ():
        if end.is_hot:
            return Cause.OVERHEATING, end.port
    for end in ends:
        if end.sent <= -_DEAD_DB:
            return Cause.DEAD_LANE, end.port
    lossy, is_measured = [], True
    for end in ends:
        if end.far_sent <= -rule.changed_db and not end.path_loss > -end.far_sent:
            return Cause.FAILING_LASER, end.far
        if end.path_loss >= rule.changed_db:
            lossy.append(end)
        is_measured = is_measured and not math.isnan(end.received)
    if lossy:
        lossy.sort(key=lambda each: -each.path_loss)
        both_ways = len(lossy) == 2 and lossy[1].path_loss >= lossy[0].path_loss / 3
        broken = both_ways or lossy[0].path_loss >= _DEAD_DB
        return Cause.DAMAGED_FIBRE if broken else Cause.DIRTY_CONNECTOR, lossy[0].port
    for end in ends:
        if end.sent <= -rule.fade_db or 10 ** (end.bias / 10) > 1 + rule.bias_rise:
            return Cause.FAILING_LASER, end.port
    return (Cause.LOOSE_MODULE, suspect) if is_measured else None


@memoized
def _has_plain_cable(wiring: Wiring, port: int) -> bool:
    """Whether a link is of none of the kinds that `_tailor_to_link` knows."""
    is_uncabled = wiring.chassis(port) or wiring.is_pcie(port) or _is_gpu_link(wiring, port)
    return not (is_uncabled or wiring.has_medium[Medium.COHERENT][port] or wiring.circuit(port))


def _tailor_to_link(step: Step, finding: Finding) -> Finding:
    """Fit a finding to a link that has no cable, is long-haul, or passes a circuit switch."""
    if uncabled := _without_cable(step, finding.ports):
        cause, remedies = uncabled
        waits = finding.severity is Severity.INFO
        finding = replace(finding, cause=cause, remedies=finding.remedies if waits else remedies)
    elif _may_be_the_line(step.wiring, finding):
        finding = replace(
            finding,
            cause="Noise or loss on the long-haul line: an amplifier, a filter or a span of fibre.",
            remedies=at_port(step.wiring, _suspect(step.wiring, finding), *_LINE),
            evidence={**finding.evidence, "diagnosis": "optical_line"},
        )
    if circuit := step.wiring.circuit(finding.ports[0]):
        finding = _through_circuit(step, finding, circuit)
    return finding


def _with_down_reason(step: Step, finding: Finding) -> Finding:
    for end in finding.ports:
        if reason := step.readings.inventory.details.get(end, NO_DETAILS).down_reason:
            said = f"{finding.cause} The last reason that {step.wiring.ports[end]} gave:"
            evidence = {**finding.evidence, "down_reason": reason}
            return replace(finding, cause=f"{said} {reason}.", evidence=evidence)
    return finding


def _through_circuit(step: Step, finding: Finding, circuit: Circuit) -> Finding:
    """Name a link's cross-connect. Check it first, unless a module is known to be at fault."""
    remedies = finding.remedies
    if finding.severity is not Severity.INFO and finding.evidence.get("diagnosis") in _OF_THE_PATH:
        target = port_target(step.wiring, finding.ports[0])
        remedies = Remedy(Verb.CHECK_CIRCUIT, target, str(circuit)), *remedies
    return replace(
        finding,
        cause=f"{finding.cause} Its light passes through {circuit}.",
        remedies=remedies,
        evidence={**finding.evidence, "circuit": str(circuit)},
    )


def _may_be_the_line(wiring: Wiring, finding: Finding) -> bool:
    """Whether a coherent link has a fault of its signal that no module's own readings explain."""
    return bool(
        wiring.has_medium[Medium.COHERENT][finding.ports[0]]
        and finding.severity is not Severity.INFO
        and finding.kind is not Kind.DEGRADED
        and finding.evidence.get("diagnosis") not in IN_MODULE
        and finding.evidence.keys().isdisjoint((HEAT, TX))
    )


def _suspect(wiring: Wiring, finding: Finding) -> int:
    named = finding.evidence.get("receiver") or finding.evidence.get("port")
    return next((x for x in finding.ports if str(wiring.ports[x]) == named), finding.ports[0])


def _without_cable(step: Step, ends: tuple[int, ...]) -> tuple[str, Remedies] | None:
    wiring, port = step.wiring, step.wiring.ports[ends[0]]
    if chassis := wiring.chassis(ends[0]):
        near, far = wiring.ends(ends[0])
        target = port_target(wiring, near)
        return (
            f"A board or the midplane of director {chassis}: this link is internal.",
            (
                Remedy(Verb.RESEAT_BOARDS, target, wiring.ports[far].node),
                Remedy(Verb.CALL_VENDOR, target),
            ),
        )
    device = f"{port.port.rpartition('/')[0]} of {port.node}"
    if wiring.is_pcie(ends[0]) and wiring.inside_host[ends[0]]:
        gpu = step.readings.inventory.details.get(ends[0], NO_DETAILS).gpu
        return (
            f"The PCIe link of {device}{f', which serves {gpu}' if gpu else ''}: a badly seated"
            " card, a riser, a retimer or a BIOS setting.",
            at_port(wiring, ends[0], Verb.POWER_CYCLE, Verb.RESEAT_CARD),
        )
    if not _is_gpu_link(wiring, ends[0]):
        return None
    if not wiring.on_host[near := wiring.ends(ends[0])[0]]:
        return (
            f"A scale-up link of switch {port.node}: the GPU at its far end, either tray, or the"
            " cable cartridge between them.",
            at_port(wiring, near, Verb.RESET_FAR_GPU, Verb.RESEAT_TRAYS),
        )
    port = wiring.ports[near]
    return (
        f"A scale-up link of {port.port.rpartition('/')[0]} of {port.node}: the GPU, its board or"
        " its switch.",
        at_port(wiring, near, Verb.RESET_GPU, Verb.RESEAT_TRAY),
    )


def _is_gpu_link(wiring: Wiring, port: int) -> bool:
    """Whether it runs over a board or a backplane, from a GPU. A few NVLinks have modules."""
    has_type = any(wiring.ports[end].type is PortType.NVLINK for end in wiring.ends(port))
    return has_type and not wiring.has_medium[Medium.OPTICAL][port]


def next_step(wiring: Wiring, finding: Finding, failures: int) -> Remedy:
    """Return the remedy for a physical fault that has outlasted `failures` repairs."""
    evidence = finding.evidence
    named = evidence.get("act_at") or evidence.get("receiver")
    end = next((x for x in finding.ports if str(wiring.ports[x]) == named), finding.ports[0])
    case = evidence.get("diagnosis")
    if "shared" not in evidence and wiring.chassis(end):
        case = "chassis"
    elif is_wide(finding.subject) and "shared" in evidence and not is_switch(finding.subject):
        case = "rack"
    elif wiring.inside_host[end] or _is_gpu_link(wiring, end):
        case = "pcie" if wiring.is_pcie(end) else "nvlink"
    steps = (*_STEPS.get(case, _STEPS[None]), Remedy(Verb.CALL_VENDOR))
    is_shared = case in ("shared_component", "rack") and finding.subject.type != "link"
    target = shared_target(finding.subject) if is_shared else port_target(wiring, end)
    return steps[min(failures, len(steps)) - 1]._replace(target=target)
