"""Seeded scenarios for the scorecard: faults of random size, among events that resemble them."""

import random
from pathlib import Path
from typing import get_args

from fabwatch.emulator.scenario import Congestion, Optics, Scenario
from fabwatch.formats.settings_file import validate

MINUTE, HOUR, DAY = 60, 3600, 86400
OPTICAL_CAUSES = get_args(Optics.model_fields["cause"].annotation)
ROOTS = get_args(Congestion.model_fields["root"].annotation)
WITHOUT_TRUNKS = ("nvl72",)


def faulty(fabric, seed, interval=60, hours=8, each=3):
    """`each` faults of every kind, and two congestion trees one after the other."""
    draw = random.Random(f"faulty {fabric} {seed}")
    first, last = 1.25 * HOUR, 0.5 * hours * HOUR
    longest_ramp = 0.4 * hours * HOUR

    def fault(kind, trunks=True, **keys):
        trunk = trunks and fabric not in WITHOUT_TRUNKS and draw.random() < 0.4
        return {
            "kind": kind,
            "start": draw.uniform(first, last),
            "on": "trunk" if trunk else "host",
        } | keys

    faults = []
    for _ in range(each):
        faults += [
            fault("flap", every=draw.uniform(1, 25) * MINUTE, down_for=draw.uniform(2, 28)),
            fault("link_down", duration=draw.uniform(20, 240) * MINUTE),
            fault("degraded", width=0.5 if fabric == "nvl72" else draw.choice([0.25, 0.5])),
            fault("ber_drift", decades=draw.uniform(1.5, 3), over=0),
            fault(
                "ber_drift", decades=draw.uniform(4, 6), over=draw.uniform(0.4, 1) * longest_ramp
            ),
            fault("link_errors", ratio=10 ** draw.uniform(-12, -10)),
        ]
        if fabric != "nvl72":
            for cause in draw.sample(OPTICAL_CAUSES, 2):
                size = {"db": draw.uniform(3.5, 6), "over": draw.uniform(0, 0.8) * longest_ramp}
                faults.append(fault("optics", fabric != "dragonfly", cause=cause, **size))
    if fabric == "two-sites":
        faults.append(fault("ber_drift", on="long_haul", decades=1.6, over=longest_ramp / 2))
    if fabric == "roce":
        faults.append(fault("ber_drift", decades=2, over=0, bursty=True))
    roots = [root for root in ROOTS if root != "hash_collision" or fabric not in WITHOUT_TRUNKS]
    for place, root in enumerate(draw.sample(roots, 2)):
        timing = {"start": first + place * 0.25 * hours * HOUR, "duration": 0.17 * hours * HOUR}
        faults.append(fault("congestion", False, root=root, stall=draw.uniform(0.2, 0.7), **timing))
    faults += [fault("weak_module", False, start=0)] * each * (fabric != "nvl72")
    faults += _harmless(draw, fabric, hours * HOUR, gaps=False)
    # The devices' tick is what fabwatch assumes, or 25 times shorter or longer.
    return _scenario(fabric, interval, hours * HOUR, faults, draw.choice([4e-9, 0.16e-9, 100e-9]))


def healthy(fabric, seed, interval=60, hours=72):
    draw = random.Random(f"healthy {fabric} {seed}")
    faults = _harmless(draw, fabric, hours * HOUR, gaps=True)
    return _scenario(fabric, interval, hours * HOUR, faults, draw.choice([4e-9, 0.16e-9, 100e-9]))


def _harmless(draw, fabric, seconds, gaps):
    days = max(1, round(seconds / DAY))

    def event(kind, **keys):
        return {"kind": kind, "start": draw.uniform(10 * MINUTE, seconds)} | keys

    def spread(kind, count, **keys):
        """One in each equal part of the run, so that two never merge into a real fault."""
        part = seconds / count
        return [
            event(kind, start=(at + draw.uniform(0.1, 0.6)) * part, **keys) for at in range(count)
        ]

    raw_ber = 1e-7 if fabric == "nvl72" else 4e-7  # Poor, but within its limit when warm.
    events = [event("poor_link", start=0, raw_ber=raw_ber), event("saturated", start=0)]
    events += spread("reboot", 2 * days, job="idle", duration=draw.uniform(4, 12) * MINUTE)
    events += spread("burst", 3 * days, stall=0.8, duration=draw.uniform(1, 4) * MINUTE)
    events += spread("warm_room", days, celsius=draw.uniform(5, 12))
    events += spread("collector_gap", days, duration=draw.uniform(5, 40) * MINUTE) * gaps
    for _ in range(days):
        events += [event("clear_counters"), event("lost_samples", share=draw.uniform(0.05, 0.3))]
        events += [event("shutdown", duration=draw.uniform(10, 90) * MINUTE), event("bounce")]
        events += [event("spike", decades=draw.uniform(1, 4)) for _ in range(5)]
        events += [event("retrain", decades=draw.uniform(0.2, 0.7)) for _ in range(2)]
    return events


def _scenario(fabric, interval, seconds, faults, tick):
    keys = {"fabric": fabric, "interval": interval, "duration": seconds, "wait_tick": tick}
    return validate(Scenario, keys | {"fault": faults}, Path())
