import asyncio
import json
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest

from fabwatch.collectors.base import CollectorContext
from fabwatch.collectors.emulator import EmulatorSettings
from fabwatch.emulator.emulator import Emulator
from fabwatch.emulator.recording import record
from fabwatch.emulator.scenario import Scenario
from fabwatch.emulator.sources import EmulatedSources
from fabwatch.formats.settings_file import validate
from fabwatch.model.batch import MISSING
from fabwatch.util.errors import InputError, ParseError

WHERE = {"node": "leaf01", "port": 1}


def emulator(**keys):
    return Emulator(validate(Scenario, {"fabric": "small"} | keys, Path()), 0, 0)


def run(steps=10, interval=60.0, **keys):
    """Return each step's batches, and the truth about the sources."""
    sources = EmulatedSources(emulator(interval=interval, **keys), 0, 0)
    return [sources.read(interval * step) for step in range(steps)], sources.truth()


def series(steps, name, port="leaf01:1", source=-1):
    batches = [step[source] for step in steps]
    row = [str(each) for each in batches[0].ports].index(port)
    if name == "time":
        return [float(np.broadcast_to(x.time, len(x.ports))[row]) for x in batches]
    columns = (x.counters[name].raw if name in x.counters else x.gauges[name] for x in batches)
    return [column[row].item() for column in columns]


def spoilt(name, at="leaf01:1", **fault):
    """Return a port's true values, and its values with a fault that starts at the sixth sample."""
    steps, _ = run(source_fault=[{"start": "5m"} | fault])
    return series(run()[0], name, at), series(steps, name, at)


def test_with_no_sources_the_true_batch_is_passed_on():
    alone = emulator()
    true = [[alone.sample(60.0 * step)] for step in range(3)]
    (read, truth) = run(3)
    assert series(read, "tx_bytes") == series(true, "tx_bytes")
    assert read[0][0].counters.keys() == true[0][0].counters.keys()
    assert truth == []


def test_each_source_sees_its_own_ends_and_values():
    (_, (hosts, switches)), _ = run(
        2, fabric="roce", source=[{"type": "ethtool"}, {"type": "gnmi"}]
    )
    assert {x.node[:4] for x in hosts.ports} == {"node"}
    assert {x.node[:4] for x in switches.ports} == {"leaf", "spin"}
    assert {"tx_stall_seconds", "link_downs", "fec_bin3", "cnp_sent"} <= hosts.counters.keys()
    assert {"rx_pause_frames", "link_transitions"} <= switches.counters.keys()
    assert not {"tx_stall_seconds", "tx_pause_seconds", "link_downs"} & switches.counters.keys()
    assert 1e-10 < np.median(switches.gauges["raw_ber"]) < 1e-7
    assert len(switches.details) == len(switches.ports)


def test_a_missing_family_is_absent():
    ((batch,),), _ = run(1, source=[{"type": "ufm", "without": ["fec", "optics"]}])
    assert not {"corrected_bits", "fec_bin1"} & batch.counters.keys()
    assert batch.gauges.keys() == {"up", "enabled", "active", "speed_gbps", "lanes"}


def test_one_counter_sticks_in_a_narrow_source_and_goes_on_in_a_wide_one():
    flap = {"kind": "flap", "every": "2s", "down_for": "1s"} | WHERE
    steps, _ = run(15, fault=[flap], source=[{"type": "infiniband"}, {"type": "sysfs"}])
    assert series(steps, "link_downs", "node001:mlx5_0", 0)[-1] > 300
    assert series(steps, "link_downs", "node001:mlx5_0", 1)[-1] == 255


def test_a_full_fec_counter_sticks_in_band():
    poor = {"kind": "poor_link", "raw_ber": 3e-5} | WHERE
    counts = series(run(15, fault=[poor], source=[{"type": "infiniband"}])[0], "corrected_bits")
    assert counts[0] < counts[-1] == 2**32 - 1


def test_a_bounce_is_two_transitions():
    keys = {"fabric": "roce", "source": [{"type": "gnmi"}]}
    steps, _ = run(4, fault=[{"kind": "bounce", "start": "115s"} | WHERE], **keys)
    assert np.diff(series(steps, "link_transitions")).tolist() == [0, 1, 1]


