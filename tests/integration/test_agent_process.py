"""`fabwatch agent`, as a process."""

import asyncio
import json
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from itertools import chain, repeat
from unittest.mock import AsyncMock, Mock

import pytest

from fabwatch.config.schema import load_config
from fabwatch.daemon.agent import Agent, on_this_host
from fabwatch.formats.agent_report import decode
from tests.support.monitoring import until
from tests.support.mosquitto import PASSWORD, eventually, open_mosquitto, secure_mosquitto  # noqa: F401
from tests.support.processes import PATIENCE, Daemon, fabwatch, samples_of

SYSFS = '[[collector]]\ntype = "sysfs"\nroot = "rdma"\nhost = "gpu01"\n'


def set_port(folder, **files):
    port = folder / "rdma/mlx5_0/ports/1"
    (port / "counters").mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (port / "new").write_text(f"{text}\n")
        (port / "new").replace(port / name.replace("__", "/"))


@contextmanager
def agent(folder, broker_keys, collectors=SYSFS, **options):
    set_port(folder, state="4: ACTIVE", phys_state="5: LinkUp", counters__link_downed=3)
    config = f'interval = "200ms"\n[agent]\nname = "gpu01"\n{broker_keys}{collectors}'
    (folder / "agent.toml").write_text(config)
    argv = [sys.executable, "-X", "importtime", "-m", "fabwatch", "agent", "--config"]
    with (folder / "agent.log").open("w") as log:
        process = subprocess.Popen([*argv, folder / "agent.toml"], stderr=log, **options)
    try:
        yield process
    finally:
        process.kill()
        process.wait()
    log = (folder / "agent.log").read_text()
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines() if "|" in line}
    assert "asyncio_mqtt" in imported
    assert not imported & {"pandas", "sklearn"}
    for unwanted in ("Traceback", "aiomqtt", PASSWORD):
        assert unwanted not in log


def test_an_agent_feeds_a_daemon_over_tls_until_it_is_killed(secure_broker, tmp_path):
    keys = secure_broker.toml
    config = f'interval = "200ms"\nstate_dir = "state"\n[[collector]]\ntype = "mqtt"\n{keys}'
    broken = '[[collector]]\ntype = "sysfs"\nname = "broken"\nroot = "absent"\n'
    with (
        agent(tmp_path, keys, SYSFS + broken) as process,
        Daemon(tmp_path, config=config) as daemon,
    ):

        def incident(words, cause=""):
            """On a busy machine, the agent can also pass for silent now and then."""
            found = daemon.api("incidents")
            return [x for x in found if words in x["summary"] and cause in x["cause"]]

        daemon.until(
            lambda: samples_of(daemon.metrics(), "fabwatch_port_link_downs_total"), "ports"
        )
        set_port(tmp_path, counters__link_downed=5)
        [flap] = daemon.until(lambda: incident("gpu01:mlx5_0"), "the flap")
        assert flap["kind"] == "flap"
        assert flap["findings"][0]["evidence"]["downs"] == 2
        [failing] = daemon.until(lambda: incident("broken on gpu01"), "the failing collector")
        assert "is the RDMA driver loaded" in failing["cause"]
        daemon.until(
            lambda: "1 failing (broken on gpu01)" in daemon.api("sources")[0]["note"], "its note"
        )
        process.kill()
        [silence] = daemon.until(
            lambda: incident("No counters from 1 node: gpu01", "lost its connection"), "silence"
        )
        assert silence["kind"] == "source_down"
    assert PASSWORD not in daemon.log


