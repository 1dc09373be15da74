"""Writes the tables of docs/metrics.md from a real scrape."""

import re
from dataclasses import replace
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from fabwatch.model.address_table import AddressTable
from fabwatch.model.addresses import AddressBook
from fabwatch.model.catalogue import COUNTERS, GAUGES
from fabwatch.model.cost import Measure, Observation
from fabwatch.model.estimate import NOTHING
from fabwatch.model.snapshot import DaemonHealth, ReceiverHealth
from fabwatch.model.source_health import SourceHealth
from fabwatch.model.subnet import Manager, ManagerState, Subnet
from fabwatch_exporters.metrics.exposition import MAX_AUTO_PORTS, Exposition, MetricsSettings
from tests.support.rig import START, Rig, job

PAGE = Path(__file__).parents[2] / "docs/metrics.md"

# A metric goes under the first heading whose pattern begins its name.
_SECTIONS = {
    "Cost": "gpu|money",
    "Incidents": "incident",
    "Actions": "links_isolated|hosts_drained|actions_|breaker_",
    "Jobs": "workload|unmatched|nameless",
    "Switches": "switch_",
    "Tiers": "tier_",
    "Ports and links": "port_|link_|links_",
    "Subnet managers": "subnet_",
    "Sources and receivers": "source_|notifications_",
    "The daemon": "",
}
# Ports, switches and incidents, each of which is on one link.
_FABRICS = ((4_080, 48, 5), (100_000, 1_300, 100), (600_000, 7_800, 5_000))


def every_metric():
    """A scrape in which everything is known of every port, with one of everything else."""
    rig = Rig(jobs=(job(),), impact={"price_per_gpu_hour": 2})
    rig.sources = (
        SourceHealth("rig", START, last_success=START + 1e6, duration=1, targets=1, failing=0),
    )
    rig.plan = replace(rig.plan, links=tuple(x._replace(cable="c") for x in rig.plan.links))
    light = {
        name: 1 for name in GAUGES if re.fullmatch("pcie.*|.x_power_dbm|bias.*|temp.*e_c.*", name)
    }
    for name in rig.peer:
        rig.rate(name, **dict.fromkeys(COUNTERS, 0) | {"rx_bits": 4e11})
        rig.set(name, **light, effective_ber=0, osnr_db=35, active=1, sm_lid=1)
    rig.minutes(20).bounce("l0:1", 2)
    snapshot = rig.step().snapshot
    observed = Observation("train", next(iter(Measure)), 1, 1, 0, NOTHING, True)
    snapshot = replace(snapshot, jobs=(replace(snapshot.jobs[0], observed=observed),))
    ports = tuple(x._replace(guid=1, number=1) for x in snapshot.wiring.ports)
    wiring = replace(snapshot.wiring, ports=ports)
    table = AddressTable.from_subnet(*[[1] * len(ports)] * 4)
    snapshot = replace(snapshot, wiring=wiring, addresses=AddressBook(wiring, {"rig": table}))
    subnet = Subnet("rig", (Manager(1, 1, 0, ManagerState.MASTER, "s1"),))
    snapshot = replace(snapshot, subnets=(subnet,))
    daemon = DaemonHealth("1", "default", 10, 0.1, (ReceiverHealth("chat", 0, 0, 0, 0, None),))
    return Exposition(MetricsSettings(ports="all")).render(snapshot, daemon).decode()


def updated(page):
    families = list(text_string_to_metric_families(every_metric()))
    ours = [each for each in families if each.name.startswith("fabwatch_")]
    unsampled = [each.name for each in ours if not each.samples]
    assert not unsampled, f"give these a value in every_metric(): {unsampled}"
    for name, text in (("counts", _counts(ours)), ("metrics", _metrics(ours))):
        opening = f"<!-- generated: {name} -->\n"
        before, rest = page.split(opening)
        page = before + opening + text + rest[rest.index("<!-- end -->") :]
    return page


def _metrics(families):
    rows = {heading: [] for heading in _SECTIONS}
    for family in families:
        sample = family.samples[0]
        heading = next(x for x, y in _SECTIONS.items() if re.match(f"fabwatch_({y})", sample.name))
        labels = ", ".join(f"`{name}`" for name in sample.labels)
        rows[heading].append(f"| `{sample.name}` | {labels} | {family.documentation} |\n")
    head = "| Metric | Labels | Meaning |\n|---|---|---|\n"
    return "\n".join(f"### {name}\n\n{head}{''.join(lines)}" for name, lines in rows.items())


def _counts(families):
    def having(pattern):
        return [each for each in families if re.match(f"fabwatch_({pattern})_", each.name)]

    several = ("port", "link", "switch", "tier", "incident", "workload", "source", "notifications")
    port, link, switch, tier, incident, run, source, receiver = (len(having(x)) for x in several)
    fixed = sum(len(each.samples) for each in families if each not in having("|".join(several)))
    lines = [
        f"There are at most {port} series a port, {link} a link, {switch} a switch, {tier} a level"
        f" of a tier, {incident} an incident,\n{run} a job, {source} a source and {receiver} a"
        f" receiver, and {fixed} more. So with three levels of links and 100 jobs, at most:\n",
        "| Ports | Switches | Incidents | `all` | `incidents` | `none` | `auto` |",
        "|---|---|---|---|---|---|---|",
    ]
    for ports, switches, incidents in _FABRICS:
        none = fixed + switches * switch + 3 * tier + incidents * incident + 100 * run
        none += source + receiver
        auto = ports if ports <= MAX_AUTO_PORTS else min(2 * incidents, MAX_AUTO_PORTS)
        choices = (none + x * port + x // 2 * link for x in (ports, 2 * incidents, 0, auto))
        lines.append("".join(f"| {x:,} " for x in (ports, switches, incidents, *choices)) + "|")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(updated(PAGE.read_text()))
