"""Lays out the links that are likeliest to fail next, for a terminal."""

from collections.abc import Iterator

from fabwatch.model.period import PlaceJson
from fabwatch.model.risk import RiskJson, RiskLinkJson, ScoreJson
from fabwatch.report.text import (
    MAX_SHOWN,
    UNKNOWN,
    Line,
    Table,
    amount,
    heading,
    indented,
    left_out,
    percent,
    table_lines,
)
from fabwatch.util.units import list_some, plural


def risk_lines(answer: RiskJson) -> Iterator[Line]:
    yield Line(answer["summary"], "bold")
    scores = ("Model", answer["model"]), ("Links that failed before", answer["plain_rule"])
    if rows := [_score_row(name, score) for name, score in scores if score]:
        yield from heading("Tested forward in time")
        header = "", "Weeks", "Listed", "Warned", "Precision", "Recall"
        yield from table_lines(Table(header, rows, range(1, 6)))
    links, judged = answer["links"], plural(answer["links_judged"], "link")
    yield from heading("For the next maintenance window")
    yield Line(f"{len(links):,} of the {judged} in service with no open incident.", "dim", "  ")
    for rank, item in enumerate(links[:MAX_SHOWN], 1):
        yield from _item_lines(rank, item)
    yield from indented(left_out(len(links), MAX_SHOWN, "--csv"))


def _score_row(name: str, score: ScoreJson) -> list[str]:
    recall = UNKNOWN if score["recall"] is None else percent(score["recall"])
    counts = (f"{score[x]:,}" for x in ("weeks", "listed", "hits"))
    return [name, *counts, percent(score["precision"]), recall]


def _item_lines(rank: int, item: RiskLinkJson) -> Iterator[Line]:
    chance, hours, jobs = item["chance"], item["gpu_hours_at_risk"], item["jobs"]
    at_risk = "under 0.1" if hours and hours < 0.05 else amount(hours)
    odds = "chance not yet measured" if chance is None else f"{percent(chance)} chance in a week"
    no_jobs = UNKNOWN if jobs is None else "none now"
    rows = [
        ("Risk:", f"{odds}; GPU-hours at risk: {at_risk}"),
        ("Why:", "; ".join(item["reasons"])),
        ("Jobs:", f"{list_some(jobs)}, with {item['gpus']:,} GPUs" if jobs else no_jobs),
        ("Cable:", item["cable"]),
        *(("End:", _place_text(x)) for x in (item["at"], item["far_end"]) if x),
    ]
    yield Line()
    yield Line(item["link"], "bold", f"{rank}. ")
    yield from (Line(text, lead=f"  {label:8}") for label, text in rows if text)


def _place_text(place: PlaceJson) -> str:
    module = " ".join(filter(None, (place["vendor"], place["part"])))
    parts = (
        f"{place['node']}:{place['port']}",
        place["rack"] and f"rack {place['rack']}",
        place["panel"] != place["port"] and f"panel {place['panel']}",
        module,
        place["serial"] and f"serial {place['serial']}",
    )
    return ", ".join(x for x in parts if isinstance(x, str) and x)
