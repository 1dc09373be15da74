"""The rules for moving in, run by promtool on what fabwatch really exports."""

import asyncio
import json
import re
import subprocess

import pytest
from prometheus_client.parser import text_string_to_metric_families

from fabwatch.engine.engine import Engine
from fabwatch.formats.prometheus.meanings import meaning_of
from fabwatch.model.snapshot import DaemonHealth, Inputs
from fabwatch.runtime.files import load_topology
from fabwatch_exporters.metrics.exposition import Exposition, MetricsSettings
from tests.support.deployment import ROOT, output
from tests.support.host_sysfs import DOWN, INFINIBAND, HostSysfs
from tests.support.processes import free_port, get, need, until
from tests.support.rig import START, rules
from tests.tools import compat_rules, metric_reference

RULES = "".join(compat_rules.files().values())
COUNTERS = """port_xmit_data port_rcv_data port_xmit_packets port_rcv_packets link_downed
    link_error_recovery symbol_error port_rcv_errors port_rcv_switch_relay_errors port_xmit_discards
    port_xmit_constraint_errors port_rcv_constraint_errors local_link_integrity_errors
    excessive_buffer_overrun_errors VL15_dropped port_xmit_wait""".split()  # noqa: SIM905


def samples(text, **target):
    """By series, as PromQL writes it."""
    found = (x for family in text_string_to_metric_families(text) for x in family.samples)
    pairs = (
        (x, ",".join(f"{k}={json.dumps(v)}" for k, v in (x.labels | target).items())) for x in found
    )
    return {f"{x.name}{{{labels}}}": x.value for x, labels in pairs}


def check_rules(folder, given, wanted):
    """`wanted` has, by query, the samples that the rules must make of those given."""
    checks = [
        {"expr": query, "exp_samples": [{"labels": x, "value": y} for x, y in found.items()]}
        for query, found in wanted.items()
    ]
    series = [{"series": x, "values": f"{y:f}"} for x, y in given.items()]
    test = {"interval": "1m", "input_series": series, "promql_expr_test": checks}
    files = list(map(str, compat_rules.files()))
    (folder / "test.yml").write_text(json.dumps({"rule_files": files, "tests": [test]}))
    output(need("promtool", "prometheus"), "test", "rules", folder / "test.yml")


def test_the_files_are_current():
    for path, text in compat_rules.files().items():
        assert path.read_text() == text, "run make generated"
    output(need("promtool", "prometheus"), "check", "rules", "--lint-fatal", *compat_rules.files())


def test_every_metric_that_is_used_is_exported():
    exported = set(re.findall(r"fabwatch_\w+", metric_reference.PAGE.read_text()))
    assert set(re.findall(r"(?<![:\w])fabwatch_\w+", RULES)) <= exported


def test_each_counter_has_the_meaning_that_fabwatch_reads_its_name_by():
    pairs = re.findall(r"record: (\w+_total)\n.*\n.*\n.*fabwatch_port_(\w+)_total", RULES)
    assert len(pairs) == 16 + 16 + 22
    assert [(name, meaning_of(name).value) for name, _ in pairs] == pairs


@pytest.mark.slow
def test_a_host_has_the_series_that_the_real_node_exporter_gave(tmp_path):
    sysfs, init = (
        HostSysfs(tmp_path),
        INFINIBAND | {"state": "2: INIT", "rate": "100 Gb/sec (2X HDR)"},
    )
    about = {"board_id": "MT_1", "fw_ver": "28.1", "hca_type": "MT4129"}
    sysfs.device("mlx5_0", "18:00.0", INFINIBAND, **about)
    sysfs.device("mlx5_1", "40:00.0", init, INFINIBAND | DOWN, **about)
    watch = sysfs.watch()
    for times in (0, 1):
        counts = {f"counters/{x}": times * (n % 13 + 1) for n, x in enumerate(COUNTERS)}
        for device, number in (("mlx5_0", 1), ("mlx5_1", 1), ("mlx5_1", 2)):
            sysfs.set(device, counts, number)
        asyncio.run(watch.sweep(2))
    ours = Exposition(MetricsSettings()).render(watch.snapshot, DaemonHealth("1", "east", 10, 0))

    address = f"127.0.0.1:{free_port()}"
    argv = [need("prometheus-node-exporter", "prometheus-node-exporter")]
    argv += [f"--web.listen-address={address}", f"--path.sysfs={sysfs.folder}"]
    argv += ["--collector.disable-defaults", "--collector.infiniband"]
    with subprocess.Popen(argv, stderr=subprocess.DEVNULL) as exporter:
        try:
            until(lambda: get(f"http://{address}/metrics")[0] == 200, "node_exporter")
            theirs = get(f"http://{address}/metrics")[1]
        finally:
            exporter.kill()

    given = samples(ours.decode(), job="fabwatch", instance="a")
    given['node_uname_info{job="node",instance="10.0.0.1:9100",nodename="gpu01.example.org"}'] = 1
    target = {"job": "node", "instance": "10.0.0.1:9100", "from_fabwatch": "a"}
    wanted = {
        series: value
        for series, value in samples(theirs, **target).items()
        if re.match("node_infiniband_(?!info)", series) and not re.search('rate_.*port="2"', series)
    }
    assert len(wanted) == 3 * (len(COUNTERS) + 3) - 1  # A port that is down has no rate.
    check_rules(tmp_path, given, {'{__name__=~"node_infiniband_.*"}': wanted})


def test_a_scanned_switch_has_its_guid_lid_and_uplinks(tmp_path):
    plan = load_topology(ROOT / "tests/fixtures/ibnetdiscover.txt")
    snapshot, _ = Engine(rules(), 10).step(START, [], Inputs(plan))
    ours = Exposition(MetricsSettings()).render(snapshot, DaemonHealth("1", "east", 10, 0))
    leaf = 'from_fabwatch="a",guid="0x0000000000000010",instance="a",job="net",switch="leaf01"'
    adapter = 'uplink="gpu01 mlx5_0",uplink_guid="0x0000000000000022",uplink_lid="3"'
    adapter += ',uplink_port="2",uplink_type="CA"'
    uplink = f'infiniband_switch_uplink_info{{{leaf},port="2",{adapter}}}'
    wanted = {
        'infiniband_switch_info{lid="1"}': {f'infiniband_switch_info{{{leaf},lid="1"}}': 1},
        'infiniband_switch_uplink_info{port="2"}': {uplink: 1},
    }
    check_rules(tmp_path, samples(ours.decode(), job="net", instance="a"), wanted)