@pytest.mark.parametrize("stale", [False, True])
def test_a_slow_source_repeats_its_values_under_a_fast_daemon(stale):
    steps, _ = run(61, 10.0, source=[{"type": "ufm", "stale": stale}])
    assert np.flatnonzero(np.diff(series(steps, "tx_bytes"))).tolist() == [29, 59]
    assert series(steps, "time") == [10 * x if stale else x // 30 * 300 for x in range(61)]


def test_a_sweep_reads_the_ends_of_some_links_at_different_times():
    def unequal(sweep):
        counters = run(3, source=[{"type": "infiniband", "sweep": sweep}])[0][-1][0].counters
        sent, received = counters["tx_bytes"].raw[::2], counters["rx_bytes"].raw[1::2]
        return np.mean(np.abs(sent.astype(float) - received) > 0.01 * sent)

    assert unequal(0) == 0
    assert 0.2 < unequal("30s") < 0.8


@pytest.mark.parametrize(
    ("fault", "samples"),
    [
        ({"kind": "repeat", "samples": 2}, [0, 1, 2, 3, 4, 4, 4, 7, 8, 9]),
        ({"kind": "old_reading", "age": "3m"}, [0, 1, 2, 3, 4, 2, 6, 7, 8, 9]),
    ],
)
def test_an_old_reading_comes_again(fault, samples):
    true, read = spoilt("rx_bits", **fault)
    assert read == [true[each] for each in samples]


def test_a_torn_sweep_has_old_values_in_its_last_rows():
    steps, _ = run(source_fault=[{"kind": "torn_sweep", "start": "5m"}])
    is_old = steps[5][0].counters["rx_bits"].raw == steps[4][0].counters["rx_bits"].raw
    assert is_old.tolist() == sorted(is_old)
    assert is_old[-1] > is_old[0]


@pytest.mark.parametrize(
    ("name", "fault", "wrong"),
    [
        ("tx_bytes", {"kind": "zeros"}, lambda true: [0]),
        ("link_downs", {"kind": "all_ones", "bits": 16}, lambda true: [65535]),
        ("link_downs", {"kind": "all_ones"}, lambda true: [2**32 - 1]),
        ("link_downs", {"kind": "all_ones", "bits": 64}, lambda true: [MISSING]),
        ("link_downs", {"kind": "too_high", "by": 193}, lambda true: [true + 193]),
        ("tx_bytes", {"kind": "torn_value"}, lambda true: [true - 2**32, true + 2**32]),
        ("temperature_celsius", {"kind": "false_heat"}, lambda true: [255]),
        ("rx_power_dbm", {"kind": "false_dark"}, lambda true: [-40]),
        ("time", {"kind": "wrong_clock", "seconds": 500}, lambda true: [true + 500]),
    ],
)
def test_a_bad_reading_lasts_one_sample_on_its_own_port(name, fault, wrong):
    true, read = spoilt(name, **fault, **WHERE)
    assert read[5] in wrong(true[5])
    assert read[:5] + read[6:] == true[:5] + true[6:]
    elsewhere = spoilt(name, "leaf02:1", **fault, **WHERE)
    assert elsewhere[0] == elsewhere[1]


def test_a_fault_that_recurs_is_one_record_of_the_truth():
    fault = {"kind": "zeros", "node": "leaf01", "start": "2m", "samples": 2, "every": "4m"}
    steps, (truth,) = run(30, source_fault=[fault, {"kind": "zeros", "start": "1h"}])
    assert truth["readings"] == series(steps, "rx_bits").count(0) > 5
    assert truth["start"] == "1970-01-01T00:02:00Z"
    assert len(truth["ports"]) == 16


def test_a_second_agent_reports_other_totals_for_the_same_ports():
    steps, _ = run(3, source_fault=[{"kind": "two_agents", "node": "node001", "duration": "1h"}])
    second, first = (series(steps, "link_downs", "node001:mlx5_0", each) for each in (0, 1))
    assert len({b - a for a, b in zip(first, second, strict=True)} - {0}) == 1
    assert steps[0][0].source == steps[0][1].source


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"source": [{"type": "snmp"}]}, "expected one of emulator, infiniband"),
        ({"source": [{"without": ["luck"]}]}, "expected one of traffic"),
        ({"source": [{"type": "ufm"}] * 2}, "twice"),
        ({"source_fault": [{"kind": "zeros", "source": "ufm"}]}, "not a source"),
        (
            {"source": [{"type": "sysfs"}], "source_fault": [{"kind": "zeros", "node": "leaf01"}]},
            "does not read",
        ),
    ],
)
def test_a_mistake_is_explained(keys, message):
    with pytest.raises((InputError, ParseError), match=message):
        run(1, **keys)


def test_a_trace_holds_what_the_sources_gave(tmp_path):
    keys = {"source": [{"type": "sysfs"}, {"type": "ufm"}]}
    keys["source_fault"] = [{"kind": "too_high", "source": "ufm", "start": "5m"} | WHERE]
    rows = record(emulator(**keys), [60.0 * step for step in range(11)], tmp_path, 0)
    trace = pyarrow.parquet.read_table(tmp_path / "trace.parquet").to_pandas()
    assert rows == len(trace) == 11 * 64 + 3 * 256
    switch = trace[(trace.node == "leaf01") & (trace.port == "1")]
    assert switch.link_downs.astype(float).diff().tolist()[1:] == [200, -200]
    assert switch.module_serial.nunique() == 1
    host = trace[(trace.node == "node001") & (trace.port == "mlx5_0")]
    assert (host.tx_bytes.count(), host.link_downs.count()) == (14, 3)
    (truth,) = json.loads((tmp_path / "truth.json").read_text())["source_faults"]
    assert truth["ports"] == [{"node": "leaf01", "port": "1"}]


def test_the_daemon_reads_the_sources_and_corrects_a_clock_that_is_ahead(tmp_path):
    path = tmp_path / "scenario.toml"
    path.write_text(
        'fabric = "small"\n[[source]]\ntype = "sysfs"\n[[source]]\ntype = "ufm"\n'
        '[[source_fault]]\nkind = "wrong_clock"\nseconds = 3600\n'
    )
    context = CollectorContext(lambda: 1000.0, 60)
    batches = asyncio.run(EmulatorSettings(scenario=path).build("emulator", context).batches())
    assert [(x.source.name, x.time.max()) for x in batches] == [("sysfs", 1000), ("ufm", 1000)]
