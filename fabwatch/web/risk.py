"""The route that says what fails next."""

import statistics
from typing import cast

import numpy as np

from fabwatch.engine.impact.traffic.flows import Traffic
from fabwatch.engine.impact.traffic.paths import Paths
from fabwatch.engine.impact.what_if import situation_of
from fabwatch.model.job import Job
from fabwatch.model.risk import ForecastJson, RiskJson, RiskLinkJson, Suspect
from fabwatch.model.rules import Rules
from fabwatch.model.snapshot import Snapshot
from fabwatch.report.hardware import place
from fabwatch.util.arrays import Indices
from fabwatch.util.units import rounded
from fabwatch.web import answers
from fabwatch.web.requests import ListQuery
from fabwatch.web.routing import Context, Json, RouteTable

ROUTES = RouteTable()

_LINKS_AVERAGED = 100  # Finding every link's jobs would take seconds on a large fabric.
_JOBS_SHARE = 0.5  # Of a failure's cost. Other jobs may be on the link by the time that it fails.


@ROUTES.add("Reads", "GET /api/v1/risk", "The links that are likeliest to warn within a week")
async def _risk(ctx: Context, query: ListQuery) -> Json[RiskJson]:
    def answer(snapshot: Snapshot) -> RiskJson:
        inventory = ctx.backend.records.links
        links = _with_no_incident(snapshot, inventory.watched)
        ids = inventory.ids[links]
        found: tuple[ForecastJson, list[Suspect]] = ctx.analyse("risk:risk", snapshot.time, ids)
        forecast, suspects = found
        chosen = {links.item(np.argmax(ids == x.link)): x for x in suspects}
        items = _work_list(
            ctx.published.rules, snapshot, chosen, links, forecast["gpu_hours_per_failure"]
        )
        page = answers.page(snapshot, query, len(items))
        return cast(
            RiskJson, {**forecast, "links": items[query.rows], "links_judged": len(links), **page}
        )

    ctx.published.require_fresh()
    return await ctx.cached(answer, "worker")


def _with_no_incident(snapshot: Snapshot, links: Indices) -> Indices:
    wiring = snapshot.wiring
    ports = (wiring.index_of(port) for each in snapshot.incidents for port in each.ports)
    taken = wiring.link_of[[x for x in ports if x is not None]]
    return np.setdiff1d(links[links < len(wiring)], taken)  # The inventory may be a step ahead.


def _work_list(
    rules: Rules,
    snapshot: Snapshot,
    suspects: dict[int, Suspect],
    links: Indices,
    mean_cost: float | None,
) -> list[RiskLinkJson]:
    if not suspects:
        return []
    wiring = snapshot.wiring
    traffic = situation_of(rules, snapshot, Paths(wiring)).traffic
    sample = np.random.default_rng(0).permutation(links)[:_LINKS_AVERAGED].tolist()
    jobs = {x: _jobs_on(snapshot, traffic, x) for x in (*suspects, *sample)}
    gpus = {x: sum(job.gpus for job in each) for x, each in jobs.items() if each is not None}
    usual = statistics.fmean([gpus[x] for x in gpus.keys() & sample] or [0])
    ranked: list[tuple[float, RiskLinkJson]] = []
    for link, (_, chance, reasons) in suspects.items():
        stake = 1 + _JOBS_SHARE * (gpus[link] / usual - 1) if usual and link in gpus else 1
        hours = None if chance is None or mean_cost is None else chance * mean_cost * stake
        near, *far = (place(answers.port(snapshot, x)) for x in wiring.ends(link))
        cable, own = wiring.cables.get(link), jobs[link]
        item: RiskLinkJson = {
            "link": wiring.link_name(link),
            "chance": chance and rounded(chance, 2),
            "gpu_hours_at_risk": hours and rounded(hours),
            "jobs": None if own is None else [job.name for job in own],
            "gpus": gpus.get(link),
            "reasons": reasons,
            "cable": cable.cable if cable else None,
            "at": near,
            "far_end": far[0] if far else None,
        }
        ranked.append(((chance or 1) * stake, item))
    return [item for _, item in sorted(ranked, key=lambda x: -x[0])]


def _jobs_on(snapshot: Snapshot, traffic: Traffic, link: int) -> list[Job] | None:
    """Return the jobs that send over a link, or None if they or their GPUs cannot be known."""
    wiring = snapshot.wiring
    node = wiring.node_of[wiring.ends(link)[0]]
    jobs = [each.job for each in traffic.crossing(link)]
    is_placed = traffic.paths.is_trunk[link] or wiring.reaches_host(link)
    if snapshot.schedule is None or not is_placed or wiring.nodes[node].nameless:
        return None
    if not jobs and any(each.unmatched for each in traffic.jobs):
        return None
    return jobs if all(job.gpus or job.gpus_known for job in jobs) else None
