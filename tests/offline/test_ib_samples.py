"""Each real sample against the values in its SOURCES.md, less the aggregation nodes."""

from collections import Counter

import pytest

from fabwatch.offline.inspection import UnknownFormatError, inspect

SX6036, TEGNER = "ys23ib4", "klemming-tegner-rtr-2"
FULL = 2**32 - 1
# Facts by name, and a port's values by (port, value).
SAMPLES = {
    "ibnetdiscover/hdr-selene-compute.txt.gz": {
        "switches": 666,
        "adapters": 4341 - 666,
        "links": {200: 12852 - 666},
        "chassis": 0,
    },
    "ibnetdiscover/ndr-dgx.txt": {
        "switches": 40,
        "adapters": 582 - 40,
        "links": {400: 1114 - 40},
        ("A09-P1-IBLEAF-04-04:3", "label"): "2/1",
    },
    "ibnetdiscover/hdr-director-putty-log.txt.gz": {
        "switches": 400,
        "adapters": 2328,
        "links": {200: 8719, 100: 4},
        "chassis": 4,
    },
    "ibnetdiscover/edr-cs7500-director.txt": {
        "switches": 174,
        "adapters": 1644 - 174,
        "links": {100: 3443 - 174},
        "chassis": 2,
    },
    "ibnetdiscover/hdr-lab-loopback-lid0.txt": {
        "switches": 60,
        "adapters": 2,
        "links": {200: 805, 10: 2},
    },
    "ibnetdiscover/mixed-small-lab.txt": {
        "switches": 2,
        "adapters": 13 - 1,
        "links": {56: 12, 40: 1, 100: 2},
    },
    "ibnetdiscover-ports/qdr-avakas-show.txt": {
        "switches": 25,
        "host ports": 281,
        "links": {40: 568, 20: 1},
        "down": 43,
    },
    "ibnetdiscover-ports/qdr-plafrim-show.txt": {
        "switches": 9,
        "host ports": 125,
        "links": {40: 163, 20: 32, 10: 6},
        "down": 35,
    },
    "ibnetdiscover-ports/edr.txt": {"links": {100: 4}, "down": 2},
    "ibnetdiscover-ports/hdr-split-spaces.txt": {
        "links": {200: 3 - 2},
        "down": 3,
        ("5FB0405-leaf-IB01:79", "label"): "40",
    },
    "ibnetdiscover-ports/malformed-unquoted.txt": {"ports": 1, "down": 1},
    "iblinkinfo/ndr-one-switch.txt": {
        "switches": 1,
        "adapters": 37 - 1,
        "links": {400: 37 - 1},
        "down": 28,
        ("ib-sw-01:33", "label"): "17/1",
    },
    "iblinkinfo/edr-back-to-back.txt": {"switches": 0, "links": {100: 1}},
    "iblinkinfo/edr-degraded-could-be.txt": {
        "links": {56: 1},
        ("ESXI-1-UbuntuServer-1:mlx5_1", "max_speed_gbps"): 100,
    },
    "ibswitches/ibswitches-ndr.txt": {"switches": 1, "nodes": 1},
    "ibswitches/ibhosts-ndr.txt": {"switches": 0, "named localhost": 24},
    "ibqueryerrors/sx6036-saturated.txt": {
        "ports": 14,
        (f"{SX6036}:5", "symbol_errors"): 65535,
        (f"{SX6036}:7", "symbol_errors"): 65535,
        (f"{SX6036}:7", "saturated"): ["symbol_errors"],
        (f"{SX6036}:6", "tx_discards"): 14176,
    },
    "ibqueryerrors/counters-report-port.txt": {
        (f"{TEGNER}:HCA-1", "tx_bytes"): 4 * 19892634015130,
        (f"{TEGNER}:HCA-1", "peer"): "l-2-3 IS5030:34",
    },
    "ibqueryerrors/report-port-2009-names.txt": {
        "links": {20: 2},
        ("MT47396 Infiniscale-III Mellanox Technologies:10", "link_downs"): 1,
        ("MT47396 Infiniscale-III Mellanox Technologies:12", "tx_discards"): 1,
    },
    "perfquery/x-switch-two-ports.txt": {
        ("lid-1719:1", "tx_wait_ticks"): 22730501,
        ("lid-1719:2", "tx_wait_ticks"): 36510964,
    },
    "perfquery/x-hca.txt": {("lid-134:1", "tx_bytes"): 4 * 9049592493976},
    "perfquery/x-data-only.txt": {
        ("lid-996:1", "rx_bytes"): 4 * 2004499376220,
        ("lid-996:1", "symbol_errors"): None,
    },
    "perfquery/basic-switch-port0.txt": {("lid-1:0", "rx_errors"): 0},
    "perfquery/basic-saturated-excerpt.txt": {
        ("lid-1:1", "tx_bytes"): 4 * FULL,
        ("lid-1:1", "saturated"): ["tx_bytes"],
    },
    "perfquery/E-switch.txt": {("lid-1719:1", "saturated"): []},
    "perfquery/E-hca.txt": {("lid-134:1", "saturated"): []},
    "ibstat/a100-active.txt": {"speeds": {200: 9}},
    "ibstat/a100-ibpanic-exit255.txt": {"speeds": {200: 8}, "warns of": "mlx5_8"},
    "ibstat/h100-active.txt": {"speeds": {400: 8, 100: 4}},
    "ibstat/h100-some-down.txt": {"ports": 12, "down": 3, "at 400": 8},
    "ibstat/h100-down-polling.txt": {"ports": 12, "down": 2},
    "ibstat/ibstatus-a100.txt": {"format": "ibstatus", "ports": 9, ("host:mlx5_7", "lanes"): 4},
    "ibstat/one-port-no-sm.txt": {"speeds": {100: 1}, "down": 0},
    "sysfs/h100-node": {
        "ports": 9,
        "at 400": 8,
        ("h100-node:mlx5_1", "saturated"): ["link_downs", "buffer_overruns"],
        ("h100-node:mlx5_0", "rx_errors"): 14,
    },
    "sysfs/mlx4-i40iw": {
        "ports": 3,
        ("mlx4-i40iw:mlx4_0", "tx_bytes"): 4 * 3733440,
        ("mlx4-i40iw:mlx4_0", "tx_wait_ticks"): FULL,
    },
    "ibdiagnet/hdr-cs8500.ibnetdiscover": {
        "format": "ibnetdiscover",
        "switches": 192,
        "adapters": 1182 - 192,
        "links": {200: 4080 - 192, 100: 64},
        "chassis": 2,
    },
    "ibdiagnet/hdr-excerpt.net_dump": {
        "format": "ibdiagnet-net-dump",
        "links": {200: 8},
        ("DSM09-0101-0603-40IB1:1", "peer"): "dsm09-0101-0602-01ib0:40",
    },
    "ibdiagnet/edr-excerpt.pm": {
        "format": "ibdiagnet-pm",
        ("ESXI-1-UbuntuServer-1:mlx5_1", "link_downs"): 5,
        ("ESXI-1-UbuntuServer-1:mlx5_1", "tx_discards"): 11,
    },
    "ibdiagnet/edr-port-labels.iblinkinfo": {
        "format": "iblinkinfo",
        "links": {100: 1},
        ("ESXI-2-UbuntuServer-1:mlx5_1", "label"): "B94D0F1/1/1",
    },
    "node-name-map/manpage-example.map": {"nodes": 14},
    "node-name-map/fabricmon.map": {"nodes": 4},
    "ibswinfo/sb7790.txt": {
        ("SwitchIB Mellanox Technologies:0", "temperature_celsius"): 45,
        "warns of": "fan status ERROR",
    },
    "ibswinfo/qm8790.txt": {("Quantum Mellanox Technologies:0", "temperature_celsius"): 53},
}


