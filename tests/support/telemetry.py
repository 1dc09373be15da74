"""What the tests of gNMI and of exporters share."""

import json
from pathlib import Path

from fabwatch.collectors.base import CollectorContext
from fabwatch.config.schema import Config
from fabwatch.engine.engine import Engine
from fabwatch.formats.settings_file import validate
from fabwatch.model.snapshot import Inputs
from fabwatch.offline.inspection import inspect
from fabwatch.offline.inspection.contents import Contents
from tests.support.rig import START, rules

INTERVAL = 10


def ports_of(batch):
    """Each port as `inspect` shows it, by name, with its values beside its other fields."""
    listed = Contents("", values=batch).to_json(4e-9)["ports"]
    return {f"{each['node']}:{each['port']}": each | each["values"] for each in listed}


def links_of(topology):
    return {frozenset((str(link.a), str(link.b))) for link in topology.links}


def gnmic(leaves):
    """As `gnmic subscribe` prints them."""
    updates = ([{"Path": path, "values": {"leaf": value}}] for path, value in leaves.items())
    return "\n".join(json.dumps({"source": "leaf1:6030", "updates": x}, indent=2) for x in updates)


def inspected(folder, text):
    (folder / "saved").write_bytes(text.encode())
    return inspect(folder / "saved", START)


class Bench:
    """Collectors from config sections, and the real engine, on a clock that the test moves."""

    def __init__(self):
        self.now, self.collectors = START, []
        self.engine = Engine(rules(), INTERVAL)

    def add(self, **section):
        (settings,) = validate(Config, {"collector": [section]}, Path()).collector
        name = f"{settings.type}{len(self.collectors)}"
        self.collectors.append(settings.build(name, CollectorContext(lambda: self.now, INTERVAL)))
        return self.collectors[-1]

    def step(self, *batches):
        self.snapshot, _ = self.engine.step(self.now, batches, Inputs())
        self.now += INTERVAL

    def total(self, name, value):
        (row,) = [row for row, x in enumerate(self.snapshot.wiring.ports) if str(x) == name]
        return self.snapshot.totals[value][row]

    @property
    def incidents(self):
        return [(x.kind, x.severity, set(map(str, x.ports))) for x in self.snapshot.incidents]

    async def __aenter__(self):
        return self

    async def __aexit__(self, *failure):
        for collector in self.collectors:
            await collector.close()
