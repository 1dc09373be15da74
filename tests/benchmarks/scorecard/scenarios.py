"""Draws each run: a fabric, its jobs and sources, its faults, and events that resemble faults."""

import math
import random
from functools import cache
from pathlib import Path
from typing import NamedTuple

from fabwatch.emulator.scenario import Scenario
from fabwatch.emulator.shapes import build_fabric
from fabwatch.formats.settings_file import validate
from fabwatch.util.units import DAY, HOUR, MINUTE
from tests.benchmarks.scorecard import setups
from tests.benchmarks.scorecard.cases import CASES
from tests.benchmarks.scorecard.setups import ETHERNET, NVLINK, SETUPS

# By the seconds between samples:
_FAULTY_HOURS = {1: 2.75, 10: 4.5, 60: 8, 300: 12}
_HEALTHY_HOURS = {1: 1, 10: 3, 60: 8, 300: 72}
_LEARNING = 70 * MINUTE  # Faults begin after this, or were there from the start.
_WIDE_LASTS = 45 * MINUTE
_FAULTS_PER_RUN = 7
_NEED_PAUSES = ("pause_storm", "slow_receiver")


class Run(NamedTuple):
    setup: str
    interval: int
    healthy: bool
    seed: int
    only: tuple[str, ...] = ()  # Inject only these cases.

    @property
    def name(self):
        return f"{self.setup}/{self.interval}/{'healthy' if self.healthy else 'faulty'}/{self.seed}"


class Drawn(NamedTuple):
    scenario: Scenario  # Each fault that is scored is named `CASE NUMBER`.
    has_plan: bool
    has_jobs: bool


def draw_run(run):
    draw, setup = random.Random(run.name), SETUPS[run.setup]
    seconds = (_HEALTHY_HOURS if run.healthy else _FAULTY_HOURS)[run.interval] * HOUR
    large = run.healthy and run.interval > MINUTE
    fabrics = (setups.LARGE_FABRICS if large else setups.FABRICS)[setup.technology]
    fabric = draw.choice(fabrics[:2] if run.interval == 1 else fabrics)
    if large:  # In turn, so that the link-days add up to about the same from any first seed.
        fabric = fabrics[run.seed % len(fabrics)]
    keys = {
        "fabric": fabric,
        "interval": run.interval,
        "duration": seconds,
        # The devices' tick is what fabwatch assumes, or 25 times shorter or longer.
        "wait_tick": draw.choice([4e-9, 0.16e-9, 100e-9]),
        "pfc": setup.technology is not ETHERNET or draw.random() < 0.7,
        "plan_racks": draw.random() < 0.5,
        "plan_speeds": draw.random() < 0.5,
    }
    has_plan, has_jobs = draw.random() < 0.7, draw.random() < 0.8
    keys |= setups.draw_sources(draw, setup, seconds)
    jobs, reboots = _jobs(draw, fabric, seconds)
    harmless = reboots + _harmless(draw, setup.technology, seconds, run.healthy)
    faults = [] if run.healthy else _faults(draw, run, seconds, keys["pfc"])
    keys |= {"job": jobs, "fault": faults + harmless}
    return Drawn(validate(Scenario, keys, Path()), has_plan, has_jobs)


@cache
def _hosts_and_rails(fabric):
    built = build_fabric(fabric)
    return built.hosts, built.rails


