"""The log collector in a real daemon and a real agent, with Mosquitto and rsyslogd."""

import asyncio
import json
import os
import re
import signal
import socket
import subprocess
import time
from pathlib import Path

import pytest

from fabwatch.collectors.agents.collector import AgentsSettings
from fabwatch.collectors.base import CollectorContext
from fabwatch.config.schema import load_config
from fabwatch.daemon.app import Daemon as InProcess
from fabwatch.daemon.clock import SteadyClock
from fabwatch.engine.engine import Engine
from fabwatch.model.state_codec import StateCodec
from fabwatch.util.errors import SourceError
from tests.support.logs import GPU_LOST, Follower, append, numbered, numbers, write_journal
from tests.support.mosquitto import open_mosquitto  # noqa: F401
from tests.support.processes import PATIENCE, Daemon, fabwatch, forked, free_port, get, need, until

LOG = 'interval = "0.1s"\nstate_dir = "state"\n[[collector]]\ntype = "log"\npath = "kern.log"\n'
MANUAL = Path(__file__).parents[2] / "docs/sources/log-collector.md"


def test_a_daemon_with_only_a_log_starts_and_vouches_for_no_link(tmp_path):
    (tmp_path / "links.csv").write_text("node_a,port_a,node_b,port_b\nnode1,eth1,leaf1,1\n")
    with Daemon(tmp_path, config='topology = "links.csv"\n' + LOG) as daemon:
        assert daemon.api("sources")[0]["error"].endswith("kern.log does not exist")
        (tmp_path / "kern.log").touch()
        daemon.until(lambda: daemon.api("sources")[0]["state"] == "up", "the file")
        assert fabwatch("check", "node1", "--url", daemon.url).returncode == 3
        assert "Cannot tell about 1 link" in fabwatch("status", "--url", daemon.url).stdout
    append(tmp_path / "kern.log", numbered(1))
    done = fabwatch("doctor", "--config", tmp_path / "fabwatch.toml", "--json")
    details = [(x["name"], x["detail"]) for x in json.loads(done.stdout)["checks"]]
    assert ("log", f"following {tmp_path}/kern.log; 1 recent line about links") in details
    assert any("does not show that a link is healthy" in text for _, text in details)


@pytest.mark.parametrize("seconds", [-7200, 86400])
async def test_the_engine_gets_each_line_once_across_reloads_clock_jumps_and_restarts(
    tmp_path, monkeypatch, seconds
):
    path, log, seen, step = tmp_path / "fabwatch.toml", tmp_path / "kern.log", [], Engine.step
    jump = 0

    def spy(engine, now, batches, inputs):
        seen.extend(numbers(line for batch in batches for line in batch.lines))
        return step(engine, now, batches, inputs)

    def start():
        clock = SteadyClock(lambda: time.time() + jump)
        return InProcess(load_config(path), clock, lambda: load_config(path))

    async def log_and_tick(number):
        append(log, numbered(number))
        await daemon.tick()
        assert seen == list(range(number + 1))

    monkeypatch.setattr(Engine, "step", spy)
    monkeypatch.setattr("fabwatch.daemon.app.FOLLOW_JUMP_AFTER", 0)
    monkeypatch.setattr("fabwatch.daemon.app.lock", lambda folder: folder.mkdir(exist_ok=True))
    path.write_text(LOG)
    daemon = start()
    await log_and_tick(0)
    append(log, numbered(1))
    await daemon.sources.sweep(None)  # Read, but never stepped.
    path.write_text(LOG.replace("[[", '[[collector]]\ntype = "log"\npath = "other.log"\n[[', 1))
    await daemon._reload()
    await log_and_tick(2)
    append(log, numbered(3))
    await daemon.sources.sweep(None)
    await daemon.sources.stop()
    await daemon.monitor.close()
    daemon = start()
    await log_and_tick(4)
    jump = seconds
    await log_and_tick(5)
    await daemon.sources.stop()
    await daemon.monitor.close()


