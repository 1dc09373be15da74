"""Counts the readings that were left out, against their sources."""

from dataclasses import dataclass, field
from enum import StrEnum, auto

import numpy as np

from fabwatch.engine.common.port_arrays import Part
from fabwatch.model.rules.sources import BadReadingsRule
from fabwatch.model.state_codec import StateCodec
from fabwatch.model.wiring import Wiring
from fabwatch.util.arrays import Floats, Indices

_UNBROKEN = 1.5  # Of a port's spacing: bad readings this close together are one run.


class BadReason(StrEnum):
    ZERO = auto()
    OLD = auto()
    SPIKE = auto()
    IMPOSSIBLE = auto()
    SENTINEL = auto()
    CLOCK = auto()
    UNCONFIRMED = auto()


_WORDS = {
    BadReason.ZERO: "read 0, and then went on from where it was",
    BadReason.OLD: "went back to an older value",
    BadReason.SPIKE: "jumped, and then went back",
    BadReason.IMPOSSIBLE: "had a value that the link cannot reach",
    BadReason.SENTINEL: "read all ones",
    BadReason.CLOCK: "was wrong",
    BadReason.UNCONFIRMED: "jumped in its last reading, and the other end's did not",
}


@dataclass(slots=True)
class Record:
    """One source's recent bad readings. `bad` and `read` decay, and begin with the first."""

    last: float
    example: str = ""
    occasions: list[float] = field(default_factory=list)
    bad: float = 0.0
    read: float = 0.0


class BadReadings(Part):
    def __init__(self, rule: BadReadingsRule) -> None:
        self._rule = rule
        self._found: dict[str, list[tuple[BadReason, str, Indices]]] = {}  # In this step.
        self._read: dict[str, int] = {}  # In this step.
        self._settled_at = np.inf
        # By source and reason, one for each port of a reading. Replaced, never changed in place.
        self.counts: dict[str, dict[BadReason, int]] = {}
        self.records: dict[str, Record] = {}

    def sync_state(self, codec: StateCodec) -> None:
        self.counts = codec.value("counts", dict[str, dict[BadReason, int]], self.counts)
        self.records = codec.value("records", dict[str, Record], self.records)

    def add(self, source: str, reason: BadReason, value: str, ports: Indices) -> None:
        if ports.size:
            self._found.setdefault(source, []).append((reason, value, ports))

    def add_read(self, source: str, ports: int) -> None:
        self._read[source] = self._read.get(source, 0) + ports

    def end_step(self, now: float, wiring: Wiring, spacing: Floats) -> None:
        rule = self._rule
        for source, found in self._found.items():
            counts, counted = dict(self.counts.get(source, {})), np.zeros(len(wiring), np.bool_)
            record = self.records.setdefault(source, Record(-np.inf))
            for reason, _, ports in found:
                if new := int(np.count_nonzero(~counted[ports])):
                    counts[reason], counted[ports] = counts.get(reason, 0) + new, True
                    record.bad += new
            self.counts = {**self.counts, source: counts}
            reason, value, ports = found[0]
            record.example = f"{value} of {wiring.ports[ports[0]]} {_WORDS[reason]}"
            is_new = now - record.last > _UNBROKEN * spacing[ports[0]]
            if is_new or now - record.occasions[-1] >= rule.counts_again:
                record.occasions = [*record.occasions, now][-rule.times :]
            record.last = now
        fade = np.exp(-max(now - self._settled_at, 0) / (rule.times * rule.counts_again))
        for source, record in list(self.records.items()):
            record.bad *= float(fade)
            record.read = (record.read + self._read.get(source, 0)) * float(fade)
            if now - record.last > rule.within:
                del self.records[source]
        self._found, self._read, self._settled_at = {}, {}, now