def _jobs(draw, fabric, seconds):
    """Two jobs run throughout, and short ones follow each other. Their hosts may then reboot."""
    hosts, rails = _hosts_and_rails(fabric)
    quarter, idle = len(hosts) // 4, max(1, len(hosts) // 16)

    def job(name, nodes, **keys):
        timing = {"checkpoint_every": draw.uniform(20, 90) * MINUTE}
        timing["checkpoint_for"] = draw.uniform(10, 120)
        share = {"comm_share": draw.uniform(0.1, 0.35)}
        return {"name": name, "nodes": ",".join(nodes)} | share | timing | keys

    some_rails = {"rails": list(range(rails // 2))} if fabric != "nvl72" else {}
    jobs = [job("main", hosts[quarter : 3 * quarter]), job("second", hosts[:quarter], **some_rails)]
    rest, reboots, start = hosts[3 * quarter : -idle], [], 0.0
    while start < seconds:
        name, duration = f"short{len(jobs)}", draw.uniform(1, 8) * HOUR
        jobs.append(job(name, rest, start=start, duration=duration))
        if draw.random() < 0.5:
            after = {"job": name, "after_job": True, "start": draw.uniform(0, MINUTE)}
            reboots.append({"kind": "reboot", "hosts": min(8, len(rest))} | after)
        start += duration + draw.uniform(10, 40) * MINUTE
    return jobs, reboots


def _faults(draw, run, seconds, pfc):
    """Draw faults that overlap in time. What the sources can see plays no part in the draw."""
    technology, last = SETUPS[run.setup].technology, seconds - _WIDE_LASTS
    names = [
        name
        for name, case in CASES.items()
        if name in (run.only or CASES)
        and technology in case.technologies
        and case.lasts < last - _LEARNING
        and (pfc or name not in _NEED_PAUSES)
    ]
    draw.shuffle(names)
    local = [name for name in names if not CASES[name].wide][:_FAULTS_PER_RUN]
    wide = [name for name in names if CASES[name].wide][:1]
    faults = []
    for name in local + wide:
        case, keys = CASES[name], {"name": f"{name} {len(faults)}", "start": last}
        if not case.wide:
            keys["start"] = draw.uniform(_LEARNING, last - case.lasts)
            keys["duration"] = case.lasts * draw.uniform(1, 3)
        keys["job"] = draw.choice(["main", "second"])
        if case.anywhere:
            keys["far_end"] = draw.random() < 0.5
            if technology is not NVLINK and draw.random() < 0.4:
                keys |= {"on": "trunk", "job": "main"}
        keys |= case.keys(draw)
        if keys["start"] == 0:
            del keys["duration"]
        if technology is NVLINK and "width" in keys:
            keys["width"] = 0.5  # It has two lanes.
        faults.append(keys)
        if name == "two_incasts":
            faults.append(keys | {"name": f"{name} {len(faults)}", "same_switch_as": keys["name"]})
    if technology is not NVLINK and not run.only:
        faults.append({"kind": "weak_module"})
    return faults


def _harmless(draw, technology, seconds, healthy):
    days = math.ceil(seconds / DAY)

    def event(kind, **keys):
        return {"kind": kind, "start": draw.uniform(10 * MINUTE, seconds)} | keys

    def spread(kind, count, **keys):
        """One in each equal part of the run, so that two never merge into a real fault."""
        part = seconds / count
        return [
            event(kind, start=(at + draw.uniform(0.1, 0.6)) * part, **keys) for at in range(count)
        ]

    raw_ber = 1e-7 if technology is NVLINK else 4e-7  # Poor, but within its limit when warm.
    events = [event("poor_link", start=0, raw_ber=raw_ber), event("saturated", start=0)]
    events += spread("reboot", days, job="idle", duration=draw.uniform(4, 12) * MINUTE)
    events += spread("burst", 2 * days, stall=0.8, duration=draw.uniform(1, 4) * MINUTE)
    events += spread("warm_room", days, celsius=draw.uniform(5, 12))
    if healthy:  # These would hide a fault for much of its life.
        events += spread("collector_gap", days, duration=draw.uniform(5, 40) * MINUTE)
        events += spread("all_to_all", days, job="main", stall=draw.uniform(0.1, 0.25))
    for _ in range(days):
        events += [event("clear_counters"), event("lost_samples", share=draw.uniform(0.05, 0.3))]
        events += [event("shutdown", duration=draw.uniform(10, 90) * MINUTE), event("bounce")]
        events += [event("spike", decades=draw.uniform(1, 4)) for _ in range(5)]
        events += [event("retrain", decades=draw.uniform(0.2, 0.7)) for _ in range(2)]
    return events