async def test_lines_arrive_once_across_restarts_of_the_agent_broker_and_daemon(broker, tmp_path):
    log, config, seen, state = tmp_path / "kern.log", tmp_path / "agent.toml", [], {}
    config.write_text(f"{LOG}[agent]\n{broker.toml}")

    def listen():
        collector = AgentsSettings(**broker.keys).build("mqtt", CollectorContext(time.time, 0.1))
        collector.sync_state(StateCodec(state, loading=True))
        return collector

    async def hears(last):
        async with asyncio.timeout(PATIENCE):
            while last not in seen:
                await asyncio.sleep(0.02)
                try:
                    batches = await collector.collect()
                except SourceError:
                    continue
                for batch in filter(lambda x: x.acknowledge, batches):
                    seen.extend(numbers(batch.lines))
                    batch.acknowledge()
        assert seen == list(range(last + 1))

    append(log, numbered(0))
    collector, agent = listen(), forked("agent", "--config", config)
    try:
        await hears(0)
        for number, end in ((1, signal.SIGKILL), (3, signal.SIGTERM)):
            append(log, numbered(number))
            os.kill(agent.pid, end)
            agent.join()
            log.rename(tmp_path / f"kern.log.{9 - number}")
            append(log, numbered(number + 1))
            agent = forked("agent", "--config", config)
            await hears(number + 1)
        broker.kill()
        append(log, numbered(5))
        broker.start()
        await hears(5)
        collector.sync_state(StateCodec(state, loading=False))
        await collector.close()
        async with broker.overheard() as heard:
            append(log, numbered(6))
            while len(heard) < 4:  # noqa: ASYNC110
                await asyncio.sleep(0.02)
        collector = listen()
        await hears(6)
    finally:
        agent.kill()
        await collector.close()


def test_the_manuals_rsyslog_lines_give_each_switch_a_log(tmp_path):
    rules = re.search(r"```text\n# /etc/rsyslog.d/.*?\n(.*?)```", MANUAL.read_text(), re.S)[1]
    port, logs = free_port(), tmp_path / "switches"
    rules = rules.replace('port="514"', f'address="127.0.0.1" port="{port}"')
    (tmp_path / "rsyslog.conf").write_text(rules.replace("/var/log/switches", str(logs)))
    follower, seen = Follower(path=logs / "*.log"), {}
    follower.sweep()
    messages = (
        "<189>Jan  1 00:00:00 leaf1 Ebra: %LINEPROTO-5-UPDOWN: Line protocol on Interface"
        " Ethernet28, changed state to down",
        "<13>Jan  1 00:00:00 leaf2 swss#orchagent: :- updatePortOperStatus: Port Ethernet1 oper"
        " state set from up to down",
        "<11>1 2020-01-01T00:00:00Z leaf3 switchd 77 - - netlink.c:409 ERR swp2 link flapped more"
        " than 3 times in the last 60 seconds, setting protodown",
    )

    def all_heard():
        for message in messages:
            sender.sendto(message.encode(), ("127.0.0.1", port))
        seen.update({(x.at.node, x.at.port): x for x in follower.sweep()})
        return len(seen) >= len(messages)

    argv = [need("rsyslogd", "rsyslog"), "-n", "-f", "rsyslog.conf", "-i", tmp_path / "pid"]
    with (
        socket.socket(type=socket.SOCK_DGRAM) as sender,
        subprocess.Popen(argv, cwd=tmp_path) as rsyslogd,
    ):
        try:
            until(all_heard, "the switches' lines", lambda: str(seen))
        finally:
            rsyslogd.kill()
    assert set(seen) == {("leaf1", "Ethernet28"), ("leaf2", "Ethernet1"), ("leaf3", "swp2")}
    assert all(x.origin == "switch" and time.time() - x.time < PATIENCE for x in seen.values())


def test_a_lost_gpu_in_an_agents_journal_is_one_incident_though_the_daemon_crashes(
    broker, tmp_path
):
    journal, config = tmp_path / "journal/a.journal", tmp_path / "agent.toml"
    journal.parent.mkdir()
    write_journal(journal, {"MESSAGE": GPU_LOST, "_HOSTNAME": "old", "at": time.time() - 3600})
    from_journal = LOG.replace('path = "kern.log"', 'journal = true\njournal_dir = "journal"')
    config.write_text(f"{from_journal}[agent]\n{broker.toml}")
    from_agents = LOG.replace('"log"\npath = "kern.log"\n', f'"mqtt"\n{broker.toml}')
    agent = forked("agent", "--config", config)

    def faults():
        return [x for x in daemon.api("incidents") if x["kind"] == "device_fault"]

    try:
        with Daemon(tmp_path, config=from_agents) as daemon:
            write_journal(journal, {"MESSAGE": GPU_LOST})
            [first] = daemon.until(faults, "the fault")
            assert "node1" in first["summary"]
            daemon.process.kill()
        with Daemon(tmp_path, config=from_agents) as daemon:
            daemon.until(lambda: "1 agent" in daemon.api("sources")[0]["note"], "the agent")
            daemon.sweeps(3)
            assert [x["id"] for x in faults()] == [first["id"]]
            timeline = json.loads(get(f"{daemon.url}/api/v1/incidents/{first['id']}")[1])[
                "timeline"
            ]
            assert [x["type"] for x in timeline].count("log_line") == 1
    finally:
        agent.kill()
