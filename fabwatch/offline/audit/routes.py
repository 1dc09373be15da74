"""Says what an audit checked of the forwarding tables, and what it could not."""

from collections.abc import Mapping
from typing import Any

from fabwatch.engine.routes.faults import RouteCheck
from fabwatch.offline.verdict import FAIL, PASS, verdict_json
from fabwatch.util.units import plural

NO_TABLES = "it needs forwarding tables; save `dump_fts -a`, and give it with --routes"
HIDDEN = (
    "with adaptive routing a table holds only the default port, so packets may take other paths;"
    " virtual lanes, multicast and routes to switches are not checked"
)


def routes_json(check: RouteCheck, has_faults: bool, has_master: bool) -> dict[str, Any]:
    gaps = check.gaps or ([] if check.routes else ["the cabling joins no two hosts by a switch"])
    gaps = [*gaps, *["routes that wait for a master"] * bool(check.faults and not has_master)]
    return {
        **verdict_json(has_faults, gaps),
        "switches": check.switches,
        "destinations": check.destinations,
        "followed": check.routes,
        "notes": check.notes,
    }


def routes_lines(routes: Mapping[str, Any]) -> list[str]:
    count, ports = routes["switches"], plural(routes["destinations"], "adapter port")
    outcome = {PASS: "No fault", FAIL: "Faults were found"}.get(routes["verdict"], "Cannot tell")
    return [
        f"Routes: followed {routes['followed']:,} to {ports}"
        f" through {count:,} switch{'es' * (count != 1)}. {outcome}.",
        *(f"   Not checked: {reason}." for reason in routes["reasons"]),
        *(f"   Note: {note}." for note in routes["notes"]),
    ]
