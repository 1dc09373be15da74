"""All that a detector is given."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from fabwatch.engine.impact.placement import Placement
from fabwatch.engine.light import Light
from fabwatch.engine.outages.ledger import Ledger
from fabwatch.engine.readings import ErrorSample, Readings
from fabwatch.model.arrays import Bools, Indices
from fabwatch.model.finding import Finding, Subject
from fabwatch.model.snapshot import Inputs
from fabwatch.model.wiring import Wiring


@dataclass(eq=False)
class Step:
    now: float
    interval: float
    wiring: Wiring
    readings: Readings
    ledger: Ledger
    placement: Placement
    light: Light
    inputs: Inputs
    recabled: Indices  # Ports that have a new peer, whose past says nothing any more.
    findings: list[Finding] = field(default_factory=list)  # From the detectors that ran earlier.

    def subject(self, port: int) -> Subject:
        return Subject("link", int(self.wiring.link_of[port]))

    def steady(self, sample: ErrorSample) -> Bools:
        """The ports that were up throughout a sample. A link that trains makes errors."""
        undisturbed = self.ledger.disturbed_at <= sample.at - sample.span + self.interval / 2
        steady: Bools = undisturbed & ~np.isnan(sample.errors) & self._not_down
        return steady

    @cached_property
    def _not_down(self) -> Bools:
        not_down: Bools = self.readings.latest("up") != 0
        return not_down
