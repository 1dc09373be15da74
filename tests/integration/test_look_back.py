"""`analyze --prometheus`, against a real Prometheus that promtool has backfilled."""

import json
import subprocess
import time
from collections import defaultdict
from contextlib import closing

import numpy as np
import pytest
from typer.testing import CliRunner

from fabwatch.cli.app import build_app
from fabwatch.config.schema import Config
from fabwatch.offline.look_back import LookBack, PrometheusServer
from fabwatch.util.errors import InputError, SourceError
from fabwatch.util.units import iso_time
from fabwatch_exporters.metrics.ports import PortRenderer
from tests.support.processes import free_port, get, need, until
from tests.support.rig import Rig
from tests.support.telemetry import ports_of

BEGAN = time.time() // 7200 * 7200 - 2 * 86400 + 7
MINUTES, SILENT = 90, range(60, 64)
MAX_SAMPLES = 400


def exporters_at(minute):
    downs = 5 + (minute >= 20) + (minute >= 30)
    host = 'cluster="a",instance="10.0.0.1:9100"'
    yield f'node_uname_info{{{host},nodename="gpu01.example.org"}} 1'
    if minute not in SILENT:
        yield f'node_infiniband_link_downed_total{{{host},device="mlx5_0",port="1"}} {downs}'
    yield (
        'DCGM_FI_DEV_PCIE_REPLAY_COUNTER{cluster="a",instance="10.0.0.1:9400",gpu="0"}'
        f" {9223372036854775794 if minute == 3 else 4}"
    )
    leaf = 'cluster="a",instance="manager:9315",guid="0x10",port="7"'
    far = 'uplink="gpu01 mlx5_0",uplink_guid="0x20",uplink_port="1",uplink_type="CA"'
    yield f'infiniband_switch_uplink_info{{{leaf},switch="leaf1",{far}}} 1'
    yield f"infiniband_switch_port_link_downed_total{{{leaf}}} {downs + 10}"
    recorded = 'cluster="a",instance="gpu02",device="mlx5_0",port="1",from_fabwatch="first"'
    yield f"node_infiniband_link_downed_total{{{recorded}}} {downs}"  # Not a second flap.


def switches_at(minute):
    """One exporter's walks of two switches, as the stock if_mib module gives them."""
    for name, bounces in (("leaf1", (10, 25, 40)), ("leaf2", ())):
        port = f'{{cluster="s",instance="{name}.lan",ifIndex="1",ifName="swp1"}}'
        yield f"ifOperStatus{port} 1"
        yield f"ifLastChange{port} {max((6000 * x for x in bounces if x <= minute), default=0)}"
        yield f"ifOutErrors{port} 2"


def namesakes_at(minute):
    """Pairs of series of one port's name: of two hosts, and of one that two replicas scrape."""
    for pair, one, other, more in (
        ("sites", 'site="x",instance="n1:9100"', 'site="y",instance="n1:9101"', 2),
        ("idle", 'cluster="x",instance="n1"', 'cluster="y",instance="n1"', 0),
        ("replicas", 'replica="0",instance="n1"', 'replica="1",instance="n1"', 0),
    ):
        for labels, downs in ((one, 5), (other, 5 + more)):
            port = f'pair="{pair}",{labels},device="mlx5_0",port="1"'
            yield f"node_infiniband_link_downed_total{{{port}}} {downs}"


def own_series():
    """What a pair of daemons exported, of which one started later."""
    rigs = {"first": Rig(hosts=1, rails=1), "second": Rig(hosts=1, rails=1)}
    for minute in range(30):
        for name, rig in rigs.items():
            if name == "first" or minute >= 5:
                rig.bounce("h1:mlx5_0", int(minute in (2, 10, 20)))
                rig.rate("h1:mlx5_0", corrected_bits=1, rx_bits=8e9)
                rig.set("h1:mlx5_0", bias_ma=7.5)
                shown = np.ones(len(rig.step().snapshot.wiring), np.bool_)
                text = b"".join(
                    x for y in PortRenderer().render(rig.snapshot, shown) for x in y.chunks
                ).decode()
                for line in text.splitlines():
                    if not line.startswith("#"):
                        yield minute, line.replace("{", f'{{cluster="b",instance="{name}",', 1)


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    folder, address = tmp_path_factory.mktemp("prometheus"), f"127.0.0.1:{free_port()}"
    scraped = [(minute, line) for minute in range(MINUTES) for line in exporters_at(minute)]
    scraped += [(minute, line) for minute in range(45) for line in switches_at(minute)]
    scraped += [(minute, line) for minute in range(8) for line in namesakes_at(minute)]
    series = defaultdict(list)
    for minute, line in (*scraped, *own_series()):
        series[line.rpartition(" ")[0]].append(f"{line} {BEGAN + 60 * minute}\n")
    lines = [line for name in sorted(series) for line in series[name]]
    (folder / "history").write_text("".join(lines) + "# EOF\n")
    (folder / "prometheus.yml").write_text("{}")
    backfill = ["tsdb", "create-blocks-from", "openmetrics", "history", "data"]
    subprocess.run([need("promtool", "prometheus"), *backfill], cwd=folder, check=True)
    argv = [need("prometheus", "prometheus"), "--config.file=prometheus.yml"]
    argv += ["--storage.tsdb.path=data", f"--web.listen-address={address}"]
    argv += [f"--query.max-samples={MAX_SAMPLES}"]
    with subprocess.Popen(argv, cwd=folder, stderr=subprocess.DEVNULL) as prometheus:
        try:
            until(lambda: get(f"http://{address}/-/ready")[0] == 200, "Prometheus")
            yield f"http://{address}"
        finally:
            prometheus.kill()


