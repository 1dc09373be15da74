"""The real publisher, broker, collector and engine. Only the hosts and the clock are scripted."""

import asyncio
import resource
from collections import Counter
from contextlib import asynccontextmanager
from dataclasses import replace

import numpy as np
import pytest

from fabwatch.collectors.agents.collector import AgentsSettings
from fabwatch.collectors.agents.publisher import Publisher, Sweep
from fabwatch.collectors.base import CollectorContext
from fabwatch.collectors.runner import Runner
from fabwatch.formats.agent_report import decode
from fabwatch.model.batch import Batch, SourceInfo
from fabwatch.model.source_health import SourceHealth
from fabwatch.model.topology import Port
from fabwatch.mqtt.connection import Connection
from fabwatch.mqtt.settings import BrokerSettings, PublishSettings
from fabwatch.util.errors import SourceError
from tests.support.agents import INTERVAL, Host, Judge
from tests.support.mosquitto import eventually, open_mosquitto  # noqa: F401
from tests.support.processes import PATIENCE

BRISK = 0.5  # The interval that reconnection is paced by, in real seconds.


class Site(Judge):
    def __init__(self, broker, **keys):
        super().__init__()
        settings = AgentsSettings(**broker.keys, **keys)
        self.collector = settings.build("mqtt", CollectorContext(self.clock, BRISK))
        self.runner = Runner(
            "mqtt", self.collector.batches, self.clock, PATIENCE, self.collector.describe
        )
        self.broker, self.agents = broker, {}

    def clock(self):
        return self.now

    def judge(self, batches, health):
        """The scripted clock is far from the hosts' real one, which is not what is tested."""
        super().judge(batches, replace(health, warnings=()))

    def note(self):
        return self.collector.note

    def add(self, host, fabric="default", **keys):
        settings = PublishSettings(**self.broker.keys, name=host.name, **keys)
        self.agents[host] = Publisher(settings, fabric, BRISK, self.clock)
        self.agents[host].start()
        return self.agents[host]

    def sample(self):
        self.now += INTERVAL
        for host, agent in self.agents.items():
            agent.offer([Sweep("sysfs", SourceHealth("sysfs", 0.0), [host.batch(self.now)])])

    async def delivered(self):
        """The broker keeps order, so a message sent after the agents' arrives after them."""
        await eventually(lambda: not any(agent._buffer for agent in self.agents.values()))
        marker = await Connection.open(BrokerSettings(**self.broker.keys))
        await marker.publish("fabwatch/agents/default/marker", b"%f" % self.now)
        await marker.close()
        inbox = self.collector._inbox
        await eventually(lambda: any(x.payload == b"%f" % self.now for x in reversed(inbox)))

    async def sweep(self):
        self.runner.tick()
        await self.runner.task
        self.judge([batch for read in self.runner.drain() for batch in read], self.runner.health)

    async def run(self, steps=1):
        for _ in range(steps):
            self.sample()
            await self.delivered()
            await self.sweep()

    async def subscribed(self):
        await eventually(lambda: not self.collector._failure)


@asynccontextmanager
async def running(broker, **keys):
    site = Site(broker, **keys)
    try:
        await site.sweep()
        yield site
    finally:
        await site.collector.close()
        await asyncio.gather(*(agent.stop(goodbye=False) for agent in site.agents.values()))


@pytest.fixture
def many_files():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 4096)), hard))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


