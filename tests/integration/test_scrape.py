"""The scraper, against Debian's node_exporter on a written sysfs, and small servers."""

import asyncio
import json
import subprocess
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import pytest
from aiohttp import web

from fabwatch.collectors import answer_budget
from fabwatch.collectors.scrape import collector as scraper
from fabwatch.config.schema import Config
from fabwatch.daemon.sources import Sources
from fabwatch.formats.settings_file import validate
from fabwatch.util.errors import ParseError, SourceError
from tests.support.gnmi import eventually
from tests.support.host_sysfs import write
from tests.support.processes import free_port, get, need, until
from tests.support.telemetry import Bench, ports_of

ADAPTER = {
    "board_id": "MT_0000000838",
    "fw_ver": "28.39.1002",
    "hca_type": "MT4129",
    "node_guid": "a088:c203:0000:0001",
    "ports/1/state": "4: ACTIVE",
    "ports/1/phys_state": "5: LinkUp",
    "ports/1/rate": "400 Gb/sec (4X NDR)",
    "ports/1/link_layer": "InfiniBand",
    "ports/1/counters/link_downed": 2,
    "ports/1/counters/symbol_error": 65535,
    "ports/1/counters/port_xmit_data": 1000,
    "ports/1/counters/port_rcv_data": 250,
    "ports/1/counters/port_xmit_wait": 17,
    "ports/1/counters/port_rcv_errors": "N/A (no PMA)",
}
INTERFACE = {"carrier": 1, "carrier_down_count": 3, "flags": "0x1003", "speed": 200000, "type": 1}
ENDLESS = object()


@pytest.fixture
def node(tmp_path):
    """node_exporter's address. Its sysfs is tmp_path."""
    for device in ("mlx5_0", "mlx5_1"):
        guid = {"node_guid": f"a088:c203:0000:000{device[-1]}"}
        write(tmp_path / "class/infiniband" / device, ADAPTER | guid)
    for name in ("ens1", "docker0", "ib0"):
        write(tmp_path / "class/net" / name, INTERFACE)
    lines = "face |bytes packets|bytes packets", "ens1: 11 2 0 0 0 0 0 0 33 4 0 0 0 0 0 0"
    write(tmp_path, {"proc/net/dev": "\n".join(("Inter-| Receive | Transmit", *lines))})
    address = f"127.0.0.1:{free_port()}"
    argv = [need("prometheus-node-exporter", "prometheus-node-exporter")]
    argv += [f"--web.listen-address={address}", "--collector.disable-defaults"]
    argv += [f"--collector.{name}" for name in ("infiniband", "netclass", "netdev", "uname")]
    argv += [f"--path.sysfs={tmp_path}", f"--path.procfs={tmp_path / 'proc'}"]
    argv += ["--no-collector.netdev.netlink"]
    with subprocess.Popen(argv, stderr=subprocess.DEVNULL) as exporter:
        try:
            until(lambda: get(f"http://{address}/metrics")[0] == 200, "node_exporter")
            yield address
        finally:
            exporter.kill()


@pytest.fixture
async def bench():
    async with Bench() as made:
        yield made


class Exporters:
    """One server, with a page for each exporter. A page that is None never answers."""

    def __init__(self):
        self.pages, self.asked, self.released = {}, [], asyncio.Event()

    async def answer(self, request):
        self.asked.append((request.path[1:], request.headers.get("Authorization")))
        if self.pages[request.path[1:]] is None:
            await self.released.wait()
        if self.pages[request.path[1:]] is ENDLESS:
            await (reply := web.StreamResponse()).prepare(request)
            with suppress(ConnectionError):
                while True:
                    await reply.write(b"#" * 65536)
            return reply
        return web.Response(text=self.pages[request.path[1:]])

    def serve(self, **pages):
        self.pages |= pages
        return [f"{self.address}/{name}" for name in pages]


@pytest.fixture
async def exporters():
    made = Exporters()
    runner = web.ServerRunner(web.Server(made.answer))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    made.address = f"127.0.0.1:{runner.addresses[0][1]}"
    yield made
    made.released.set()
    await runner.cleanup()


def gpu(host, replays=1):
    return f'DCGM_FI_DEV_PCIE_REPLAY_COUNTER{{gpu="0",Hostname="{host}"}} {replays}\n'


def by_port(batch):
    return {each["port"]: each for each in ports_of(batch).values()}


async def test_node_exporter_gives_what_sysfs_does(bench, node, tmp_path):
    scraped = await bench.add(type="prometheus", targets=[node], exclude=["mlx5_1"]).collect()
    native = await bench.add(type="sysfs", root=tmp_path / "class/infiniband").collect()
    ports, expected = by_port(scraped), by_port(native)["mlx5_0"]
    assert set(ports) == {"mlx5_0", "ens1"}
    assert ports["mlx5_0"]["values"] == {
        name: x for name, x in expected["values"].items() if name not in ("lanes", "enabled")
    }
    assert ports["mlx5_0"]["tx_bytes"] == 4000
    assert ports["mlx5_0"]["saturated"] == expected["saturated"] == ["symbol_errors"]
    assert ports["ens1"]["values"] == {
        **{"rx_bytes": 11, "rx_packets": 2, "tx_bytes": 33, "tx_packets": 4},
        **{"link_downs": 3, "up": 1, "enabled": 1, "speed_gbps": 200},
    }


