"""What incidents say of hardware: what to mend, what keeps failing, and how long repairs take."""

import statistics
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from fabwatch.model.finding import PHYSICAL, Kind
from fabwatch.report.documents import Document, link_name, seconds
from fabwatch.util.units import rounded

_HARDWARE = PHYSICAL | {Kind.NODE_DOWN, Kind.MISWIRED}
# When a link is back or a cable is in its place, someone has mended it. These only pause.
_COMES_BACK = PHYSICAL - {Kind.LINK_DOWN}
# What a cleared incident says of jobs, even that none runs, was true only then.
_OUT_OF_DATE = "Ask `fabwatch what-if` first, as jobs may have changed. When it cleared: "


def is_hardware_fault(incident: Document) -> bool:
    return incident["kind"] in _HARDWARE and incident["severity"] != "info"


def work_list(faults: Iterable[Document]) -> list[dict[str, Any]]:
    """One item for each link, cable, node or rack that still needs a visit, the costliest first."""
    items = [_item(each) for each in _by_subject(faults).values() if _needs_a_visit(each[-1])]
    return sorted(
        items,
        key=lambda x: (-(x["gpu_hours_lost"] or 0), x["state"] == "cleared", -x["gpus_at_risk"]),
    )


def offenders(
    faults: Iterable[Document], earlier: Iterable[Document], bounces: Iterable[Document]
) -> list[dict[str, Any]]:
    """`earlier` are the faults that were over before the period began."""
    now, before = _by_subject(faults), _by_subject(earlier)
    downs: Counter[Hashable] = Counter()
    ports = {subject: each[-1]["ports"] for subject, each in now.items()}
    for bounce in (each for each in bounces if not each["explained"]):
        downs[_link(bounce["ports"])] += bounce["times"]
        ports.setdefault(_link(bounce["ports"]), bounce["ports"])
    found = []
    for subject, ends in ports.items():
        own, past = now.get(subject, []), len(before.get(subject, ()))
        failed = sum(_repair(each) == "failed" for each in own)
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


def repairs(faults: Iterable[Document], start: float, end: float) -> dict[str, Any]:
    """Times run from when a fault became a warning, and count in the period in which they end."""
    times: dict[str, list[float]] = {"acknowledged": [], "repaired": [], "cleared": [], "open": []}
    failed = 0
    for fault in faults:
        opened = seconds(fault["opened_at"])
        resolved = fault["resolved_at"] and seconds(fault["resolved_at"])
        if fault["acknowledged"] and start < (at := seconds(fault["acknowledged"]["at"])) <= end:
            times["acknowledged"].append(max(at - opened, 0))
        if resolved and start < resolved <= end:
            times["repaired" if fault["repair"] else "cleared"].append(resolved - opened)
        elif opened <= end and (not resolved or resolved > end):
            times["open"].append(end - opened)
        failed += _repair(fault) == "failed" and start < seconds(fault["repair"]["at"]) <= end
    return {name: _spread(each) for name, each in times.items()} | {"failed": failed}


def _spread(times: Sequence[float]) -> dict[str, int | None]:
    return {
        "count": len(times),
        "median_seconds": round(statistics.median(times)) if times else None,
        "longest_seconds": round(max(times)) if times else None,
    }


def _by_subject(faults: Iterable[Document]) -> dict[Hashable, list[Document]]:
    subjects: dict[Hashable, list[Document]] = {}
    for fault in sorted(faults, key=lambda each: seconds(each["opened_at"])):
        subject = _link(fault["ports"]) if _is_one_link(fault) else fault["key"]
        subjects.setdefault(subject, []).append(fault)
    return subjects


def _is_one_link(fault: Document) -> bool:
    return 0 < len(fault["ports"]) <= 2


def _link(ports: Iterable[Document]) -> Hashable:
    return frozenset((port.get("guid") or port["node"], port["port"]) for port in ports)


def _name(fault: Document) -> str:
    if _is_one_link(fault):
        return link_name(fault["ports"])
    shared: str = fault["findings"][0]["evidence"].get("shared") or _ends(fault)[0]["node"]
    return shared


def _repair(fault: Document) -> str | None:
    return fault["repair"]["state"] if fault["repair"] else None


def _needs_a_visit(fault: Document) -> bool:
    if fault["resolved_at"] is None:
        return True
    return fault["kind"] in _COMES_BACK and _repair(fault) in (None, "failed")


def _hours(faults: Iterable[Document]) -> float | None:
    hours = [x["impact"]["gpu_hours_lost"]["expected"] for x in faults if x["impact"]["priced"]]
    return rounded(sum(hours), 7) if hours else None


def _item(faults: Sequence[Document]) -> dict[str, Any]:
    fault = faults[-1]
    near, *far = map(_place, _ends(fault))
    return {
        "incident": fault["id"],
        "state": "cleared" if fault["resolved_at"] else fault["state"],
        "since": faults[0]["began_at"],
        "gpu_hours_lost": _hours(faults),
        "gpus_at_risk": fault["impact"]["gpus_at_risk"],
        "at": near,
        "far_end": far[0] if far else None,
        **{name: fault[name] for name in ("severity", "kind", "cable", "summary")},
        "action": (_OUT_OF_DATE if fault["resolved_at"] else "") + fault["action"],
    }


def _ends(fault: Document) -> list[Document]:
    """Where to go first, and the far end if the fault is one link's."""
    ports, evidence = fault["ports"], fault["findings"][0]["evidence"]
    if _is_one_link(fault):
        suspect = evidence.get("act_at") or evidence.get("receiver") or evidence.get("port")
        return sorted(ports, key=lambda port: link_name([port]) != suspect)
    if (shared := evidence.get("shared", "")).startswith("rack "):
        return [{"rack": shared.removeprefix("rack ")}]
    nodes = Counter((port["node"], port.get("rack")) for port in ports)
    node, rack = nodes.most_common(1)[0][0] if nodes else (None, None)
    return [{"node": node, "rack": rack}]


def _place(port: Document) -> dict[str, str | None]:
    module = port.get("module", {})
    return {
        **{name: port.get(name) for name in ("rack", "node", "port")},
        "panel": port.get("label") or port.get("port"),
        **{name: module.get(name) for name in ("vendor", "part", "serial")},
    }
