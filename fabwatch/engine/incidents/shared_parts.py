"""The parts that several faults can share, and the finding that stands for a group of faults."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple, cast

import numpy as np

from fabwatch.engine.incidents.switch_trays import link_number, tray_of, tray_place
from fabwatch.engine.step import Step
from fabwatch.model.finding import Finding, Severity, Subject
from fabwatch.model.kinds import Kind
from fabwatch.model.remedy import Remedy, Target, TargetType, Verb, at_port
from fabwatch.model.topology import NO_DETAILS
from fabwatch.model.wiring import NO_PEER, Wiring
from fabwatch.util.records import replace
from fabwatch.util.units import list_some

MAX_BREAKOUT = 8  # A label or serial on more ports than this is a placeholder.
FABRIC, ROOM = Subject("fabric", "outage"), Subject("room", "cooling")
UNREAD_ROOM = Subject("room", "signal")  # Where no source reads temperatures, only BER shows heat.
# Each group of these is named after its first member. No cabling says where the ports lead.
NODES, PORTS = Subject("nodes", ""), Subject("ports", "")
_CAGE, _EXAMPLE = "of ports ", ". For one, "
IN_MODULE = "overheating", "dead_lane", "failing_laser"  # No fibre, line or mirror causes these.
_AT_BOTH_ENDS = Kind.LINK_DOWN, Kind.FLAP, Kind.DEGRADED, Kind.RETRAINING


class _Row(NamedTuple):
    place: str
    suspect: str
    verbs: tuple[Verb, ...]


# By the type of a group's subject, narrowest first.
_PARTS = {
    "module": _Row("module {name}", "{place}", (Verb.RESEAT_TWIN_MODULE, Verb.REPLACE_TWIN_MODULE)),
    "cable": _Row(
        "cable {name}",
        "the breakout cable or its module",
        (Verb.RESEAT_BREAKOUT, Verb.REPLACE_CABLE),
    ),
    "board": _Row("board {name}", "{place}", (Verb.CHECK_BOARD,)),
    "node": _Row(
        "{name}",
        "a shared module, board, fan or power supply of {place}",
        (Verb.CHECK_SHARED_PARTS,),
    ),
    "ports": _Row(
        "{name}", "one cable between them, or one part at their far ends", (Verb.CHECK_FAR_ENDS,)
    ),
    "switch_tray": _Row("the switch tray", "{place}", (Verb.CHECK_SWITCH_TRAY,)),
    "circuit_switch": _Row(
        "circuit switch {name}", "{place}, which their light passes", (Verb.CHECK_CIRCUIT_SWITCH,)
    ),
    "rack": _Row("rack {name}", "the power, cooling or cable tray of {place}", (Verb.CHECK_RACK,)),
    "room": _Row("the room", "the cooling of {place}", (Verb.CHECK_ROOM_COOLING,)),
    "job": _Row("job {name}", "a peer or a path that {place} needs", (Verb.CHECK_JOB_TRAFFIC,)),
    "nodes": _Row("{name}", "their power, or a restart of them all", (Verb.CHECK_SHARED_POWER,)),
    "fabric": _Row("the fabric", "power, or a change to many switches", (Verb.CHECK_FABRIC,)),
}
_WIDTHS = {name: width for width, name in enumerate(_PARTS)}


def width(subject: Subject) -> int:
    """Rank a subject by how much of the fabric it covers. A link is the narrowest."""
    return _WIDTHS.get(subject.type, -1)


def is_wide(subject: Subject) -> bool:
    """Whether it covers more than one node."""
    return width(subject) > _WIDTHS["node"]


def is_switch(subject: Subject) -> bool:
    """Whether it is one part to repair, although its links are on many nodes."""
    return subject.type in ("switch_tray", "circuit_switch")


def shared_parts(step: Step, finding: Finding) -> Iterator[Subject]:
    """Yield the parts whose failure could cause a finding."""
    wiring, (scope, name), traits = step.wiring, finding.subject, finding.kind.traits
    if isinstance(name, int):
        nodes = {wiring.nodes[wiring.node_of.item(end)] for end in finding.ports}
        yield from (Subject("node", x) for x in sorted(node.name for node in nodes))
        if finding.kind is Kind.RETRANSMITS:
            jobs = step.placement.traffic.crossing(name)
            yield from (Subject("job", x.job.name) for x in jobs if not x.assumed)
        if not traits.physical:
            return
        if "rise_decades" in finding.evidence:
            celsius = step.readings.latest("temperature_celsius")
            yield from [UNREAD_ROOM] * all(math.isnan(celsius[end]) for end in finding.ports)
        # Hosts' logs date their downs so closely that even one each points to their switch.
        is_logged = step.readings.logged[name] and wiring.on_host[name] and len(finding.ports) == 1
        if finding.kind in _AT_BOTH_ENDS and (is_logged or _is_uncabled_warning(step, finding)):
            yield PORTS
        if (cable := wiring.cables.get(name)) and cable.cable:
            yield Subject("cable", cable.cable)
        if link_number(wiring, finding.ports[0]) is not None:
            yield tray_of(step, finding.ports[0])
        if (circuit := wiring.circuit(name)) and finding.evidence.get("diagnosis") not in IN_MODULE:
            yield Subject("circuit_switch", circuit.switch)
        for end in finding.ports:
            module = module_of(step, end)
            if not module and traits.drops_link and finding.severity is not Severity.INFO:
                module = None if _may_be_power(step, finding) else _cage_of(wiring, end)
            yield from filter(None, (module, _board_of(wiring, end)))
    elif scope == "node" and name in wiring.node_index:
        nodes = {wiring.nodes[wiring.node_index[name]]}
    else:
        return
    yield from (Subject("rack", rack) for rack in sorted({x.rack for x in nodes if x.rack}))
    yield FABRIC
    if _may_be_power(step, finding):
        yield NODES


def module_of(step: Step, port: int) -> Subject | None:
    module = step.readings.inventory.details.get(port, NO_DETAILS).module
    if module and module.has_serial:
        return Subject("module", f"{module.serial} in {step.wiring.ports[port].node}")
    return None


def _cage_of(wiring: Wiring, port: int) -> Subject | None:
    """With no serial, go by the port's number: a twin-port cage has ports 1 and 2, and so on."""
    node, name = wiring.ports[port][:2]
    if wiring.on_host[port] or not name.isdecimal():
        return None
    second = int(name) + int(name) % 2
    return Subject("module", f"{_CAGE}{second - 1} and {second} in {node}")


