"""Says which links and hosts a fault should take out of service, and how to do that by hand."""

import re
import shlex
from collections.abc import Iterator, Sequence

from fabwatch.engine.step import Step
from fabwatch.model.actions import ActionVerb, ShellCommand, fabwatch_command
from fabwatch.model.finding import Finding, Severity
from fabwatch.model.wiring import NO_PEER, Wiring
from fabwatch.util.hostnames import ONE_HOST

_ONE_PART = ("link", "module", "cable")
_MAX_LEGS = 8
_PLANES_GBPS = 800  # An XDR cable is several ports, and ibportstate would disable only one.


def called_for(wiring: Wiring, findings: Sequence[Finding]) -> tuple[list[int], list[int]]:
    """Return the hosts to drain and the links to isolate. A wider fault is for a person."""
    warnings = [x for x in findings if x.severity is not Severity.INFO]
    parts = [part for x in warnings for part in x.members or (x,)]
    unfit = [port for x in parts if x.kind.traits.better_drained for port in x.ports]
    hosts = sorted({wiring.node_of.item(port) for port in unfit if wiring.on_host[port]})
    if not warnings or warnings[0].subject.type not in _ONE_PART:
        is_one_host = len(hosts) == 1 and all(map(wiring.reaches_host, unfit))
        return hosts if is_one_host else [], []
    harmful = (port for x in parts if x.kind.traits.better_disabled for port in x.ports)
    links = sorted({wiring.link_of.item(x) for x in harmful if wiring.peer[x] != NO_PEER})
    return (hosts, links) if len(hosts) + len(links) <= 2 * _MAX_LEGS else ([], [])


def switch_end(wiring: Wiring, link: int) -> int:
    """Return the end that is further from the hosts, which stays in reach without the link."""
    return min(wiring.ends(link), key=wiring.climb.item)


def shell_commands(step: Step, findings: Sequence[Finding]) -> Iterator[ShellCommand]:
    hosts, links = called_for(step.wiring, findings)
    for name in (step.wiring.nodes[x].name for x in hosts if not step.wiring.nodes[x].nameless):
        if ONE_HOST.fullmatch(name):  # Root on that host can set the name.
            commands = _draining(step.inputs.scheduler, name, findings[0].kind.traits.label)
            yield ShellCommand(ActionVerb.DRAIN, name, *map(shlex.join, commands))
    for port in (switch_end(step.wiring, link) for link in links):
        target, can_spare = str(step.wiring.ports[port]), _can_spare(step, port, findings)
        if target.isprintable() and not step.wiring.on_host[port] and can_spare is not False:
            verbs = ActionVerb.ISOLATE, ActionVerb.RESTORE
            own = [fabwatch_command(verb, target) for verb in verbs]
            # A device's own command passes no guard.
            native = list(map(shlex.join, _disabling(step, port))) if can_spare else None
            yield ShellCommand(ActionVerb.ISOLATE, target, *(native or own))


def _can_spare(step: Step, port: int, findings: Sequence[Finding]) -> bool | None:
    """Whether a link can go with no job aborted and nothing cut off. None if it is not assessed."""
    wiring, far = step.wiring, step.wiring.far.item(port)
    if port in step.readings.isolated:
        return None
    if 0 in (enabled := step.readings.latest("enabled")[[port, far]].tolist()):
        return bool(enabled[0] == 0)  # Someone has pasted it, and will need its undo.
    if not wiring.on_host[far]:
        verdicts = (x.caution.can_spare for x in findings if x.caution)
        return next((x for x in verdicts if x is not None), None)
    host, others = wiring.node_of.item(far), wiring.parallel(far)
    return bool(
        wiring.nodes[host].name in step.placement.drained
        and not any(x.ended > step.now for x in step.placement.traffic.on_host.get(host, ()))
        and step.readings.working_gbps[others[others != far]].any()
    )


def _draining(scheduler: str | None, host: str, fault: str) -> list[list[str]]:
    if scheduler == "kubernetes":
        return [["kubectl", verb, host] for verb in ("cordon", "uncordon")]
    update = ["scontrol", "update", f"NodeName={host}"]
    return [[*update, "State=DRAIN", f"Reason=fabric: {fault}"], [*update, "State=UNDRAIN"]]


def _disabling(step: Step, index: int) -> list[list[str]]:
    port, lid = step.wiring.ports[index], step.addresses.lids.item(index)
    if step.wiring.is_ethernet[index] and ONE_HOST.fullmatch(port.node):
        name = re.sub(r"([\\\]])", r"\\\1", port.port)
        path = f"/interfaces/interface[name={name}]/config/enabled"
        update = ["gnmic", "-a", port.node, "set", "--update-path", path, "--update-value"]
        return [[*update, value] for value in ("false", "true")]
    if port.guid and port.number and not step.readings.gbps[index] >= _PLANES_GBPS:
        address = [str(lid)] if lid else ["-G", f"{port.guid:#018x}"]
        # `enable` would bounce a link that is up already, and `on` does not.
        return [["ibportstate", *address, str(port.number), x] for x in ("disable", "on")]
    return []
