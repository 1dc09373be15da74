"""Finds cables that are not where the plan, or the pattern of the other cables, puts them."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from fabwatch.model.remedy import Remedy, Target, Verb, port_target
from fabwatch.model.rules import MiswiredRule
from fabwatch.model.wiring import NO_PEER, Wiring, name_pattern
from fabwatch.util.arrays import which
from fabwatch.util.units import list_some

_MIN_LIKE_CABLES = 10


class Miswiring(NamedTuple):
    links: tuple[int, ...]
    against: str
    summary: str
    cause: str
    remedy: Remedy


def against_plan(wiring: Wiring) -> Iterator[Miswiring]:
    """Find cables that differ from the plan. A swap of two cables counts as one mistake."""
    mistakes: list[tuple[set[int], list[tuple[int, int]]]] = []
    of_link: dict[int, int] = {}
    for planned in wiring.misplaced or ():
        links = {int(wiring.link_of[end]) for end in planned if wiring.peer[end] != NO_PEER}
        moves = [planned]
        for earlier in {of_link[link] for link in links if link in of_link}:
            links, moves = links | mistakes[earlier][0], mistakes[earlier][1] + moves
            mistakes[earlier] = set(), []
        of_link |= dict.fromkeys(links, len(mistakes))
        mistakes.append((links, moves))
    for links, moves in mistakes:
        if links:
            wanted = [f"{wiring.place(a)} to {wiring.place(b)}" for a, b in moves]
            yield Miswiring(
                tuple(sorted(links)),
                "plan",
                f"Not cabled as planned: {_list([wiring.link_name(x) for x in sorted(links)])}",
                "Cables are swapped, or in the wrong port.",
                Remedy(Verb.RECABLE_TO_PLAN, port_target(wiring, moves[0][0]), _list(wanted)),
            )


def against_rails(wiring: Wiring, rule: MiswiredRule) -> Iterator[Miswiring]:
    """Find adapters on the wrong rail. With rails, a leaf has the same adapter of each host."""
    cabled = which(wiring.on_host & (wiring.peer != NO_PEER) & ~wiring.on_host[wiring.far])
    adapters: dict[int, list[int]] = {}
    for port, host in zip(cabled.tolist(), wiring.node_of[cabled].tolist(), strict=True):
        adapters.setdefault(host, []).append(port)
    # One rail is HCA-1 on some hosts and mlx5_0 on others, so only like hosts are compared.
    leaf_of = wiring.node_of[wiring.far].tolist()
    alike: dict[tuple[int, str, frozenset[str]], list[int]] = {}
    for host, ports in adapters.items():
        model = (
            name_pattern(wiring.nodes[host].name),
            frozenset(wiring.ports[x].port for x in ports),
        )
        for port in ports if len(ports) > 1 else ():
            alike.setdefault((leaf_of[port], *model), []).append(port)
    following = voting = 0
    misplaced: dict[int, list[tuple[int, str]]] = {}
    for ports in alike.values():
        ((rail, votes),) = Counter(wiring.ports[port].port for port in ports).most_common(1)
        if len(ports) >= rule.least_votes:
            following, voting = following + votes, voting + len(ports)
        if votes >= max(rule.least_votes, rule.leaf_share * len(ports)):
            for port in (port for port in ports if wiring.ports[port].port != rail):
                misplaced.setdefault(int(wiring.node_of[port]), []).append((port, rail))
    if following < rule.pattern_share * voting:
        return
    for host, wrong in misplaced.items():
        name = wiring.nodes[host].name
        found = [f"{wiring.link_name(port)}, a leaf of rail {rail}" for port, rail in wrong]
        moves = [
            f"the cable from {wiring.ports[wiring.far[port]]} into {rail}" for port, rail in wrong
        ]
        yield Miswiring(
            tuple(sorted(int(wiring.link_of[port]) for port, _ in wrong)),
            "rails",
            f"{name} is on the wrong rails: {_list(found)}",
            "Its cables are swapped, so its traffic takes a detour through the spines.",
            Remedy(Verb.RECABLE_TO_RAILS, Target("node", name), _list(moves)),
        )


def odd_modules(
    wiring: Wiring, parts: Mapping[int, str], rule: MiswiredRule
) -> Iterator[Miswiring]:
    """Find modules paired with an unusual part. Two ends often differ by design."""
    pairs = {
        port: (part, parts[far])
        for port, part in parts.items()
        if (far := int(wiring.peer[port])) in parts
    }
    partners: dict[str, Counter[str]] = {}
    for part, other in pairs.values():
        partners.setdefault(part, Counter())[other] += 1
    usual = {}
    for part, others in partners.items():
        ((other, count),) = others.most_common(1)
        if count >= max(_MIN_LIKE_CABLES, rule.pattern_share * others.total()):
            usual[part] = other
    odd = {
        int(wiring.link_of[x]): x
        for x, (part, other) in pairs.items()
        if usual.get(part, other) != other
    }
    for link, port in odd.items():
        part, other = pairs[port]
        yield Miswiring(
            (link,),
            "modules",
            f"{wiring.link_name(link)} pairs module {part} with {other}, not with {usual[part]}",
            "The modules at its ends are an unusual pair, and may not be made for each other.",
            Remedy(Verb.CHECK_MODULE_PART, port_target(wiring, wiring.peer.item(port))),
        )


def _list(texts: list[str]) -> str:
    return list_some(texts, 4, "; ")