def _board_of(wiring: Wiring, port: int) -> Subject | None:
    """A modular switch names its ports after their line card, as in `Ethernet3/12/1`."""
    slot, slash, _ = wiring.ports[port].port.partition("/")
    is_slot = slash and not wiring.on_host[port]
    return Subject("board", f"{slot} of {wiring.ports[port].node}") if is_slot else None


def is_guessed(part: Subject) -> bool:
    """Whether no serial or cabling says that its links share anything."""
    return part == PORTS or (part.type == "module" and str(part.name).startswith(_CAGE))


def is_real(step: Step, part: Subject, member: Finding) -> bool:
    """Check by its size that a label or serial is no placeholder, and a slot no cage or unit."""
    if part.type == "cable":
        return step.wiring.links_by_label[str(part.name)] <= MAX_BREAKOUT
    if part.type not in ("module", "board") or is_guessed(part):
        return True
    wiring = step.wiring

    def has(port: int) -> bool:
        return part in (module_of(step, port), _board_of(wiring, port))

    ports = wiring.ports_of(wiring.node_of[next(filter(has, member.ports))]).tolist()
    size = sum(map(has, ports))
    return size <= MAX_BREAKOUT if part.type == "module" else MAX_BREAKOUT < size < len(ports)


def _is_uncabled_warning(step: Step, finding: Finding) -> bool:
    wiring, port = step.wiring, finding.ports[0]
    return bool(
        wiring.peer[port] == NO_PEER
        and not (wiring.inside_host[port] or step.readings.final[port])
        and finding.severity is not Severity.INFO
        and (finding.kind is not Kind.LINK_DOWN or step.down_log.state.up_at[port] > -math.inf)
    )


def _may_be_power(step: Step, finding: Finding) -> bool:
    """Whether a node was seen to go away, or a link was that is all that we know of its node."""
    wiring, port = step.wiring, finding.ports[0]
    if finding.kind is Kind.LINK_DOWN:
        if wiring.on_host[port]:
            ports = wiring.ports_of(wiring.node_of[port])
            if wiring.inside_host[port] or (~wiring.inside_host[ports]).sum() > 1:
                return False
        elif wiring.peer[port] != NO_PEER:
            return False
    elif finding.kind is not Kind.NODE_DOWN:
        return False
    return bool(step.down_log.state.up_at[list(finding.ports)].max() > -math.inf)


def node_name(wiring: Wiring, finding: Finding) -> str:
    scope, name = finding.subject
    return str(name) if scope == "node" else wiring.ports[finding.ports[0]].node


def shared_target(subject: Subject) -> Target:
    """Return the part that a group is about."""
    place = _PARTS[subject.type].place.format(name=subject.name)
    kind = cast(TargetType, subject.type)
    return Target(kind, str(subject.name), place, cable=place * (kind == "cable"))


def with_peak(outage: Finding, before: Finding | None) -> Finding:
    """Keep describing all the nodes that went away, when some of them are back."""
    if not before or len(outage.members) >= before.evidence.get("members", 1):
        return outage
    back = {*before.ports, *before.affected_ports}.difference(outage.ports)
    return replace(
        outage,
        summary=before.summary.partition(_EXAMPLE)[0] + _EXAMPLE + outage.members[0].summary,
        cause=before.cause,
        remedies=before.remedies,
        evidence=before.evidence,
        affected_ports=tuple(sorted(back)),
    )


def _gpu(wiring: Wiring, port: int) -> str:
    return wiring.ports[port].port.partition("/")[0]


