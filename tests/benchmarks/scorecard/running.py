"""Runs the engine on one scenario, and records what it tells people."""

from datetime import UTC, datetime
from typing import NamedTuple

from fabwatch.collectors.base import CollectorContext
from fabwatch.collectors.emulator import EmulatorCollector
from fabwatch.config.schema import load_config
from fabwatch.emulator.emulator import Emulator
from fabwatch.emulator.sources import EmulatedSources
from fabwatch.engine.engine import Engine
from fabwatch.model.finding import Finding, Severity
from fabwatch.model.snapshot import Inputs
from fabwatch.offline.analysis import run_analysis

START = datetime(2026, 1, 1, tzinfo=UTC).timestamp()
_DIAGNOSIS = ("root", "diagnosis", "act_at")


class Report(NamedTuple):
    """A finding, when it first said this. Its links are the emulator's."""

    time: float  # Seconds from the start.
    incident: int
    finding: Finding
    warns: bool
    links: frozenset[int]
    act_on: frozenset[int]  # The links that its incident says to act on.


class Recording:
    def __init__(self, drawn, seed):
        self.drawn, self.emulator = drawn, Emulator(drawn.scenario, seed, START)
        self.sources = EmulatedSources(self.emulator, seed, START)
        cabling = self.emulator.cabling.links
        ends = (end for link in cabling for end in link[:2])
        self.row_of = {(end.node, end.port): row for row, end in enumerate(ends)}
        self.reports: list[Report] = []
        self.pages: dict[int, Report] = {}  # By incident: its lead when it first warned.
        self._said = set()

    def run(self):
        scenario, emulator, rules = self.drawn.scenario, self.emulator, load_config(None).rules
        context = CollectorContext(lambda: START, scenario.interval)
        collector = EmulatorCollector(emulator, self.sources, context)
        samples = int(scenario.duration / scenario.interval) + 1
        times = (START + index * scenario.interval for index in range(samples))
        inputs = Inputs(
            emulator.fabric.topology if self.drawn.has_plan else None,
            emulator.jobs if self.drawn.has_jobs else None,
        )
        steps = ((time, collector.read(time)) for time in times)
        run_analysis(rules, Engine(rules, scenario.interval), steps, inputs, self._record)
        return self

    def _record(self, snapshot):
        for incident in snapshot.incidents:
            warns = incident.severity is not Severity.INFO
            if warns and incident.id not in self.pages:
                self.pages[incident.id] = self._report(snapshot, incident, incident.lead)
            for finding in incident.findings:
                said = incident.id, warns, incident.lead.ports, finding.kind, finding.severity
                said += finding.ports, *map(finding.evidence.get, _DIAGNOSIS)
                if said not in self._said:
                    self._said.add(said)
                    self.reports.append(self._report(snapshot, incident, finding))

    def _report(self, snapshot, incident, finding):
        warns = Severity.INFO not in (incident.severity, finding.severity)
        links = self._links(snapshot.wiring.ports[port] for port in finding.scope)
        act_on = self._links(incident.ports or incident.affected_ports)
        return Report(snapshot.time - START, incident.id, finding, warns, links, act_on)

    def _links(self, ports):
        return frozenset(self.row_of[port.node, port.port] // 2 for port in ports)
