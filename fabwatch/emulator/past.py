"""Months of a fabric's failures and repairs, drawn as events. No counter or detector is run."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fabwatch.model.controls import Remark, Repair, RepairState
from fabwatch.model.cost import Cost, Waste
from fabwatch.model.estimate import Range
from fabwatch.model.event_log import EntryType, LogEntry
from fabwatch.model.finding import Finding, Severity, Subject
from fabwatch.model.incident import Impact, Incident, incident_key
from fabwatch.model.kinds import Kind
from fabwatch.model.link_record import LinkRecord, link_record
from fabwatch.model.remedy import Verb, at_port
from fabwatch.model.topology import Details
from fabwatch.model.wiring import Wiring
from fabwatch.util.units import DAY, HOUR, YEAR

# For each kind: its share of failures, its symptom and what it costs.
_KINDS = {
    Kind.FLAP: (0.4, "keeps going down", Waste.STALLS),
    Kind.BER_DRIFT: (0.2, "has a rising bit error ratio", Waste.RETRANSMISSION),
    Kind.LINK_ERRORS: (0.15, "has errors", Waste.RETRANSMISSION),
    Kind.OPTICS: (0.15, "is losing light", Waste.RETRANSMISSION),
    Kind.DEGRADED: (0.1, "runs at half speed", Waste.BANDWIDTH),
}
_MAX_LENGTH = 3 * DAY  # Of a failure, with its repair. The past ends with all of them resolved.
_RELAPSE_AFTER = 10 * DAY  # On average.
_MAINTENANCE_EVERY = 6 * DAY
_TECHNICIAN = "day-shift"


class Failure(NamedTuple):
    link: int  # Its lead port.
    kind: Kind
    at: float
    repairs: tuple[float, ...]  # When each was made. All but the last failed their test.
    replaces: bool  # The last repair was a new module.
    gpu_hours: float

    @property
    def ended(self) -> float:
        return self.repairs[-1] + HOUR


@dataclass(frozen=True, eq=False)
class EmulatedPast:
    """A past that ends with the modules in `details`. A new module is of its forerunner's batch."""

    wiring: Wiring
    details: Mapping[int, Details]
    start: float
    end: float
    seed: int = 0
    rate: float = 0.1  # Failures per link-year, before relapses.
    # By part and month of manufacture, how many times as often a link with such a module fails.
    bad_batches: Mapping[tuple[str | None, str | None], float] | None = None
    relapse: float = 0.2  # The share of failures that come back in the next weeks.
    spread: float = 1.0  # The variance of links' own rates, relative to their mean.

    @cached_property
    def links(self) -> dict[int, LinkRecord]:
        """Each link's present hardware, by lead port."""
        speeds = self.wiring.planned_gbps
        return {
            x: link_record(self.wiring, self.details, x, speeds.item(x))
            for x in self.wiring.links.tolist()
        }

    @cached_property
    def failures(self) -> list[Failure]:
        """The failures, in order of time."""
        random, bad = np.random.default_rng(self.seed), self.bad_batches or {}
        factors = [max(bad.get((x.part, x.made), 1) for x in y[:2]) for y in self.links.values()]
        rates = self.rate * np.array(factors, np.float64)
        if self.spread:
            rates *= random.gamma(1 / self.spread, self.spread, len(rates))
        last = self.end - _MAX_LENGTH
        counts = random.poisson(rates * max(last - self.start, 0) / YEAR)
        links = again = np.repeat(self.wiring.links, counts)
        times = later = self.start + random.random(len(links)) * (last - self.start)
        while len(again):
            later = later + _MAX_LENGTH + random.exponential(_RELAPSE_AFTER, len(again))
            relapses = (random.random(len(again)) < self.relapse) & (later < last)
            again, later = again[relapses], later[relapses]
            links, times = np.append(links, again), np.append(times, later)
        kinds = random.choice(len(_KINDS), len(links), p=[x[0] for x in _KINDS.values()])
        found, free_at = [], dict[int, float]()
        for at, link, kind in sorted(zip(times.tolist(), links.tolist(), kinds, strict=True)):
            if at > free_at.get(link, -math.inf):  # A link has one incident at a time.
                first, second = (at + HOUR * random.uniform(2, 30, 2).cumsum()).tolist()
                repairs = (first, second) if random.random() < 0.15 else (first,)
                is_new = bool(self.links[link].a.serial) and random.random() < 0.3 * len(repairs)
                lost = random.lognormal(2.5, 1)
                found.append(Failure(link, [*_KINDS][kind], at, repairs, is_new, lost))
                free_at[link] = found[-1].ended
        return found

    def hardware(self) -> Iterator[tuple[int, float, float | None, LinkRecord]]:
        """Yield each link with the times from and until which it had a set of modules."""
        replaced: dict[int, list[float]] = {}
        for failure in self.failures:
            if failure.replaces:
                replaced.setdefault(failure.link, []).append(failure.repairs[-1])
        for link, present in self.links.items():
            times = replaced.get(link, [])
            for number, since in enumerate([self.start, *times]):
                serial = self._serial(link, len(times) - number)
                record = present._replace(replaced=since if number else None)
                for side in "ab":
                    if (end := getattr(present, side)).serial == present.a.serial:
                        record = record._replace(**{side: end._replace(serial=serial)})
                yield link, since, times[number] if number < len(times) else None, record

    def incidents(self, fabric: str) -> Iterator[tuple[Incident, list[LogEntry]]]:
        """Yield each failure's incident, and its entries in the event log."""
        wiring, left = self.wiring, dict.fromkeys(self.links, 0)
        for failure in self.failures:
            left[failure.link] += failure.replaces
        for number, failure in enumerate(self.failures, 1):
            link, kind, at, repairs, replaces, lost = failure
            ends, (_, symptom, waste) = wiring.ends(link), _KINDS[kind]
            ports = tuple(wiring.ports[end] for end in ends)
            finding = Finding(
                *(kind, Severity.WARNING, Subject("link", link), ends, at),
                summary=f"{wiring.link_name(link)} {symptom}",
                cause="This is from an emulated past, which has no readings.",
                remedies=at_port(wiring, ends[0], Verb.CLEAN_AND_RESEAT, Verb.REPLACE_MODULE),
                evidence={},
            )
            remark = Remark(repairs[-1], _TECHNICIAN, "New module" if replaces else "Reseated")
            key = incident_key(fabric, "link", (port.identity for port in ports))
            incident = Incident(
                *(number, key, Severity.WARNING, at, at, failure.ended, ports, (), (finding,)),
                Impact(cost=Cost(hours_by_waste={waste: Range(lost / 3, lost, lost * 3)})),
                cable=self.links[link].cable,
                repair=Repair(RepairState.HELD, remark),
            )
            entries = list(_incident_entries(incident, repairs))
            if kind is Kind.DEGRADED:
                entries += self._speed_entries(incident, self.links[link].speed_gbps or 0)
            if replaces:
                entries.append(self._module_entry(incident, link, left[link]))
                left[link] -= 1
            yield incident, entries

    def maintenance(self) -> Iterator[LogEntry]:
        """Yield the entries of a regular maintenance window, which is on each host in turn."""
        hosts = [x.name for x, y in zip(self.wiring.nodes, self.wiring.is_host, strict=True) if y]
        times = np.arange(self.end - DAY, self.start, -_MAINTENANCE_EVERY).tolist()
        for number, at in enumerate(reversed(times), 1):
            host = hosts[number % len(hosts)]
            after = {"starts": at, "ends": at + 2 * HOUR, "kinds": [], "nodes": [host]}
            yield LogEntry(
                *(at, EntryType.SILENCE_ADDED, None, None, (), _TECHNICIAN, "BIOS update"),
                after=after | {"maintenance": True},
            )

    def _serial(self, link: int, modules_ago: int) -> str | None:
        serial = self.links[link].a.serial
        return f"{serial}-{modules_ago}" if modules_ago else serial

    def _module_entry(self, incident: Incident, link: int, modules_ago: int) -> LogEntry:
        assert incident.repair
        end, port = self.links[link].a, incident.ports[0]
        old, new = self._serial(link, modules_ago), self._serial(link, modules_ago - 1)
        module = {"port": port.to_json(), "vendor": end.vendor, "part": end.part}
        return LogEntry(
            *(incident.repair.remark.at, EntryType.MODULE_REPLACED, None, None, incident.ports),
            text=f"The module in {port} was replaced: {old} is now {new}.",
            before={"modules": [module | {"serial": old}]},
            after={"modules": [module | {"serial": new}]},
        )

    def _speed_entries(self, incident: Incident, full: float) -> Iterator[LogEntry]:
        assert incident.repair
        name = " ↔ ".join(map(str, incident.ports))
        changes = (incident.began_at, full, full / 2), (incident.repair.remark.at, full / 2, full)
        for at, old, new in changes:
            yield LogEntry(
                *(at, EntryType.SPEED_CHANGED, None, None, incident.ports),
                text=f"{name} changed from {old:g} Gb/s to {new:g} Gb/s.",
                before={"speed_gbps": old, "lanes": None},
                after={"speed_gbps": new, "lanes": None},
            )


def _incident_entries(incident: Incident, repairs: tuple[float, ...]) -> Iterator[LogEntry]:
    def entry(time: float, change: EntryType, **after: Any) -> LogEntry:
        text = incident.lead.summary
        return LogEntry(time, change, incident.id, None, incident.ports, None, text, None, after)

    assert incident.repair
    yield entry(incident.opened_at, EntryType.OPENED, kind=incident.kind, severity="warning")
    for at in repairs:
        is_last = at == repairs[-1]
        comment = incident.repair.remark.comment if is_last else "Reseated"
        yield replace(entry(at, EntryType.REPAIRED), by=_TECHNICIAN, text=comment)
        yield entry(at + HOUR, EntryType.REPAIR_HELD if is_last else EntryType.REPAIR_FAILED)
    yield entry(repairs[-1] + HOUR, EntryType.RESOLVED)