def _gpu_at_fault(wiring: Wiring, members: Sequence[Finding]) -> str | None:
    """Find the one GPU that all these links have in common.

    In a mesh a link fails at both ends, so its peers lose as many links between them as it does.
    """
    ports = {port for each in members for port in each.ports}
    if any(link_number(wiring, port) is None for port in ports):
        return None
    (gpu, own), *peers = Counter(_gpu(wiring, port) for port in ports).most_common()
    return gpu if not peers or (len(peers) > 1 and 2 * own == len(ports)) else None


def _absent_hosts(wiring: Wiring, links: set[int]) -> list[str]:
    """Return some hosts, if these links are all of theirs. A lone link says nothing of its host."""
    ends = [wiring.ends(link)[0] for link in links]
    hosts = np.unique(wiring.node_of[ends])
    ports = wiring.ports_of_all(hosts)
    own = set(wiring.link_of[ports[wiring.peer[ports] != NO_PEER]].tolist())
    is_whole = wiring.is_host[hosts].all() and own == links and len(links) > len(hosts)
    return sorted(wiring.nodes[x].name for x in hosts.tolist()) if is_whole else []


def merged(wiring: Wiring, subject: Subject, members: Sequence[Finding]) -> Finding:
    """Make one finding of a group's findings of one kind."""
    gpu = _gpu_at_fault(wiring, members) if subject.type == "node" else None
    first = next((x for x in members if gpu and _gpu(wiring, x.ports[0]) == gpu), members[0])
    if len(members) == 1 and not (subject == ROOM and first.kind is Kind.OPTICS):
        return replace(first, subject=subject, harm=None, members=(first,))
    row, target = _PARTS[subject.type], shared_target(subject)
    if subject.type == "switch_tray":
        target = target._replace(place=tray_place(wiring, subject, members))
    what = "nodes" if first.kind is Kind.NODE_DOWN else "links"
    symptom, names = first.kind.traits.group_symptom, ""
    node = str(subject.name).rpartition(" ")[2]  # With no cabling, far ends are members too.
    own = [x for x in members if any(wiring.ports[port].node == node for port in x.ports)]
    counted = members if is_wide(subject) else own or members
    links = {wiring.link_of.item(port) for each in counted for port in each.ports}
    count = len(counted if what == "nodes" else links)
    summary = f"{count} {what} of {target.place} {symptom}"
    cause = f"they failed together, which points to {row.suspect.format(place=target.place)}"
    if subject.type == "nodes":
        names = list_some(sorted({node_name(wiring, each) for each in members}))
        summary = f"{len(members)} {what} {symptom} together: {names}"
    elif subject.type == "ports":
        names = list_some([str(wiring.ports[each.ports[0]]) for each in members])
        summary = f"{len(members)} ports with unknown peers {symptom} together: {names}"
    elif subject.type == "switch_tray":
        summary = f"{count} links to {target.place} {symptom}"
        cause = "the same link of every GPU leads to one switch chip, and these failed together"
    elif is_guessed(subject):
        cause += ", if it has two ports. No serial number confirms that"
    elif subject == ROOM:
        summary = "Modules have warmed up all over the room"
        summary += f", and {len(members)} links {symptom}" * (len(members) > 1)
        cause = "the modules of many nodes are warmer than usual, which points to the cooling"
    evidence = {"diagnosis": "shared_component", "shared": target.place, "members": len(members)}
    remedies = tuple(Remedy(verb, target, names) for verb in row.verbs)
    is_rack_down = subject.type == "rack" and first.kind is Kind.LINK_DOWN
    if subject.type == "ports" and len(members) == 2:
        remedies += first.remedies
    elif is_rack_down and (hosts := _absent_hosts(wiring, links)):
        # No outage was seen, as when they went in a maintenance window.
        names = list_some(hosts)
        summary += f", which are all the links of {names}"
        cause = f"{names} may be off, or have failed to boot"
        remedies = (Remedy(Verb.CHECK_CONSOLE, target._replace(place=names)), *remedies)
    elif gpu:
        cause, remedies = f"they are all links of {gpu}", first.remedies
        if any(_gpu(wiring, link) != gpu for link in links):
            summary = f"{count // 2} links of {gpu} in {target.place} {symptom}, at both ends"
            cause += ", since its peers have as many faults between them as it has"
            evidence["shared_gpu"] = gpu
    elif subject.type == "node" and all(link_number(wiring, x) is not None for x in links):
        cause = "several GPUs are affected, which points to their board or its switches"
        remedies = at_port(wiring, first.ports[0], Verb.POWER_CYCLE, Verb.RESEAT_TRAY)
    return replace(
        first,
        subject=subject,
        ports=tuple(dict.fromkeys(port for each in (first, *members) for port in each.ports)),
        began_at=min(each.began_at for each in members),
        summary=summary + _EXAMPLE + first.summary,
        cause=f"Shared component: {cause}.",
        remedies=first.remedies if first.severity is Severity.INFO else remedies,
        evidence=evidence,
        harm=None,
        magnitude=len(members),
        members=tuple(members),
    )
