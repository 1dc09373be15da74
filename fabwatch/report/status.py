"""A daemon's state as lines for a terminal."""

from collections.abc import Iterator, Sequence

from typing_extensions import TypedDict

from fabwatch.model.api import ClusterImpactJson, HealthJson
from fabwatch.model.incident import IncidentJson
from fabwatch.model.source_health import SourceJson
from fabwatch.model.subnet import SubnetJson
from fabwatch.model.wording import range_text, stranded_text, total_text
from fabwatch.report.text import Line, incident_lines, left_out
from fabwatch.util.units import list_some, plural

_MAX_SOURCES = 8
_ALARM = "bold red"
_SOURCE_STATES = {
    "failing": ("DOWN", _ALARM),
    "partly failing": ("PARTLY FAILING", "yellow"),
    "starting": ("starting", ""),
    "up": ("up", ""),
}


class StatusJson(TypedDict):
    """What `fabwatch status --json` prints."""

    links: int
    links_unseen: int
    unresolved: int
    sources: list[SourceJson]
    subnets: list[SubnetJson]
    incidents: list[IncidentJson]
    impact: ClusterImpactJson
    health: HealthJson


def status_lines(answer: StatusJson) -> Iterator[Line]:
    yield from heading_lines(answer)
    for incident in answer["incidents"]:
        yield from incident_lines(incident)
    for text in left_out(answer["unresolved"], len(answer["incidents"])):
        yield from (Line(), Line(text))


def heading_lines(answer: StatusJson) -> Iterator[Line]:
    health, links = answer["health"], plural(answer["links"], "link")
    incidents = plural(answer["unresolved"], "unresolved incident")
    yield Line(f"{health['fabric']}: {incidents} on {links}", "bold")
    if unseen := answer["links_unseen"]:
        yield Line(
            f"Cannot tell about {plural(unseen, 'link')}: no source reads either end", "yellow"
        )
    yield from map(Line, _impact(answer["impact"]))
    yield from _sources(answer["sources"])
    for subnet in answer["subnets"]:
        which = f" ({subnet['source']})" if len(answer["subnets"]) > 1 else ""
        style = _ALARM if subnet["ok"] is False else ""
        yield Line(f"Subnet manager{which}: {subnet['summary']}", style)
    for each in health["receivers"]:
        dropped = f", {each['dropped']:,} dropped" if each["dropped"] else ""
        queue = f"{plural(each['queued'], 'alert')} waiting{dropped}"
        if each["error"]:
            yield Line(f"Receiver {each['name']}: FAILING ({each['error']}); {queue}", _ALARM)
        elif dropped:
            yield Line(f"Receiver {each['name']}: {queue}", "yellow")
    if health["trouble"]:
        yield Line(f"State: NOT SAVED ({health['trouble']}); a restart would lose it", _ALARM)


def _sources(sources: Sequence[SourceJson]) -> Iterator[Line]:
    worst_first = sorted(sources, key=lambda each: list(_SOURCE_STATES).index(each["state"]))
    for source in worst_first[:_MAX_SOURCES]:
        state, style = _SOURCE_STATES[source["state"]]
        if source["failing"]:
            state += f", {source['failing']:,} of {source['targets']:,} not answering"
        detail = source["error"] or source["note"]
        text = f"Source {source['name']}: {state}" + (f" ({detail})" if detail else "")
        yield Line(text, style)
    if others := worst_first[_MAX_SOURCES:]:
        up = sum(each["state"] == "up" for each in others)
        yield Line(f"And {plural(len(others), 'more source')}, {up:,} of them up")


def _impact(impact: ClusterImpactJson) -> Iterator[str]:
    if impact["gpu_hours_lost"]["high"] or impact["gpus_at_risk"] or impact["gpus_stranded"]:
        yield (
            f"Losing {range_text(impact['gpus_lost'])} GPUs' worth now, with"
            f" {impact['gpus_at_risk']:,} at risk; {total_text(impact)} so far."
            f" {stranded_text(impact)}".strip()
        )
    if hosts := impact["unmatched_hosts"]:
        count = plural(len(hosts), "host")
        yield f"No known port belongs to {count} with a job: {list_some(hosts)}"
    if adapters := impact["nameless_adapters"]:
        yield (
            f"No host is known for {plural(len(adapters), 'adapter')}; add them to the hosts"
            f" table: {list_some(adapters, 2)}"
        )