def analyze(*arguments):
    result = CliRunner().invoke(
        build_app(), ["analyze", "--json", *arguments], catch_exceptions=False
    )
    return json.loads(result.stdout)


def steps(url, cluster, step=None):
    with closing(PrometheusServer(url, f'cluster="{cluster}"', None, None)) as server:
        past = LookBack(server, Config(), BEGAN - 30, BEGAN + 7200, step)
        return past, list(past.steps())


def flaps(report):
    found = (each for each in report["incidents"] if each["severity"] != "info")
    return [(x["kind"], {f"{p['node']}:{p['port']}" for p in x["ports"]}) for x in found]


def test_last_weeks_flap_is_one_incident_whichever_exporters_saw_it(url):
    report = analyze("--prometheus", url, "--start", "3d", "--select", '{cluster="a"}')
    assert flaps(report) == [("flap", {"gpu01:mlx5_0", "leaf1:7"})]
    assert iso_time(BEGAN + 19 * 60) <= report["incidents"][0]["began_at"] <= iso_time(BEGAN + 1200)
    assert report["start"] == iso_time(BEGAN)
    assert report["end"] == iso_time(BEGAN + 89 * 60)
    assert report["ports"] == 3
    assert report["links"] == 2
    assert report["warnings"] == [f"Prometheus has no samples before {iso_time(BEGAN)}"]


def test_a_switchs_flap_is_found_in_snmp_exporters_history(url):
    times = "--start", iso_time(BEGAN), "--end", iso_time(BEGAN + 3600)
    report = analyze("--prometheus", url, *times, "--select", 'cluster="s"')
    assert flaps(report) == [("flap", {"leaf1:swp1"})]
    assert "3 times" in report["incidents"][0]["summary"]
    assert "these series count errors, and are not read: ifOutErrors" in report["warnings"]


def test_replicas_of_one_scrape_are_one_cluster(url):
    times = "--start", iso_time(BEGAN), "--end", iso_time(BEGAN + 600)
    assert analyze("--prometheus", url, *times, "--select", 'pair="replicas"')["ports"] == 1


def test_each_sample_comes_once_with_its_own_time_though_the_server_limits_a_query(url):
    assert MINUTES * 5 > MAX_SAMPLES
    past, taken = steps(url, "a")
    assert past.interval == 60
    assert [now for now, _ in taken] == [BEGAN + 60 * minute for minute in range(MINUTES)]
    ports = [ports_of(batch) for _, (batch,) in taken]
    blank = [at for at, x in enumerate(ports) if "link_replays" not in x["gpu01:gpu0/pcie"]]
    silent = [at for at, x in enumerate(ports) if "link_downs" not in x["gpu01:mlx5_0"]]
    assert blank == [3]
    assert silent == list(SILENT)


@pytest.mark.parametrize(("step", "minutes"), [(1, range(90)), (1800, [15, 45, 75])])
def test_a_step_takes_its_last_sample_and_is_no_shorter_than_a_scrape(url, step, minutes):
    past, taken = steps(url, "a", step)
    assert [now for now, _ in taken] == [BEGAN + 60 * minute for minute in minutes]
    assert bool(past.warnings) == (step == 1)


def test_fabwatchs_own_series_come_back_in_their_units_and_a_pair_is_counted_once(url):
    port = ports_of(steps(url, "b")[1][1][1][0])["h1:mlx5_0"]
    assert [port[x] for x in ("speed_gbps", "bias_ma", "corrected_bits")] == [400, 7.5, 60]
    assert port["rx_bits"] == pytest.approx(480e9)
    times = "--start", iso_time(BEGAN), "--end", iso_time(BEGAN + 3600)
    report = analyze("--prometheus", url, *times, "--select", 'cluster="b"')
    assert flaps(report) == [("flap", {"h1:mlx5_0", "l0:1"})]
    assert "3 times" in report["incidents"][0]["summary"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "needs --start"),
        (["--start", "lately"], "--start: expected a time"),
        (["--start", "1d", "--end", "2d"], "before --end"),
        (["--start", "1d", "--step", "often"], "--step: expected a duration"),
        (["--start", "1h"], "has no series of node_exporter"),
        (["--start", "3d", "--end", "1d", "--select", 'cluster="c"'], "check the times"),
        (["--start", "1d", "--select", 'a="b"} or up{'], "--select: expected labels"),
        (["--start", "1d", "--token-file", "absent"], "--token-file: cannot read"),
        (["--start", "3d", "--select", 'pair="sites"'], """one n1:mlx5_0.*--select 'site="y"'"""),
        (["--start", "3d", "--select", 'pair="idle"'], """--select 'cluster="y"'"""),
        (["--start", "1d", "trace.csv"], "either files"),
    ],
)
def test_bad_arguments_name_the_fix(url, arguments, message):
    with pytest.raises(InputError, match=message):
        analyze("--prometheus", url, *arguments)


def test_a_server_that_cannot_be_read_is_a_failure_that_shows_no_password():
    with pytest.raises(SourceError, match=r"^cannot read from Prometheus: Connection refused$"):
        analyze("--prometheus", f"http://me:hush@127.0.0.1:{free_port()}", "--start", "1d")
