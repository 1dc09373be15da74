"""One thing that an audit found."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from fabwatch.model.remedy import Remedies, action_text
from fabwatch.model.wiring import Wiring
from fabwatch.util.units import list_some

_MAX_NAMES = 12


class Check(StrEnum):
    """The audit's checks, with the most urgent to repair first."""

    ABSENT = "absent"
    SUBNET_MANAGER = "subnet_manager"
    SHORT_OF_RAILS = "short_of_rails"
    LINK_DOWN = "link_down"
    SLOW_LINK = "slow_link"
    MISWIRED = "miswired"
    FAULT = "fault"
    RAW_BER = "raw_ber"
    ERRORS = "lifetime_errors"
    SHORT_OF_UPLINKS = "short_of_uplinks"
    DOWNS = "lifetime_downs"
    SATURATED = "saturated"


@dataclass(frozen=True, slots=True)
class AuditFinding:
    check: Check
    size: float  # Sorts the findings of one check, largest first.
    summary: str
    remedies: Remedies
    nodes: tuple[str, ...] = ()
    links: tuple[int, ...] = ()

    @property
    def rank(self) -> tuple[int, float, str]:
        return list(Check).index(self.check), -self.size, self.summary

    def all_nodes(self, wiring: Wiring) -> list[str]:
        ends = (wiring.ports[end].node for link in self.links for end in wiring.ends(link))
        return list(dict.fromkeys((*self.nodes, *ends)))

    def to_json(self, wiring: Wiring) -> dict[str, Any]:
        return {
            "kind": self.check,
            "summary": self.summary,
            "action": action_text(self.remedies),
            "nodes": self.all_nodes(wiring),
            "ports": [wiring.ports[x].to_json() for link in self.links for x in wiring.ends(link)],
        }


def listed(names: list[str]) -> str:
    return list_some(names, _MAX_NAMES)