async def test_a_thousand_agents_lose_and_double_no_down_across_a_brokers_restart(
    many_files, broker
):
    hosts = [Host(f"gpu{number:04}", counts=number % 2 == 0) for number in range(1000)]
    random, truth = np.random.default_rng(6), Counter()

    def mend_and_break():
        for host in hosts:
            if 0 in host.up:
                host.up[host.up.index(0)] = 1
            elif random.random() < 0.08:
                host.lose(port := int(host.name[3:]) % 8)
                truth[f"{host.name}:mlx5_{port}"] += 1

    async with running(broker) as site:
        for host in hosts:
            site.add(host, buffer=2)
        await site.run()
        mend_and_break()
        site.sample()  # Between two of the daemon's steps.
        mend_and_break()
        await site.run()

        mend_and_break()
        site.sample()
        await eventually(lambda: any(not agent._buffer for agent in site.agents.values()))
        broker.kill()  # With reports on their way.
        await eventually(lambda: site.collector._failure)
        for _ in range(3):  # More than the buffers hold.
            mend_and_break()
            site.sample()
            await site.sweep()
        broker.start()  # Many agents will be back before the daemon, and publish to no one.
        await site.subscribed()
        mend_and_break()
        await site.run()
        for host in hosts:
            host.up = [1] * 8
        await site.run()
        await site.run()  # Several downs at once count when the next reading agrees.
        assert truth.total() > 400
        assert site.downs == truth
        assert {event.incident.kind for event in site.events} == {"flap"}

        await site.agents.pop(hosts[7]).stop(goodbye=False)
        site.now += 5 * INTERVAL
        await site.run()
        [silence] = site.incidents("source_down")
        assert silence.lead.summary == "No counters from 1 node: gpu0007"
        assert "lost its connection" in silence.lead.cause  # The last will said so.


async def test_a_broker_that_is_down_is_one_incident(broker):
    async with running(broker) as site:
        for number in range(5):
            site.add(Host(f"h{number}"))
        await site.run(2)
        broker.kill()
        await eventually(lambda: site.collector._failure)
        for _ in range(60):
            site.sample()
            await site.sweep()
        assert {len(agent._buffer) for agent in site.agents.values()} == {30}
        broker.start()
        await site.subscribed()
        for _ in range(8):  # The runner has backed off.
            await site.run()
        assert site.runner.health.up
        [event] = site.events
        assert event.incident.lead.summary.startswith("Source mqtt has given nothing")


async def test_fabrics_are_split_by_filter_and_a_pair_both_get_everything(broker):
    east = {"topics": ["fabwatch/agents/east/+", "fabwatch/agents/default/marker"]}
    async with running(broker, **east) as one, running(broker, **east) as other:
        one.add(Host("a/b#"), "east")
        one.add(Host("c"), "west")
        await one.run()
        other.now = one.now
        await other.delivered()
        await other.sweep()
        for site in (one, other):
            assert [node.name for node in site.snapshot.wiring.nodes] == ["a/b#"]


async def test_a_filter_that_matches_no_agent_does_not_pass_for_health(broker):
    async with running(broker, topics=["elsewhere/#"]) as site:
        assert site.runner.health.note == "no agent has published yet"
        site.now += 301
        with pytest.raises(SourceError, match="no agent publishes to elsewhere/#"):
            await site.collector.collect()


async def test_a_shutdown_or_an_unreadable_sample_is_no_loss_of_link(broker):
    states = [(1, 1), (np.nan, 1), (1, 1), (0, 0), (1, 1), (np.nan, 1), (0, 1), (0, 1)]
    async with running(broker) as site, broker.overheard() as heard:
        agent = site.add(Host("h"))
        for up, enabled in states:
            gauges = {"up": np.float32([up]), "enabled": np.float32([enabled])}
            batch = Batch(SourceInfo("x"), (Port("h", "p"),), 0.0, gauges=gauges)
            agent.offer([Sweep("x", SourceHealth("x", 0.0), [batch])])
        await eventually(lambda: len(heard) == len(states))
    assert [decode(x, {})[1][0].downs[0] for _, x in heard] == [0, 0, 0, 0, 0, 0, 1, 1]


async def test_a_collector_too_large_for_a_report_says_so_and_the_others_go_on(broker):
    huge = Batch(SourceInfo("fabric"), (Port("n" * 1000, "p"),) * 17_000, 0.0)
    async with running(broker) as site, broker.overheard() as heard:
        batches = {"fabric": huge, "sysfs": Host("h").batch(0.0)}
        sweeps = [Sweep(name, SourceHealth(name, 0.0), [x]) for name, x in batches.items()]
        site.add(Host("h")).offer(sweeps)
        head, [reading] = decode((await eventually(lambda: heard))[0][1], {})
    assert "do not fit in one report" in head.health[0][2]
    assert reading.layout.kind == "sysfs"