async def test_a_port_seen_by_two_sources_is_one_link_with_one_count(bench, node, tmp_path):
    root = tmp_path / "class/infiniband"
    scrape = bench.add(type="prometheus", targets=[node], exclude=["ens*"])
    native = bench.add(type="sysfs", root=root)
    for downs in (2, 3, 3, 4):
        write(root, {"mlx5_1/ports/1/counters/link_downed": downs})
        bench.step(await scrape.collect(), batch := await native.collect())
    name = str(batch.ports[1])
    assert len(bench.snapshot.wiring.links) == len(batch.ports) == 2
    assert bench.total(name, "link_downs") == 2
    assert [ports for kind, _, ports in bench.incidents if kind == "flap"] == [{name}]
    assert native.source.rank < scrape.source.rank


async def test_dead_slow_and_broken_exporters_hide_no_others(bench, exporters, monkeypatch):
    monkeypatch.setattr(scraper, "_WAIT_FOR_SCRAPES", 0.001)
    monkeypatch.setattr(scraper, "_MAX_BYTES", 1000)
    pages = {"slow": None, "cut": gpu("h3")[:40], "huge": gpu("h4") * 100, "good": gpu("h1")}
    targets = [f"127.0.0.1:{free_port()}", *exporters.serve(**pages)]
    collector = bench.add(type="prometheus", targets=targets)

    async def failures():
        batch = await collector.collect()
        reasons = "Connection refused", "line 1: the labels", "more than 1,000 bytes"
        return all(each in collector.note for each in reasons) and batch

    assert list(ports_of(await eventually(failures))) == ["h1:gpu0/pcie"]
    assert collector.note.startswith("scraping 1 of 5 exporters")
    assert [name for name, _ in exporters.asked].count("slow") == 1

    exporters.serve(slow=gpu("h2"))
    exporters.released.set()

    async def late():
        return ports_of(await collector.collect()).get("h2:gpu0/pcie", {}).get("link_replays")

    assert await eventually(late) == 1


async def test_an_exporter_that_stops_is_missing_and_keeps_its_ports(bench, exporters):
    collector = bench.add(type="prometheus", targets=exporters.serve(a=gpu("h1"), b=gpu("h2")))
    first = await collector.collect()
    exporters.serve(b="<html>")
    second = await collector.collect()
    assert second.ports is first.ports
    assert ports_of(second)["h2:gpu0/pcie"]["values"] == {}
    exporters.serve(a="")
    with pytest.raises(SourceError, match=r"no exporter answers.*no series that fabwatch reads"):
        await collector.collect()


async def test_only_so_many_are_asked_at_once(bench, exporters, monkeypatch):
    monkeypatch.setattr(scraper, "_MAX_CONCURRENT", 2)
    collector = bench.add(type="prometheus", targets=exporters.serve(**dict.fromkeys("abcde")))
    sweep = asyncio.create_task(collector.collect())

    async def asked():
        return len(exporters.asked) >= 2

    await eventually(asked)
    assert len(exporters.asked) == 2
    exporters.serve(**{name: gpu(f"h{name}") for name in "abcde"})
    exporters.released.set()
    assert len((await sweep).ports) == 5


async def test_file_sd_is_read_again_and_a_broken_one_keeps_the_last(bench, exporters, tmp_path):
    first, second = exporters.serve(a=gpu("h1"), b=gpu("h2"))
    file = tmp_path / "targets"
    (tmp_path / "token").write_text("hush\n")
    collector = bench.add(type="prometheus", file_sd=file, token_file=tmp_path / "token")
    with pytest.raises(SourceError, match="targets: No such file"):
        await collector.collect()
    file.write_text(json.dumps([{"targets": [first]}]))
    assert list(ports_of(await collector.collect())) == ["h1:gpu0/pcie"]
    file.write_text(f"- targets:\n  - {second}\n")
    assert list(ports_of(await collector.collect())) == ["h2:gpu0/pcie"]
    file.write_text('[{"targ')
    assert list(ports_of(await collector.collect())) == ["h2:gpu0/pcie"]
    assert "keeping the last targets" in collector.note
    assert exporters.asked == [(name, "Bearer hush") for name in "abb"]