def facts(contents):
    ports = contents.to_json(1)["ports"]
    hosts = {node.name for node in contents.nodes if node.role == "host"}
    on_hosts = [port for port in ports if port["node"] in hosts]
    speeds = Counter(port["values"].get("speed_gbps") for port in ports)
    found = {
        "format": contents.format,
        "nodes": len(contents.nodes),
        "switches": sum(node.role == "switch" for node in contents.nodes),
        "adapters": len({port.get("guid") for port in on_hosts}),
        "named localhost": sum(name.startswith("localhost") for name in hosts),
        "chassis": len({node.chassis for node in contents.nodes} - {None}),
        "links": Counter(link.speed_gbps for link in contents.links),
        "ports": len(ports),
        "host ports": len(on_hosts),
        "down": sum(port["values"].get("up") == 0 for port in ports),
        "speeds": speeds,
        "at 400": speeds[400],
    }
    for port in ports:
        name = f"{port['node']}:{port['port']}"
        found |= {(name, key): value for key, value in (port | port["values"]).items()}
    for a, b, *_ in contents.links:
        found |= {(str(a), "peer"): str(b), (str(b), "peer"): str(a)}
    return found


@pytest.mark.parametrize("name", SAMPLES)
def test_a_sample(samples, name):
    expected = {"format": name.partition("/")[0]} | SAMPLES[name]
    contents = inspect(samples / "infiniband" / name, 0)
    assert expected.pop("warns of", "") in " ".join(contents.warnings)
    found = facts(contents)
    assert {key: found.get(key) for key in expected} == expected


def test_ibdiagnets_console_is_refused_with_its_cause(samples):
    paths = list((samples / "infiniband").glob("ibdiagnet/console-*"))
    assert paths
    for path in paths:
        with pytest.raises(UnknownFormatError, match=r"knows: it (is|begins)"):
            inspect(path, 0)
