"""Scores the engine on seeded scenarios, beside fixed thresholds: `make scorecard`."""

import argparse
import multiprocessing
import statistics
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from datetime import datetime

from fabwatch.config.schema import load_config
from fabwatch.emulator.emulator import Emulator
from fabwatch.engine.engine import Engine
from fabwatch.model.snapshot import Inputs
from fabwatch.offline.analysis import run_analysis
from tests.benchmarks import scenarios
from tests.benchmarks.fixed_rules import FixedRules
from tests.support.rig import OnCall

FABRICS = ("default", "roce", "dragonfly", "nvl72", "two-sites")
KINDS = ("flap", "link_down", "degraded", "link_errors", "ber_drift", "optics", "congestion")
# A loose module's light is normal, so it shows as errors. Its diagnosis is scored all the same.
SHOWS_AS = {"loose_module": "ber_drift"}
REPORTED_SEED = 1000  # Thresholds are tuned on seeds below this, and reported on those from it up.


@dataclass
class Score:
    """By detector ("fabwatch" or "fixed") and kind."""

    link_days: float = 0
    delays: dict = field(default_factory=lambda: defaultdict(list))  # None: it was missed.
    false: Counter = field(default_factory=Counter)
    checks: dict = field(default_factory=lambda: defaultdict(list))
    notes: list = field(default_factory=list)

    def __iadd__(self, other):
        self.link_days += other.link_days
        self.false += other.false
        self.notes += other.notes
        for mine, theirs in ((self.delays, other.delays), (self.checks, other.checks)):
            for key, values in theirs.items():
                mine[key] += values
        return self

    def recall(self, who, kind):
        delays = self.delays[who, kind]
        return sum(delay is not None for delay in delays) / len(delays)

    def false_total(self, who):
        return sum(count for (whose, _), count in self.false.items() if whose == who)


def run(job):
    make, fabric, seed, options = job
    scenario, rules = make(fabric, seed, **options), load_config(None).rules
    emulator = Emulator(scenario, seed, 0)
    fixed = FixedRules(len(emulator.fabric.wiring))
    engine = _Recording(rules, scenario.interval)

    def steps():
        for index in range(int(scenario.duration / scenario.interval) + 1):
            batch = emulator.sample(index * scenario.interval)
            fixed.step(batch, scenario.interval)
            yield batch.time, [batch]

    run_analysis(rules, engine, steps(), Inputs(emulator.fabric.topology, emulator.jobs))
    score = _judge(emulator, engine, fixed)
    score.link_days = len(emulator.cabling.links) * scenario.duration / scenarios.DAY
    score.notes = [f"{make.__name__} {fabric} seed {seed}: {note}" for note in score.notes]
    return score


