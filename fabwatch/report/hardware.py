"""Lists the hardware to fix, and the repeat offenders."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import cast

from fabwatch.model.incident import IncidentJson
from fabwatch.model.kinds import Kind
from fabwatch.model.period import OffenderJson, PlaceJson, WorkItemJson
from fabwatch.model.run import BounceJson
from fabwatch.model.topology import Port, PortJson, link_key
from fabwatch.model.wording import shared_part
from fabwatch.report.text import link_name, seconds
from fabwatch.util.units import rounded

# A cleared incident's advice about running jobs may no longer be true.
_OUT_OF_DATE = "Ask `fabwatch what-if` first, as jobs may have changed. When it cleared: "
_NOWHERE = cast(PlaceJson, dict.fromkeys(PlaceJson.__annotations__))


def is_hardware_fault(incident: IncidentJson) -> bool:
    return Kind(incident["kind"]).traits.hardware and incident["severity"] != "info"


def work_list(faults: Iterable[IncidentJson]) -> list[WorkItemJson]:
    """List each link, cable, node or rack that still needs a visit, the costliest first."""
    items = [_item(each) for each in _by_subject(faults).values() if _needs_a_visit(each[-1])]
    return sorted(
        items,
        key=lambda x: (-(x["gpu_hours_lost"] or 0), x["state"] == "cleared", -x["gpus_at_risk"]),
    )


def offenders(
    faults: Iterable[IncidentJson],
    earlier: Iterable[IncidentJson],
    bounces: Iterable[BounceJson],
    failed_repairs: Counter[int],
) -> list[OffenderJson]:
    """List what failed more than once. `earlier` faults ended before the period began."""
    now, before = _by_subject(faults), _by_subject(earlier)
    downs: Counter[str] = Counter()
    ports = {subject: each[-1]["ports"] for subject, each in now.items()}
    for bounce in (each for each in bounces if not each["explained"]):
        downs[_link(bounce["ports"])] += bounce["times"]
        ports.setdefault(_link(bounce["ports"]), bounce["ports"])
    found: list[OffenderJson] = []
    for subject, ends in ports.items():
        own, past = now.get(subject, []), len(before.get(subject, ()))
        failed = sum(failed_repairs[each["id"]] for each in own)
        if len(own) + past > 1 or downs[subject] + past > 1 or failed:
            found.append(
                {
                    "name": _name(own[-1]) if own else link_name(ends),
                    "kinds": list(dict.fromkeys(each["kind"] for each in own)),
                    "incidents": len(own),
                    "incidents_before": past,
                    "downs": downs[subject],
                    "failed_repairs": failed,
                    "gpu_hours_lost": _hours(own),
                }
            )
    return sorted(found, key=lambda x: (-x["incidents"] - x["incidents_before"], -x["downs"]))


def _by_subject(faults: Iterable[IncidentJson]) -> dict[str, list[IncidentJson]]:
    subjects: dict[str, list[IncidentJson]] = {}
    for fault in sorted(faults, key=lambda each: seconds(each["opened_at"])):
        subject = _link(fault["ports"]) if _is_one_link(fault) else fault["key"]
        subjects.setdefault(subject, []).append(fault)
    return subjects


def _is_one_link(fault: IncidentJson) -> bool:
    return 0 < len(fault["ports"]) <= 2 and not shared_part(fault)


def _link(ports: Iterable[PortJson]) -> str:
    return link_key(Port(port.get("guid") or port["node"], port["port"]) for port in ports)


def _name(fault: IncidentJson) -> str:
    if _is_one_link(fault):
        return link_name(fault["ports"])
    return shared_part(fault) or _places(fault)[0]["node"] or ""


def _target(fault: IncidentJson) -> tuple[str, str]:
    """Return the type and the name of what to go to first, or two empty strings."""
    if target := next((each["target"] for each in fault.get("remedies", ())), None):
        return target["type"], target["name"]
    # An incident that was stored in format 1 names it only in its evidence.
    evidence = fault["findings"][0]["evidence"]
    if shared := evidence.get("shared"):
        kind, _, name = shared.partition(" ")
        return (kind, name) if name and kind in ("cable", "rack") else ("node", shared)
    port = evidence.get("act_at") or evidence.get("receiver") or evidence.get("port")
    return ("port", port) if port else ("", "")


def _needs_a_visit(fault: IncidentJson) -> bool:
    if fault["resolved_at"] is None:
        return True
    return Kind(fault["kind"]).traits.recurs and (
        not fault["repair"] or fault["repair"]["state"] == "failed"
    )


def _hours(faults: Iterable[IncidentJson]) -> float | None:
    hours = [x["impact"]["gpu_hours_lost"]["expected"] for x in faults if x["impact"]["priced"]]
    return rounded(sum(hours), 7) if hours else None


def _item(faults: Sequence[IncidentJson]) -> WorkItemJson:
    fault = faults[-1]
    near, *far = _places(fault)
    return {
        "incident": fault["id"],
        "state": "cleared" if fault["resolved_at"] else fault["state"],
        "since": faults[0]["began_at"],
        "gpu_hours_lost": _hours(faults),
        "gpus_at_risk": fault["impact"]["gpus_at_risk"],
        "at": near,
        "far_end": far[0] if far else None,
        "severity": fault["severity"],
        "kind": fault["kind"],
        "cable": fault["cable"],
        "summary": fault["summary"],
        "action": (_OUT_OF_DATE if fault["resolved_at"] else "") + fault["action"],
    }


def _places(fault: IncidentJson) -> list[PlaceJson]:
    """Return where to go first, and then the far end if the fault is on one link."""
    ports, (kind, name) = fault["ports"], _target(fault)
    if _is_one_link(fault):
        return [place(x) for x in sorted(ports, key=lambda port: link_name([port]) != name)]
    if kind == "rack":
        return [{**_NOWHERE, "rack": name}]
    if kind in ("room", "fabric", "job", "nodes"):  # No one node is the place to go.
        racks = {port.get("rack") for port in ports}
        return [
            {
                **_NOWHERE,
                "rack": racks.pop() if len(racks) == 1 else None,
                "node": shared_part(fault),
            }
        ]
    if kind in ("module", "board"):  # Their names end with their node's.
        own = [port for port in ports if name.endswith(f" {port['node']}")]
        if own and kind == "module":
            return [place(own[0])]
        ports = own or ports
    nodes = Counter((port["node"], port.get("rack")) for port in ports)
    node, rack = nodes.most_common(1)[0][0] if nodes else (None, None)
    return [{**_NOWHERE, "node": node, "rack": rack}]


def place(port: PortJson) -> PlaceJson:
    module = port.get("module", {})
    return {
        "rack": port.get("rack"),
        "node": port["node"],
        "port": port["port"],
        "panel": port.get("label") or port["port"],
        "vendor": module.get("vendor"),
        "part": module.get("part"),
        "serial": module.get("serial"),
    }
