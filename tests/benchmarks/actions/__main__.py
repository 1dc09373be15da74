"""Scores actions: whether they are safe, and what they save. `make action-score` prints it."""

import argparse
import asyncio
import sys
from collections import Counter

from fabwatch.model.actions import ActionState
from fabwatch.util.units import HOUR
from tests.benchmarks.actions import account
from tests.benchmarks.actions.month import Month, Run, Shape
from tests.benchmarks.actions.safety import ABORTS, CUTS_OFF, NO_LEGAL_ROUTE, run_cases

_PLACES = (account.HOST, account.TRUNK)
_CAUSES = (
    account.FLAPS,
    account.ERRORS,
    account.BANDWIDTH,
    account.REROUTES,
    account.IDLE,
    account.ABORTS,
)


def row(*cells):
    texts = (f"{x:,.0f}" if isinstance(x, int | float) else x for x in cells)
    print(f"| {' | '.join(texts)} |", flush=True)


def heading(*names):
    print()
    row(*names)
    print("|---" * len(names) + "|")


async def score_safety(seeds):
    counts, violations = await run_cases(seeds)
    harms = ABORTS, CUTS_OFF, NO_LEGAL_ROUTE
    columns = "allowed", ABORTS, CUTS_OFF, "refused", *(f"refused: {x}" for x in harms)
    heading(f"Isolations in {len(seeds):,} cases", *columns)
    for who in dict.fromkeys(sorted(who for who, _ in counts)):
        row(who, *(counts[who, column] for column in columns))
    print("", *violations, sep="\n", flush=True)
    return not violations


async def score_savings(seeds, shape, routings):
    pairs, done = {}, Counter()  # GPU-hours without and with, by account, routing and seed.
    for seed in seeds:
        month = Month(seed, shape)
        lost, without = account.Account(month).lost, Run(month).unwatched().intervals
        for routing in routings:
            run = await Run(month).watched(routing, ["isolate", "drain"])
            for share in (account.TIMEOUT_SHARE, 0):
                pairs[share, routing, seed] = lost(without, share), lost(run.intervals, share)
            taken = (x for x in run.actions if x.state is ActionState.DONE)
            counts = run.counts + Counter(f"{x.verb.past} by {x.by}" for x in taken)
            done.update({(routing, what): count for what, count in counts.items()})
            links = len({link for link, _ in month.faults})
            print(f"Seed {seed}, {routing}: {links} faulty links; {dict(counts)}", file=sys.stderr)
    for share in (account.TIMEOUT_SHARE, 0):
        print(f"\nGPU-hours, if a share {share:g} of lost packets waits for a timeout:")
        heading("Routing", "Seed", "Without", "With", "Saved", *_PLACES, "Saved, but for idle GPUs")
        totals = {routing: (Counter(), Counter()) for routing in routings}
        for routing, (before, after) in totals.items():
            for seed in seeds:
                _savings(routing, str(seed), *pairs[share, routing, seed])
                before.update(pairs[share, routing, seed][0])
                after.update(pairs[share, routing, seed][1])
            _savings(routing, "All", before, after)
        heading("Place", "Cause", "Without", *routings)
        columns = totals[routings[0]][0], *(after for _, after in totals.values())
        for key in ((place, cause) for place in _PLACES for cause in _CAUSES):
            row(*key, *(each[key] for each in columns))
    heading("Done", *routings)
    for what in sorted({what for _, what in done}):
        row(what, *(done[routing, what] for routing in routings))


def _savings(routing, seed, before, after):
    def saved(is_counted):
        cost, left = (sum(y for x, y in each.items() if is_counted(*x)) for each in (before, after))
        return f"{1 - left / cost:.0%}" if cost else "-"

    by_place = (saved(lambda place, _, own=each: place == own) for each in _PLACES)
    net, gross = saved(lambda *_: True), saved(lambda _, cause: cause != account.IDLE)
    row(routing, seed, before.total(), after.total(), net, *by_place, gross)


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=1000, help="random cases of safety")
    parser.add_argument("--first-case", type=int, default=0)
    parser.add_argument("--seeds", type=int, nargs="*", default=[1, 2, 3], help="a month for each")
    parser.add_argument("--routing", nargs="+", default=["adaptive", "unknown"])
    parser.add_argument("--job-hours", type=float, nargs=2, metavar=("SHORTEST", "LONGEST"))
    given, shape, is_safe = parser.parse_args(), Shape(), True
    if given.job_hours:
        shape = shape._replace(job_seconds=tuple(x * HOUR for x in given.job_hours))
    if given.cases:
        is_safe = await score_safety(range(given.first_case, given.first_case + given.cases))
    if given.seeds:
        await score_savings(given.seeds, shape, given.routing)
    return not is_safe


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