class _Recording(Engine):
    """Keeps when each link first had each kind of warning, and its latest evidence."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.alerts, self.evidence, self.pages, self.watched = {}, {}, [], set()
        self._on_call = OnCall()

    def step(self, now, batches, inputs):
        snapshot, events = super().step(now, batches, inputs)
        for incident in snapshot.incidents:
            for finding in incident.findings:
                for link in {port // 2 for port in finding.ports}:
                    if finding.severity != "info":
                        self.alerts.setdefault((finding.kind, link), now)
                        self.evidence[finding.kind, link] = finding.evidence
                    elif finding.kind == "outlier":
                        self.watched.add(link)
        self.pages += [x for kind, x in self._on_call.hears(events) if kind == "opened"]
        return snapshot, events


def _judge(emulator, engine, fixed):
    score = Score()
    link_of = {end[:2]: n for n, link in enumerate(emulator.cabling.links) for end in link[:2]}
    faults = [
        (fault, link_of[fault["ports"][0]["node"], fault["ports"][0]["port"]])
        for fault in emulator.truth()
        if fault["ports"]
    ]
    real = [(x, link) for x, link in faults if not x["harmless"] or x["kind"] == "weak_module"]
    began = {link: _seconds(fault["start"]) for fault, link in real}
    alerts = {"fabwatch": engine.alerts, "fixed": {}}
    for time, kind, link in fixed.alerts:
        if time >= began.get(link, float("inf")):
            alerts["fixed"].setdefault((kind, link), time)
        else:
            score.false["fixed", kind] += 1
    for incident in engine.pages:
        if not any(port // 2 in began for port in incident.lead.ports):
            score.false["fabwatch", incident.kind] += 1
            score.notes.append(
                f"false {incident.kind} at {incident.opened_at}: {incident.lead.summary}"
            )

    for fault, link in faults:
        if fault["kind"] == "weak_module":
            quiet = not any((kind, link) in engine.alerts for kind in KINDS)
            score.checks["weak modules on the watch list"].append(link in engine.watched)
            score.checks["weak modules that no other detector raises"].append(quiet)
        elif not fault["harmless"]:
            _judge_fault(score, fault, link, alerts, engine.evidence)
    involved = {link for _, link in faults}
    score.false["watch list", "outlier"] = len(engine.watched - involved)
    return score


def _judge_fault(score, fault, link, alerts, evidence):
    kind, settings, start = fault["kind"], fault["settings"], _seconds(fault["start"])
    shown = SHOWS_AS.get(settings.get("cause"), kind)
    for who, raised in alerts.items():
        found = raised.get((shown, link))
        score.delays[who, kind].append(None if found is None or found < start else found - start)
        if kind == "ber_drift" and settings["over"] and fault["first_uncorrected_at"]:
            early = found is not None and found < _seconds(fault["first_uncorrected_at"])
            score.checks[f"ramps flagged before their first uncorrected error, {who}"].append(early)
    if score.delays["fabwatch", kind][-1] is None:
        score.notes.append(f"missed {kind} at {start:.0f} on {fault['ports'][0]}: {settings}")
        return
    said = evidence[shown, link]
    if kind == "congestion":
        right, check = said["root"] == settings["root"], "congestion roots of the right sort"
    elif kind == "optics":
        end = "{node}:{port}".format(**fault["ports"][0])
        either_end = settings["cause"] == "damaged_fibre"
        right = said.get("diagnosis") == settings["cause"] and (either_end or said["act_at"] == end)
        check = "optical faults with the right cause and end"
    else:
        return
    score.checks[check].append(right)
    score.notes += [] if right else [f"misjudged {settings} as {said}"]


def _seconds(iso_time):
    return datetime.fromisoformat(iso_time).timestamp()


def score_all(jobs, workers=2):
    total = Score()
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        for score in pool.map(run, jobs):
            total += score
    return total


def suites(seed):
    faulty, healthy = scenarios.faulty, scenarios.healthy
    return {
        "60 s": (
            [(faulty, fabric, seed + n, {}) for fabric in FABRICS for n in range(12)],
            [(healthy, "three-level", seed + n, {}) for n in range(2)]
            + [(healthy, fabric, seed + n, {}) for fabric in FABRICS for n in range(2)],
        ),
        "5 min": (
            [
                (faulty, x, seed + n, {"interval": 300, "hours": 16})
                for x in FABRICS
                for n in range(4)
            ],
            [
                (healthy, x, seed + n, {"interval": 300, "hours": 168})
                for x in FABRICS
                for n in range(1)
            ],
        ),
        "1 s": (
            [(faulty, "two-sites", seed + n, {"interval": 1, "hours": 4}) for n in range(2)],
            [(healthy, x, seed, {"interval": 1, "hours": 4}) for x in ("two-sites", "dragonfly")],
        ),
    }


def report(title, faulty, healthy):
    print(f"\n## Sampled every {title} (emulated)\n")
    print("| Kind | Faults | Found | Median delay | False | Fixed rules: found | Delay | False |")
    print("|---" * 8 + "|")
    for kind in KINDS:
        cells = [kind, len(faulty.delays["fabwatch", kind])]
        for who in ("fabwatch", "fixed"):
            found = [delay for delay in faulty.delays[who, kind] if delay is not None]
            delay = f"{statistics.median(found) / 60:.1f} min" if found else "-"
            cells += [f"{faulty.recall(who, kind):.1%}", delay, f"{healthy.false[who, kind]:,}"]
        print("| " + " | ".join(map(str, cells)) + " |")
    print()
    for name, score in (("healthy", healthy), ("faulty", faulty)):
        print(
            f"- False warnings in {score.link_days:,.0f} link-days of {name} runs:"
            f" {score.false_total('fabwatch')}; by fixed rules, {score.false_total('fixed'):,}."
            f" Healthy links put on the watch list: {score.false_total('watch list')}."
        )
    for name, results in sorted(faulty.checks.items()):
        print(f"- {name.capitalize()}: {sum(results)} of {len(results)}.")
    for note in (healthy.notes + faulty.notes)[:40]:
        print(f"  {note}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=REPORTED_SEED, help="the first seed")
    parser.add_argument("--only", choices=suites(0), help="one sampling interval")
    arguments = parser.parse_args()
    for title, (faulty, healthy) in suites(arguments.seed).items():
        if arguments.only in (None, title):
            report(title, score_all(faulty), score_all(healthy))


if __name__ == "__main__":
    main()
