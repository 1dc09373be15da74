"""Two weeks of a small fabric, through the real engine and store, for the reports' tests."""

import asyncio
from dataclasses import replace
from pkgutil import resolve_name

from fabwatch.model.controls import Remark, Silence
from fabwatch.model.job import JobThroughput, Measure
from fabwatch.model.snapshot import DaemonHealth
from fabwatch.model.topology import Details, Module
from fabwatch.store.database import Database
from fabwatch.store.records import Records
from fabwatch.util.units import DAY, HOUR
from fabwatch.web.answers import report
from fabwatch.web.requests import ReportQuery
from tests.support.rig import HALF, Rig, job

SERIAL = "1E5"
VENDOR = "<img src=x>"


class StoredRig(Rig):
    def __init__(self, folder, **options):
        super().__init__(**options)
        self.database = Database(folder)
        self.records, self.step_seconds = Records(self.database), None

    def step(self, count=1, each=None):
        for _ in range(count):
            if self.step_seconds:
                pace = JobThroughput(
                    self.now, Measure.STEP_SECONDS, self.step_seconds, "train", None
                )
                self.inputs["paces"] = (pace,)
            told = len(self.events)
            super().step(each=each)
            self.records.put(self.now, self.records.rows_for(self.snapshot, self.events[told:]))
        return self

    def hours(self, hours):
        return self.minutes(60 * hours)

    def report(self, **asked):
        asyncio.run(self.database.commit())
        health, asked = DaemonHealth("0", "lab", 60, 0), ReportQuery(**asked).model_dump()
        return report(self.snapshot, health, self.records, asked, self.analyse)

    def analyse(self, function, *arguments):
        """As the worker does, but in this process."""
        return resolve_name(f"fabwatch.analytics.{function}")(self.records.reader(), *arguments)


def fortnight(folder):
    rig = StoredRig(folder, rails=2, interval=HOUR, jobs=(job(),))
    racked = (node._replace(rack=f"R{node.name[1]}") for node in rig.plan.nodes)
    rig.plan = replace(rig.plan, nodes=tuple(racked))
    rig.details["h1:mlx5_0"] = Details(Module(VENDOR, "MMA4Z00", SERIAL))
    rig.step_seconds, began = 1.0, rig.now

    def until(day):
        rig.hours((began + day * DAY - rig.now) / HOUR)

    def slow(link, hours):
        rig.set_link(link, **HALF)
        rig.step_seconds = 1.25
        rig.hours(hours)

    def mend(link):
        rig.set_link(link, lanes=4, speed_gbps=400)
        rig.step_seconds = 1.0

    until(2)
    slow("h1:mlx5_0", 4)
    mend("h1:mlx5_0")
    until(9)
    slow("h2:mlx5_1", 6)
    mend("h2:mlx5_1")
    rig.tell("repaired")
    until(11)
    window = Silence(1, rig.now, rig.now + 4 * HOUR, Remark(rig.now), patterns=("h4",))
    rig.inputs["silences"] = (replace(window, maintenance=True),)
    until(13)
    rig.bounce("l0:51", 3)
    until(13.6)
    slow("h1:mlx5_0", 12)
    return rig
