"""Says which links and hosts a fault should take out of service, and how to do that by hand."""

import re
import shlex
from collections.abc import Iterator, Sequence

from fabwatch.engine.step import Step
from fabwatch.model.actions import ActionVerb, ShellCommand, fabwatch_command
from fabwatch.model.finding import Finding, Severity
from fabwatch.model.wiring import NO_PEER, Wiring
from fabwatch.util.hostnames import ONE_HOST
from fabwatch.util.memoize import memoized

_ONE_PART = ("link", "module", "cable")
_MAX_LEGS = 8
_PLANES_GBPS = 800  # An XDR cable is several ports, and ibportstate would disable only one.


def called_for(wiring: Wiring, findings: Sequence[Finding]) -> tuple[list[int], list[int]]:
    """Return the hosts to drain and the links to isolate. A wider fault is for a person."""
    warnings = [x for x in findings if x.severity is not Severity.INFO]
    unfit, harmful = list[int](), list[int]()
    for warning in warnings:
        for part in warning.members or (warning,):
            unfit += part.ports if part.kind.traits.better_drained else ()
            harmful += part.ports if part.kind.traits.better_disabled else ()
    hosts = sorted({wiring.node_of.item(port) for port in unfit if wiring.on_host[port]})
    if not warnings or warnings[0].subject.type not in _ONE_PART:
        is_one_host = len(hosts) == 1 and all(map(wiring.reaches_host, unfit))
        return hosts if is_one_host else [], []
    links = sorted({wiring.link_of.item(x) for x in harmful if wiring.peer.item(x) != NO_PEER})
    return (hosts, links) if len(hosts) + len(links) <= 2 * _MAX_LEGS else ([], [])


@memoized
def switch_end(wiring: Wiring, link: int) -> int:
    """Return the end that is further from the hosts, which stays in reach without the link."""
    return min(wiring.ends(link), key=wiring.climb.item)


def shell_commands(
    step: Step, findings: Sequence[Finding], hosts: list[int], links: list[int]
) -> Iterator[ShellCommand]:
    """Yield the commands for the hosts and links that the findings have `called_for`."""
    wiring = step.wiring
    for host in hosts:
        yield from _drain(wiring, host, step.inputs.scheduler, findings[0].kind.traits.label)
    for link in links:
        port = switch_end(wiring, link)
        if (can_spare := _can_spare(step, port, findings)) is not False:
            lid, has_planes = (
                step.addresses.lids.item(port),
                step.readings.gbps.item(port) >= _PLANES_GBPS,
            )
            yield from _isolate(wiring, port, can_spare, lid, has_planes)


@memoized
def _drain(wiring: Wiring, host: int, scheduler: str | None, fault: str) -> list[ShellCommand]:
    node = wiring.nodes[host]
    if node.nameless or not ONE_HOST.fullmatch(node.name):  # Root on that host can set the name.
        return []
    commands = _draining(scheduler, node.name, fault)
    return [ShellCommand(ActionVerb.DRAIN, node.name, *map(shlex.join, commands))]


@memoized
def _isolate(
    wiring: Wiring, port: int, can_spare: bool | None, lid: int, has_planes: bool
) -> list[ShellCommand]:
    target = str(wiring.ports[port])
    if wiring.on_host[port] or not target.isprintable():
        return []
    own = [fabwatch_command(verb, target) for verb in (ActionVerb.ISOLATE, ActionVerb.RESTORE)]
    # A device's own command passes no guard.
    native = list(map(shlex.join, _disabling(wiring, port, lid, has_planes))) if can_spare else None
    return [ShellCommand(ActionVerb.ISOLATE, target, *(native or own))]


def _can_spare(step: Step, port: int, findings: Sequence[Finding]) -> bool | None:
    """Whether a link can go with no job aborted and nothing cut off. None if it is not assessed."""
    wiring, far = step.wiring, step.wiring.far.item(port)
    if port in step.readings.isolated:
        return None
    enabled = step.readings.latest("enabled")
    if enabled.item(port) == 0 or enabled.item(far) == 0:
        return bool(enabled.item(port) == 0)  # Someone has pasted it, and will need its undo.
    if not wiring.on_host[far]:
        for finding in findings:
            if finding.caution and finding.caution.can_spare is not None:
                return finding.caution.can_spare
        return None
    host = wiring.node_of.item(far)
    if wiring.nodes[host].name not in step.placement.drained:
        return False
    others = wiring.parallel(far)
    is_busy = any(x.ended > step.now for x in step.placement.traffic.on_host.get(host, ()))
    return not is_busy and bool(step.readings.working_gbps[others[others != far]].any())


def _draining(scheduler: str | None, host: str, fault: str) -> list[list[str]]:
    if scheduler == "kubernetes":
        return [["kubectl", verb, host] for verb in ("cordon", "uncordon")]
    update = ["scontrol", "update", f"NodeName={host}"]
    return [[*update, "State=DRAIN", f"Reason=fabric: {fault}"], [*update, "State=UNDRAIN"]]


def _disabling(wiring: Wiring, index: int, lid: int, has_planes: bool) -> list[list[str]]:
    port = wiring.ports[index]
    if wiring.is_ethernet[index] and ONE_HOST.fullmatch(port.node):
        name = re.sub(r"([\\\]])", r"\\\1", port.port)
        path = f"/interfaces/interface[name={name}]/config/enabled"
        update = ["gnmic", "-a", port.node, "set", "--update-path", path, "--update-value"]
        return [[*update, value] for value in ("false", "true")]
    if port.guid and port.number and not has_planes:
        address = [str(lid)] if lid else ["-G", f"{port.guid:#018x}"]
        # `enable` would bounce a link that is up already, and `on` does not.
        return [["ibportstate", *address, str(port.number), x] for x in ("disable", "on")]
    return []
