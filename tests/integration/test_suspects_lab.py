"""Suspect links, read between sweeps on a simulated fabric with a real opensm."""

from contextlib import asynccontextmanager

import pytest

from fabwatch.collectors.infiniband import suspects as reading
from fabwatch.config.schema import Config
from fabwatch.daemon.app import Daemon
from fabwatch.model.controls import Command, Remark
from tests.support import processes
from tests.support.rig import START

HOST_LINK, TRUNK = ("leaf02", 2), ("leaf02", 35)


class Site:
    """The daemon in this process, on a clock that the test sets."""

    speed = 1.0

    def __init__(self, lab, folder):
        self.lab, self.time = lab, START
        keys = {"collector": [{"type": "infiniband", "forwarding_tables": False}]}
        self.daemon = Daemon(Config.model_validate(keys | {"state_dir": folder}), self)
        self.monitor = self.daemon.monitor

    def now(self):
        return self.time

    async def sweep(self, seconds=10):
        self.time += seconds
        await self.daemon.tick(hurry=True)

    async def read(self, seconds=1):
        """Read the suspects, and return whether that led to a step."""
        self.time += seconds
        await self.daemon.suspects.read(self.daemon.sources, 600)
        return self.monitor.snapshot.time == self.time

    def count_down(self, *ends):
        """Raise the counters as a bounce does, which spares the wait for opensm."""
        self.lab.set_counters(self.lab._one_more_down(x for y in ends for x in self.cable(y)))

    def cable(self, end):
        return end, self.lab.topology.peers[end]

    @property
    def open(self):
        return [(x.kind, x.severity) for x in self.monitor.snapshot.incidents]


@pytest.fixture
def site(lab, tmp_path, monkeypatch):
    for name, value in lab.env().items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(lab.directory)

    @asynccontextmanager
    async def start(*suspects):
        """These links have bounced once."""
        site = Site(lab, tmp_path)
        try:
            await site.sweep()
            for end in suspects:
                site.count_down(end)
                await site.sweep()
            assert site.open == [("flap", "info")] * len(suspects)
            yield site
            assert not site.monitor.failures.pop_recent()
        finally:
            await site.daemon.sources.stop()
            await site.monitor.close()

    return start


async def test_a_suspect_is_followed_down_and_up_and_its_repair_is_tested(site, monkeypatch):
    async with site(HOST_LINK) as site:
        history = []
        monkeypatch.setattr(site.monitor.history, "offer", lambda x, **_: history.append(x.time))
        assert not await site.read()
        site.lab.link_down(*HOST_LINK)
        assert await site.read()
        assert (len(site.monitor.snapshot.down_links), site.open) == (1, [("flap", "info")])
        assert not await site.read(5)
        assert await site.read(5)
        assert site.open == [("flap", "warning")]
        site.lab.link_up(*HOST_LINK)
        assert await site.read()
        assert not site.monitor.snapshot.down_links
        await site.sweep()
        (incident,) = site.monitor.snapshot.incidents
        assert incident.lead.evidence["downs"] == 2
        assert history == [site.time]

        await site.monitor.command(Command("repaired", incident.id, Remark(site.time)))
        await site.sweep(150)
        assert site.open == []
        site.count_down(HOST_LINK)
        assert await site.read()
        assert [x.repair.state for x in site.monitor.snapshot.incidents] == ["failed"]


async def test_a_reboot_a_reset_and_one_ends_count_are_left_to_the_sweep(site):
    async with site(HOST_LINK) as site:
        lab = site.lab
        adapter, _ = own = lab.topology.peers[HOST_LINK]
        lab.set_counter(*HOST_LINK, "LinkDownedCounter", 2)
        assert not await site.read()
        lab.set_counter(*HOST_LINK, "LinkDownedCounter", 1)

        host = adapter.partition("-")[0]
        links = [x for x in lab.topology.peers if x[0].startswith(host)]
        for end in links:
            lab.link_down(*end)
        assert not any([await site.read(), await site.read(10)])
        await site.sweep()
        for end in links:
            lab.link_up(*end)
        lab.set_counter(*own, "PortCountersExtended.PortXmitData", 10**9)
        await site.sweep()
        await site.sweep(60)
        assert {severity for _, severity in site.open} == {"info"}

        lab.set_counter(*own, "PortCountersExtended.PortXmitData", 0)
        site.count_down(HOST_LINK)
        assert not await site.read()


