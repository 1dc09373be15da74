"""Fits a physical fault's cause and action to what the link is made of. Not all are cables."""

from dataclasses import replace

from fabwatch.engine.incidents.diagnosis import is_hardware_fault
from fabwatch.engine.step import Step
from fabwatch.model.finding import Finding, Kind, Severity
from fabwatch.model.topology import NO_DETAILS


def tailor_to_link_type(step: Step, finding: Finding) -> Finding:
    if not is_hardware_fault(finding):
        return finding
    if uncabled := _without_cable(step, finding.ports):
        cause, action = uncabled
        waits = finding.severity is Severity.INFO
        finding = replace(finding, cause=cause, action=finding.action if waits else action)
    if finding.kind in (Kind.FLAP, Kind.LINK_DOWN):
        for end in finding.ports:
            if reason := step.readings.inventory.details.get(end, NO_DETAILS).down_reason:
                said = f"{finding.cause} The last reason that {step.wiring.ports[end]} gave:"
                evidence = {**finding.evidence, "down_reason": reason}
                return replace(finding, cause=f"{said} {reason}.", evidence=evidence)
    return finding


def _without_cable(step: Step, ends: tuple[int, ...]) -> tuple[str, str] | None:
    wiring, port = step.wiring, step.wiring.ports[ends[0]]
    if chassis := wiring.chassis(ends[0]):
        one, other = (wiring.ports[end].node for end in wiring.ends(ends[0]))
        return (
            f"A board or the midplane of director {chassis}: this link is internal.",
            f"Reseat board {one}, then board {other}; if the fault stays, call the vendor.",
        )
    if not wiring.inside_host[ends[0]]:
        return None
    device = f"{port.port.rpartition('/')[0]} of {port.node}"
    if wiring.is_pcie(ends[0]):
        gpu = step.readings.inventory.details.get(ends[0], NO_DETAILS).gpu
        return (
            f"The PCIe link of {device}{f', which serves {gpu}' if gpu else ''}: a badly seated"
            " card, a riser, a retimer or a BIOS setting.",
            f"Power-cycle {port.node}; if the fault stays, reseat the card.",
        )
    return (
        f"An NVLink of {device}: the GPU, its board or its switch.",
        f"Reset {device}; if the fault stays, reseat its board or tray.",
    )