async def test_it_tells_systemd_and_says_goodbye_on_sigterm(broker, tmp_path, monkeypatch):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(f"\0fabwatch-test-{broker.process.pid}")
        systemd.settimeout(PATIENCE)
        monkeypatch.setenv("NOTIFY_SOCKET", f"@fabwatch-test-{broker.process.pid}")
        async with broker.overheard() as heard:
            with agent(tmp_path, broker.toml) as process:
                await eventually(lambda: len(heard) >= 2)
                assert [systemd.recv(99) for _ in range(3)] == [b"READY=1", *[b"WATCHDOG=1"] * 2]
                process.terminate()
                await eventually(lambda: decode(heard[-1][1], {})[0].farewell)
                assert process.wait(PATIENCE) == 0
    assert {topic for topic, _ in heard} == {"fabwatch/agents/default/gpu01"}
    assert decode(heard[-1][1], {})[0].farewell == "goodbye"


def test_it_stops_cleanly_while_the_broker_hangs_in_the_handshake(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as mute:
        mute.settimeout(PATIENCE)
        with agent(tmp_path, f'url = "mqtts://127.0.0.1:{mute.getsockname()[1]}"\n') as process:
            with mute.accept()[0]:
                process.terminate()
                assert process.wait(PATIENCE) == 0
            assert "no answer" not in (tmp_path / "agent.log").read_text()


def test_doctor_tries_an_agents_broker_and_collectors(broker, tmp_path):
    set_port(tmp_path, state="4: ACTIVE")
    (tmp_path / "agent.toml").write_text(f"[agent]\n{broker.toml}{SYSFS}")

    def checks():
        done = fabwatch("doctor", "--config", tmp_path / "agent.toml", "--json")
        return {each["name"]: each["status"] for each in json.loads(done.stdout)["checks"]}

    assert checks() == dict.fromkeys(("config", "agent", "sysfs", "coverage"), "ok")
    broker.kill()
    assert checks()["agent"] == "failed"


async def test_an_exception_in_one_report_is_logged_once_and_the_next_goes_out(tmp_path, caplog):
    set_port(tmp_path, state="4: ACTIVE", phys_state="5: LinkUp", counters__link_downed=3)
    (tmp_path / "agent.toml").write_text(f'interval = "0.1s"\n[agent]\nurl = "mqtt://a"\n{SYSFS}')
    config = load_config(tmp_path / "agent.toml")
    running = Agent(config, config.agent)
    publisher = running._publisher = Mock(stop=AsyncMock())
    publisher.offer.side_effect = chain([KeyError("odd")] * 2, repeat(None))
    task = asyncio.create_task(running.run())
    await until(lambda: publisher.offer.call_count > 2 or task.done())
    assert not task.done()
    signal.raise_signal(signal.SIGTERM)
    await task
    ((sweep,),) = publisher.offer.call_args.args
    assert sweep.health.up
    assert caplog.text.count("reporting failed") == 1
    publisher.stop.assert_awaited_once_with(goodbye=True)


def test_by_itself_it_never_chooses_the_whole_fabric(tmp_path, monkeypatch):
    set_port(tmp_path, state="4: ACTIVE", link_layer="InfiniBand")
    (tmp_path / "net/eth0").mkdir(parents=True)
    (tmp_path / "net/eth0/type").write_text("1\n")
    for tool in ("ibnetdiscover", "ethtool", "nvidia-smi"):
        (tmp_path / tool).write_text("#!/bin/sh\necho 'GPU 0: NVIDIA H100'\n")
        (tmp_path / tool).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    found = on_this_host(tmp_path / "rdma", tmp_path / "net")
    assert sorted(each.type for each in found) == ["ethtool", "nvlink", "sysfs"]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("", "add an [agent] section"),
        (
            '[agent]\nurl = "mqtt://broker"\n[[collector]]\ntype = "mqtt"\nurl = "mqtt://broker"',
            "belongs in the daemon's config",
        ),
    ],
)
def test_a_bad_config_is_one_line(tmp_path, config, message):
    (tmp_path / "agent.toml").write_text(config)
    result = fabwatch("agent", "--config", tmp_path / "agent.toml")
    assert result.returncode == 2
    assert result.stderr.count("\n") == 1
    assert message in result.stderr