async def test_an_excluded_host_is_never_asked(bench, exporters):
    exporters.serve(n1=gpu("h1"), n2=gpu("h2"), spared=gpu("h3"))
    spared = exporters.address.replace("127.0.0.1", "localhost") + "/spared"
    targets = [f"{exporters.address}/n[1-2]", spared]
    collector = bench.add(type="prometheus", targets=targets, exclude=["localhost", "h2:gpu0"])
    assert list(ports_of(await collector.collect())) == ["h1:gpu0/pcie"]
    assert {name for name, _ in exporters.asked} == {"n1", "n2"}


def test_a_section_needs_targets():
    with pytest.raises(ParseError, match="give targets"):
        Bench().add(type="prometheus")


@pytest.mark.parametrize(
    ("state", "up", "active"),
    [("4: ACTIVE", 1, 1), ("2: INIT", 1, 0), ("3: ARMED", 1, 0), ("1: DOWN", 0, None)],
)
async def test_a_ports_logical_state_is_read(bench, node, tmp_path, state, up, active):
    write(tmp_path, {"class/infiniband/mlx5_0/ports/1/state": state})
    port = by_port(await bench.add(type="prometheus", targets=[node]).collect())["mlx5_0"]
    assert port["up"] == up
    assert port.get("active") == active


@asynccontextmanager
async def reading(bench, *groups):
    """A source for each group of targets. Each call is a step, and gives the first's health."""
    sections = [{"type": "prometheus", "targets": targets} for targets in groups]
    sources = Sources(validate(Config, {"collector": sections}, Path()), lambda: bench.now, tuple)

    async def step():
        bench.now += 10
        batches, inputs = await sources.sweep(None, quietly=True)
        bench.snapshot, _ = bench.engine.step(bench.now, batches, inputs)
        return inputs.sources[0]

    try:
        yield step
    finally:
        await sources.stop()


async def test_a_source_with_dead_exporters_is_partly_failing_with_the_count(bench, exporters):
    async with reading(bench, exporters.serve(a=gpu("h1"), b=gpu("h2"), c=gpu("h3"))) as step:

        async def health():
            said = (await step()).to_json()
            return said["state"], said["failing"], said["targets"]

        assert await health() == ("up", 0, 3)
        exporters.serve(b="", c="")
        assert await health() == ("partly failing", 2, 3)
        exporters.serve(a="")
        assert await health() == ("failing", 3, 3)


async def test_endless_exporters_share_one_budget_and_starve_no_other(
    bench, exporters, monkeypatch
):
    monkeypatch.setattr(answer_budget.ANSWERS, "limit", 4 << 20)
    ours = exporters.serve(**dict.fromkeys("abcd", ENDLESS), good=gpu("h1"))
    async with reading(bench, ours, exporters.serve(**dict.fromkeys("efgh", ENDLESS))) as step:

        async def dropped():
            return (await step()).failing == 4

        await eventually(dropped)
    ours, theirs = bench.snapshot.sources
    assert [str(port) for port in bench.snapshot.wiring.ports] == ["h1:gpu0/pcie"]
    assert all("passed 4 MiB" in x.reason for x in (*ours.dead_targets, *theirs.dead_targets))


@pytest.mark.parametrize(("host", "most"), [("h2", 4096), ("h2-{}", 10_610)])
async def test_ever_new_port_names_are_bounded_and_warn(bench, exporters, host, most):
    line = 'fabwatch_port_symbol_errors_total{{node="{}",port="p{}"}} 0\n'
    async with reading(bench, exporters.serve(a=gpu("h1"), b="")) as step:
        for scrape in range(most // 300 + 3):
            numbers = range(300 * scrape, 300 * scrape + 300)
            churn = "".join(line.format(host.format(scrape), number) for number in numbers)
            exporters.serve(a=gpu("h1", scrape), b=churn)
            bench.now -= 9
            health = await step()
    assert most - 300 < len(bench.snapshot.wiring) <= most + 1
    assert bench.total("h1:gpu0/pcie", "link_replays") == scrape
    assert health.state == "partly failing"
    (incident,) = (x for x in bench.snapshot.incidents if x.kind == "source_down")
    assert incident.severity == "warning"
    assert "not watching 300 new ports of h2" in incident.lead.summary


async def test_a_slow_walk_has_most_of_the_timeout_and_its_switch_then_rests(bench, exporters):
    exporters.serve(snmp=None)
    targets = [f"{exporters.address}/snmp?target=leaf[1-3].lan"]
    collector = bench.add(type="prometheus", targets=targets, exclude=["leaf3"])
    assert collector._walks.client._timeout > 100
    collector.expect_one_sweep()
    sweep = asyncio.create_task(collector.collect())

    async def asked():
        return len(exporters.asked) == 2

    await eventually(asked)
    bench.now += 50
    exporters.serve(snmp='ifOperStatus{ifIndex="1",ifName="swp1"} 1\n')
    exporters.released.set()
    assert list(ports_of(await sweep)) == ["leaf1:swp1", "leaf2:swp1"]
    bench.now += 40
    assert await collector.collect() == []
    bench.now += 10
    assert len((await collector.collect()).ports) == 2
    assert len(exporters.asked) == 4
