"""Compares what the engine said with the ground truth."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

import numpy as np

from fabwatch.model.kinds import Kind
from fabwatch.util.units import DAY, MINUTE
from tests.benchmarks.scorecard.cases import CASES
from tests.benchmarks.scorecard.running import START, Recording
from tests.benchmarks.scorecard.scenarios import Run, draw_run
from tests.benchmarks.scorecard.visibility import Visibility

_LATE = 15 * MINUTE  # A report that comes longer than this after a fault has ended is not of it.
# These lose and hold up no packets, so they explain nothing on other links.
_NO_SYMPTOMS = ("miswired", "unrouted", "vl15_dropped", "rx_constraint_errors", "weak_module")
_MAX_LINES = 6  # In the story of a run, for each step.


class Verdict(NamedTuple):
    case: str
    hidden: bool  # No reading of its run can show it.
    delay: float | None  # None: it was missed.


@dataclass
class Score:
    run: Run
    link_days: float  # Of the links that a source reads and that no fault ever touches.
    verdicts: list[Verdict] = field(default_factory=list)
    false: list[Kind] = field(default_factory=list)
    incidents: list[tuple[str, int]] = field(default_factory=list)  # For each cause that had any.
    checks: list[tuple[str, bool]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


class _Fault:
    """A fault's ground truth, with its places as links and its times in seconds."""

    def __init__(self, truth, row_of):
        self.truth, self.kind, self.right_kinds = truth, truth["kind"], truth["right_kinds"]
        self.case = (truth["name"] or self.kind).split()[0]
        self.rows, self.ports, symptoms = (
            [row_of[port["node"], port["port"]] for port in truth[key]]
            for key in ("ports", "faulty_ports", "symptom_ports")
        )
        self.links = {row // 2 for row in self.rows}
        self.symptom_links = {row // 2 for row in symptoms}
        self.start, self.end = _seconds(truth["start"]), _seconds(truth["end"])

    def __str__(self):
        where = "{node}:{port}".format(**self.truth["ports"][0]) if self.rows else "everywhere"
        return f"{self.case} at {where}, {self.start:.0f} to {self.end:.0f} s"

    def is_current(self, report):
        return self.start - 1 <= report.time <= self.end + _LATE

    def is_named_by(self, report):
        """Whether a report has the right kind and place, and is loud enough."""
        if not (self.is_current(report) and report.finding.kind in self.right_kinds):
            return False
        if not report.warns and self.truth["expect"] == "warning":
            return False
        if report.finding.subject.type in ("fabric", "job") and not report.finding.ports:
            return self.truth["place"] in ("fabric", "room")
        named = report.links & report.act_on & self.links
        if self.truth["place"] == "adapter" and self.rows[0] // 2 not in named:
            return False
        return bool(named) and 2 * len(report.links & self.links) >= len(report.links)

    def explains(self, page):
        """Rate how well it explains a warning: not at all (0), as a symptom, or in its place."""
        kind, subject = page.finding.kind, page.finding.subject.type
        if not self.is_current(page):
            return 0
        if self.kind == "all_to_all":  # No link is to blame.
            return 2 * (kind in self.right_kinds and subject in ("job", "fabric"))
        physical = any(Kind(each).traits.physical for each in self.right_kinds)
        physical |= self.kind == "weak_module"
        symptom = kind.traits.symptom and self.kind not in _NO_SYMPTOMS
        if page.links & self.links:
            if kind in self.right_kinds:
                return 3
            gone = self.kind == "node_down" and kind is Kind.SOURCE_DOWN
            return 2 * (symptom or gone or (physical and kind.traits.physical))
        if not page.links:  # It is about a job, a source or the whole fabric.
            if kind is Kind.SOURCE_DOWN:
                return int(self.kind == "node_down")
            return int(symptom or self.is_named_by(page))
        symptom &= kind is not Kind.IDLE_RAIL  # Only a fault of its own link idles an adapter.
        return int(symptom and bool(page.links & self.symptom_links))


def score_run(run):
    return judge(run, Recording(draw_run(run), run.seed).run())


def judge(run, recording):
    emulator = recording.emulator
    events = [_Fault(truth, recording.row_of) for truth in emulator.truth()]
    faults = [x for x in events if x.truth["expect"] != "nothing" or x.kind == "weak_module"]
    seen = Visibility(recording.drawn, emulator.fabric, recording.sources.sources)
    # From its other end alone, a port that was shut down is a link that has failed.
    for event in events:
        if event.kind == "shutdown" and not seen.reads("enabled", event.ports):
            event.right_kinds = [Kind.LINK_DOWN]
            faults.append(event)
    healthy = seen.links.difference(*(x.links for x in faults if x.kind != "all_to_all"))
    score = Score(run, len(healthy) * emulator.scenario.duration / DAY)
    for fault in faults:
        first = next(filter(fault.is_named_by, recording.reports), None)
        if fault.kind == "weak_module":
            if all(
                seen.shows(CASES[x], np.array(fault.ports)) for x in ("ber_step", "overheating")
            ):
                score.checks.append(("Weak modules on the watch list", first is not None))
        elif fault.case in CASES:
            hidden = not seen.shows(CASES[fault.case], np.array(fault.ports))
            score.verdicts.append(Verdict(fault.case, hidden, first and first.time - fault.start))
            if first and not hidden:
                _check_diagnosis(score, fault, first, recording, seen)
            elif not hidden:
                score.notes.append(f"missed {fault}")
    _judge_pages(score, faults, recording.pages.values())
    return score


def _judge_pages(score, faults, pages):
    """Charge each warning to the fault that explains it best, or else count it as false."""
    by_cause = defaultdict(list)
    for page in pages:
        best = max(faults, key=lambda x: (x.explains(page), x.start), default=None)
        if best and best.explains(page):
            by_cause[best].append(page)
        else:
            score.false.append(page.finding.kind)
            score.notes.append(
                f"false {page.finding.kind} at {page.time:.0f} s: {page.finding.summary}"
            )
    for fault, own in by_cause.items():
        score.incidents.append((fault.case, len(own)))
        if len(own) > 1:
            kinds = ", ".join(dict.fromkeys(page.finding.kind for page in own))
            score.notes.append(f"{len(own)} incidents ({kinds}) for {fault}")


def _check_diagnosis(score, fault, first, recording, seen):
    settings = fault.truth["settings"]
    during = [x for x in recording.reports if x.time <= fault.end and fault.is_named_by(x)]
    said = (during or [first])[-1].finding.evidence
    if fault.case == "ber_ramp" and fault.truth["first_uncorrected_at"]:
        early = first.time < _seconds(fault.truth["first_uncorrected_at"])
        score.checks.append(("Rising BER reported before the first lost codeword", early))
    elif fault.kind == "congestion":
        right = said.get("root") == settings["root"]
        score.checks.append(("Congestion with the right type of root", right))
    elif fault.kind == "optics" and fault.truth["place"] == "link":
        ends = np.array(fault.rows)[:, None]
        if all(seen.shows(CASES["dirty_connector"], end) for end in ends):
            own = "{node}:{port}".format(**fault.truth["ports"][0])
            right = said.get("diagnosis") == settings["cause"]
            right &= settings["cause"] == "damaged_fibre" or said.get("act_at") == own
            check = "Optical faults with the right cause and end, where both ends' light is read"
            score.checks.append((check, right))


def _seconds(iso_time):
    return datetime.fromisoformat(iso_time).timestamp() - START if iso_time else np.inf


def explain(run):
    """Yield the lines of one run's story: its inputs, then what happened and what was said."""
    drawn = draw_run(run)
    recording, scenario = Recording(drawn, run.seed).run(), drawn.scenario
    yield str(scenario.model_dump(exclude={"job", "fault", "source_fault"}))
    yield f"plan: {drawn.has_plan}, jobs: {drawn.has_jobs}"
    lines = [
        (job.start, f"job {job.name} on {job.nodes[:7]} to {job.nodes[-7:]}, for {job.duration}")
        for job in scenario.job
    ]
    for truth in recording.emulator.truth():
        fault = _Fault(truth, recording.row_of)
        label = "harmless" if truth["harmless"] else "FAULT"
        lines.append((fault.start, f"{label} {fault}: {truth['settings']}"))
    for lie in recording.sources.truth():
        where = "{node}:{port}".format(**lie["ports"][0]) if lie["ports"] else "every port"
        text = (
            f"{lie['source']} lies, last at {_seconds(lie['end']):.0f} s: {lie['kind']} at {where}"
        )
        lines.append((_seconds(lie["start"]), f"{text}: {lie['settings']}"))
    said = Counter()
    for report in recording.reports:
        finding = report.finding
        said[report.time] += 1
        if said[report.time] > _MAX_LINES:
            continue
        text = f"incident {report.incident}, {finding.severity} {finding.kind}: {finding.summary}"
        lines.append((report.time, f"    said: {text}"))
    yield from (f"{time:7.0f} {text}" for time, text in sorted(lines, key=lambda x: x[0]))
    yield from judge(run, recording).notes