async def test_a_hosts_links_that_go_in_turn_are_left_to_the_sweep(site):
    """Caught with all of them down, a driver's reload would be priced as a crash."""
    async with site(HOST_LINK) as site:
        await site.sweep(60)
        site.count_down(other := ("leaf01", HOST_LINK[1]))
        await site.sweep()
        assert site.cable(other)[1][0].startswith(site.cable(HOST_LINK)[1][0].partition("-")[0])
        site.count_down(HOST_LINK)
        assert not await site.read()
        await site.sweep()
        await site.sweep(60)
        site.daemon.suspects.ports = lambda: iter(site.monitor.snapshot.wiring.ports)
        site.count_down(HOST_LINK)
        assert await site.read()
        site.count_down(other)
        assert not await site.read()


async def test_a_sweep_sees_a_suspects_return_though_its_counters_were_cleared(site):
    async with site(HOST_LINK) as site:
        site.lab.link_down(*HOST_LINK)
        assert await site.read()
        site.lab.link_up(*HOST_LINK)
        site.lab.set_counters((*end, "LinkDownedCounter", 0) for end in site.cable(HOST_LINK))
        await site.sweep()
        assert not site.monitor.snapshot.down_links


async def test_the_load_is_bounded(site, monkeypatch):
    older = ("leaf01", 3)
    async with site(older, TRUNK) as site:
        monkeypatch.setattr(reading, "MAX_LINKS", 1)
        site.count_down(older)
        assert not await site.read()
        monkeypatch.setattr(reading, "MAX_LINKS", 2)

        step = site.monitor.step_early

        async def slow_step(batches):
            await step(batches)
            site.time += 2.1

        monkeypatch.setattr(site.monitor, "step_early", slow_step)
        await site.read()
        stepped_at = site.monitor.snapshot.time
        assert site.open.count(("flap", "warning")) == 1
        site.count_down(TRUNK)
        for _ in range(4):
            assert site.monitor.snapshot.time == stepped_at
            await site.read()
        assert site.open.count(("flap", "warning")) == 2

        (collector,) = site.daemon.sources.collectors
        call, asked = collector._direct._call_worker, []
        monkeypatch.setattr(
            collector._direct, "_call_worker", lambda *x: asked.append(x) or call(*x)
        )
        for node in ("leaf01", "leaf02", site.cable(TRUNK)[1][0]):
            site.lab.drop(node, 100)
        for _ in range(6):
            assert not await site.read(5)
        assert len(asked) == 3


def test_opensms_trap_makes_a_healthy_link_suspect_with_no_sweep(lab, tmp_path):
    with processes.Webhook() as hook:
        config = f"""interval = "1h"
        suspect_interval = 0.05
        collector = [{{type = "infiniband"}}, {{type = "log", path = "{lab.directory}/opensm.log"}}]
        notify = [{{type = "webhook", url = "{hook.url}"}}]
        """
        with processes.Daemon(tmp_path, config=config, env=lab.env(), cwd=lab.directory) as daemon:
            for what in (lambda: daemon.api("incidents"), lambda: hook.bodies):
                lab.link_down(*HOST_LINK)
                lab.link_up(*HOST_LINK)
                daemon.until(what, "the bounce")
            (body,) = hook.bodies
            assert "leaf02:2 went down 2 times" in body["incident"]["summary"]
            sweeps = processes.samples_of(daemon.metrics(), "fabwatch_source_sweeps_total")
            assert {each.value for each in sweeps} == {1}
