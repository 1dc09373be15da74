"""Adds up the runs' scores, and prints them as Markdown."""

import statistics
from collections import Counter, defaultdict

from fabwatch.util.units import MINUTE
from tests.benchmarks.scorecard.cases import CASES

MIN_FOUND, MAX_FALSE, MAX_INCIDENTS = 0.99, 1.0, 1.1
_COLUMNS = ("Faults", "Found", "Median delay", "90th percentile", "Incidents per cause", "Hidden")


class Total:
    """The sum of some runs, for all cases or for one."""

    def __init__(self, scores, case=None):
        verdicts = [x for score in scores for x in score.verdicts if case in (None, x.case)]
        shown = [x for x in verdicts if not x.hidden]
        self.faults, self.hidden = len(shown), len(verdicts) - len(shown)
        self.delays = sorted(x.delay for x in shown if x.delay is not None)
        self.incidents = [n for x in scores for name, n in x.incidents if case in (None, name)]
        self.false = Counter(str(kind) for score in scores for kind in score.false)
        self.link_days = sum(score.link_days for score in scores)
        self.found = len(self.delays) / max(self.faults, 1)
        self.per_cause = statistics.fmean(self.incidents or [0])
        self.false_rate = 1e5 * self.false.total() / max(self.link_days, 1)

    def cells(self):
        delays = [
            f"{self.delays[int(share * len(self.delays))] / MINUTE:.1f} min" if self.delays else "-"
            for share in (0.5, 0.9)
        ]
        found = f"{self.found:.1%}" if self.faults else "-"
        per_cause = f"{self.per_cause:.2f}" if self.incidents else "-"
        return [f"{self.faults:,}", found, *delays, per_cause, f"{self.hidden:,}"]


def report(scores):
    total = Total(scores)
    rows = [[f"`{name}`", *Total(scores, name).cells()] for name in CASES]
    yield from _table(["Fault", *_COLUMNS], [x for x in rows if x[1] != "0" or x[-1] != "0"])
    for title, key in (("Sources", "`{.setup}`"), ("Sampled every", "{.interval} s")):
        groups = defaultdict(list)
        for score in scores:
            groups[key.format(score.run)].append(score)
        rows = [
            [name, *each.cells(), each.false.total(), f"{each.link_days:,.0f}"]
            for name, each in zip(groups, map(Total, groups.values()), strict=True)
        ]
        yield from _table([title, *_COLUMNS, "False warnings", "Healthy link-days"], rows)
    checks = defaultdict(list)
    for name, passed in (check for score in scores for check in score.checks):
        checks[name].append(passed)
    yield from (f"- {name}: {sum(x)} of {len(x)}." for name, x in sorted(checks.items()))
    for name, healthy in (("healthy", True), ("faulty", False)):
        part = Total([score for score in scores if score.run.healthy == healthy])
        kinds = "".join(f" {kind}: {count}." for kind, count in part.false.most_common())
        yield (
            f"- False warnings in {name} runs: {part.false.total()}"
            f" in {part.link_days:,.0f} healthy link-days.{kinds}"
        )
    yield ""
    yield (
        f"Found: {len(total.delays):,} of {total.faults:,}, or {total.found:.1%}"
        f" (target: {MIN_FOUND:.0%}). No reading could show {total.hidden:,} more."
    )
    yield (
        f"False warnings: {total.false.total()} in {total.link_days:,.0f} healthy link-days,"
        f" or {total.false_rate:.2f} per 100,000 (target: {MAX_FALSE:.0f})."
    )
    yield (
        f"Incidents per cause: {sum(total.incidents):,} for {len(total.incidents):,},"
        f" or {total.per_cause:.3f} (target: {MAX_INCIDENTS})."
    )


def _table(header, rows):
    for cells in (header, ["---"] * len(header), *rows):
        yield "| " + " | ".join(map(str, cells)) + " |"
    yield ""
