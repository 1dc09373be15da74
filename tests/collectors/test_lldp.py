"""The ethtool collector's cabling, with stand-ins for the two programs."""

import json

import pytest

from fabwatch.collectors.base import CollectorContext
from fabwatch.collectors.ethernet.ethtool import EthtoolSettings


class Host:
    def __init__(self, folder):
        self.folder, self.now = folder, 0
        (folder / "net/eth0/device/infiniband/mlx5_0").mkdir(parents=True)
        (folder / "net/eth0/type").write_text("1\n")
        self.program("ethtool", "")
        self.hear("swp1")

    def program(self, name, script):
        (self.folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (self.folder / name).chmod(0o755)

    def hear(self, port, carrier=1):
        neighbour = {"chassis": {"leaf01.example.org": {"id": "x"}}, "port": {"id": port}}
        heard = {"interface": [{"eth0": neighbour}, {"unwatched": neighbour}]} if port else {}
        self.program("lldpctl", f"echo '{json.dumps({'lldp': heard})}'")
        (self.folder / "net/eth0/carrier").write_text(f"{carrier}\n")

    def start(self, **keys):
        settings = EthtoolSettings(root=self.folder / "net", host="gpu01", modules=False, **keys)
        self.collector = settings.build("ethtool", CollectorContext(lambda: self.now, 10))

    async def after(self, seconds):
        self.now += seconds
        return (await self.collector.collect()).topology


@pytest.fixture
def host(tmp_path, monkeypatch):
    made = Host(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    made.start()
    return made


def links(topology):
    return [(str(link.a), str(link.b)) for link in topology.links]


async def test_cabling_is_read_once_a_minute_and_is_the_same_object_until_it_changes(host):
    first = await host.after(0)
    assert links(first) == [("gpu01:mlx5_0", "leaf01:swp1")]
    assert {node.name: node.role for node in first.nodes} == {"gpu01": "host", "leaf01": "switch"}
    assert await host.after(60) is first
    host.hear("swp2")
    assert await host.after(50) is first
    assert links(await host.after(10)) == [("gpu01:mlx5_0", "leaf01:swp2")]


async def test_a_neighbour_is_kept_while_its_link_is_down_and_a_while_after(host):
    first = await host.after(0)
    host.hear(None, carrier=0)
    assert await host.after(86400) is first
    host.hear(None, carrier=1)
    assert await host.after(60) is first
    assert links(await host.after(600)) == []


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        ("echo '2026 [WARN/control] unable to connect' >&2; exit 1", "failed: unable to connect"),
        ("echo '{'", "broken or cut-off JSON"),
    ],
)
async def test_a_failure_keeps_the_last_cabling(host, script, reason):
    first = await host.after(0)
    host.program("lldpctl", script)
    assert await host.after(3600) is first
    assert reason in host.collector.note


async def test_ports_are_read_without_lldp(host):
    host.start(lldp=False)
    assert links(await host.after(0)) == []
    assert host.collector.note is None
    (host.folder / "lldpctl").unlink()
    host.start()
    assert links(await host.after(0)) == []
    assert "lldpctl is not installed" in host.collector.note
