"""Fits a physical fault's cause and remedies to links with no cable: PCIe, NVLink, midplanes."""

from dataclasses import replace

from fabwatch.engine.incidents.diagnosis import is_hardware_fault
from fabwatch.engine.step import Step
from fabwatch.model.finding import Finding, Severity
from fabwatch.model.remedy import Remedies, Remedy, Verb, at_port, port_target
from fabwatch.model.topology import NO_DETAILS


def tailor_to_link_type(step: Step, finding: Finding) -> Finding:
    if not is_hardware_fault(finding):
        return finding
    if uncabled := _without_cable(step, finding.ports):
        cause, remedies = uncabled
        waits = finding.severity is Severity.INFO
        finding = replace(finding, cause=cause, remedies=finding.remedies if waits else remedies)
    if finding.kind.traits.drops_link:
        for end in finding.ports:
            if reason := step.readings.inventory.details.get(end, NO_DETAILS).down_reason:
                said = f"{finding.cause} The last reason that {step.wiring.ports[end]} gave:"
                evidence = {**finding.evidence, "down_reason": reason}
                return replace(finding, cause=f"{said} {reason}.", evidence=evidence)
    return finding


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
    if not wiring.inside_host[ends[0]]:
        return None
    device = f"{port.port.rpartition('/')[0]} of {port.node}"
    if wiring.is_pcie(ends[0]):
        gpu = step.readings.inventory.details.get(ends[0], NO_DETAILS).gpu
        return (
            f"The PCIe link of {device}{f', which serves {gpu}' if gpu else ''}: a badly seated"
            " card, a riser, a retimer or a BIOS setting.",
            at_port(wiring, ends[0], Verb.POWER_CYCLE, Verb.RESEAT_CARD),
        )
    return (
        f"An NVLink of {device}: the GPU, its board or its switch.",
        at_port(wiring, ends[0], Verb.RESET_GPU, Verb.RESEAT_TRAY),
    )
