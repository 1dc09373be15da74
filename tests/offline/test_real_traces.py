"""Other people's measurements, with default settings: only their columns are renamed."""

import numpy as np
import pandas as pd
import pytest

from fabwatch.config.schema import load_config
from fabwatch.offline.analysis import run_analysis
from fabwatch.offline.recording import load_recording

CISCO_COLUMNS = {
    "timestamp": "time",
    "device": "node",
    "interface-name": "port",
    "bytes-received": "rx_bytes",
    "bytes-sent": "tx_bytes",
    "packets-received": "rx_packets",
    "packets-sent": "tx_packets",
    "input-drops": "rx_discards",
    "output-drops": "tx_discards",
    "carrier-transitions": "link_transitions",
    "crc-errors": "rx_errors",
}
CABLE_COLUMNS = ["node_a", "port_a", "node_b", "port_b"]


@pytest.fixture
def analyze(tmp_path):
    def run(*traces, cables=None):
        paths = [tmp_path / f"{number}.parquet" for number in range(len(traces))]
        for trace, path in zip(traces, paths, strict=True):
            trace.to_parquet(path)
        topology = None if cables is None else tmp_path / "cables.csv"
        if topology:
            cables.to_csv(topology, index=False)
        config = load_config(None)
        replay, inputs, _, engine, *_ = load_recording(config, paths, topology, None)
        return run_analysis(config.rules, engine, replay.steps(), inputs).incidents

    return run


def paging(incidents):
    return [each for each in incidents if each.severity != "info"]


def ports(incident):
    return {str(port).replace("HundredGigE0/0/0/", "") for port in incident.ports}


def coherent(trace):
    ends = trace[["node", "port"]].drop_duplicates().set_axis(CABLE_COLUMNS[:2], axis=1)
    return ends.assign(node_b="far " + ends.node_a, port_b=ends.port_a, medium="coherent")


def cisco(samples, analyze, run, cabled):
    folder = samples / "traces/cisco-clos-counters"
    counters = pd.read_csv(folder / run / "counters.csv.gz").rename(columns=CISCO_COLUMNS)
    state = pd.read_csv(folder / run / "state.csv.gz").rename(columns=CISCO_COLUMNS)
    state["up"] = (state["line-state"] == "im-state-up").astype(int)
    state["enabled"] = (~state["state"].str.contains("admin")).astype(int)
    cables = pd.read_csv(folder / "links.csv").set_axis(CABLE_COLUMNS, axis=1) if cabled else None
    state = state[["time", "node", "port", "up", "enabled"]].assign(speed_gbps=100)
    return analyze(counters[list(CISCO_COLUMNS.values())], state, cables=cables)


# The cabling is as of 21 January 2020. It is used for that day and the next: later, it is stale.
@pytest.mark.parametrize(
    ("run", "cabled"),
    [("200121_0803_ecmp", True), ("200121_0803_ecmp", False), ("S-200124_0247_bfd_break", False)],
)
def test_the_flapping_cisco_port_and_nothing_else(samples, analyze, run, cabled):
    (incident,) = paging(cisco(samples, analyze, run, cabled))
    assert incident.kind == "flap"
    assert "leaf8:18" in ports(incident)
    transitions = 17 if run == "200121_0803_ecmp" else 12
    assert incident.lead.evidence["downs"] in (transitions // 2, (transitions + 1) // 2)


@pytest.mark.parametrize(
    "run",
    [
        "S-200122_1729_iflap_ifdown",
        "S-200122_1729_iflap_ifup",
        "S-200202_2014_evtmix-1",
        "11_leaf7",
        "S-200122_1802_ecmp_low_traffic-2",
        "S-200122_1624_blackhole_big",
    ],
)
def test_planned_shutdowns_stray_errors_and_routing_faults_are_quiet(samples, analyze, run):
    incidents = cisco(samples, analyze, run, cabled="200122" in run)
    assert [each.summary for each in paging(incidents)] == []


def test_the_labelled_imbalance(samples, analyze):
    found = [x for x in cisco(samples, analyze, "200121_0803_ecmp", True) if x.kind == "imbalance"]
    egress = {x.lead.evidence["egress"].replace("HundredGigE0/0/0/", "") for x in found}
    assert egress == {"spine3:2", "spine3:6", "spine3:10", "spine3:14"}


def test_a_storm_of_509_transitions_is_one_incident(samples, analyze):
    log = pd.read_csv(samples / "traces/cisco-flap-syslog/transitions.csv")
    log = log.rename(columns={"timestamp": "time", "device": "node"})
    log["up"] = (log.state == "Up").astype(int)
    log["enabled"] = (log.state != "Administratively Down").astype(int)
    port = "HundredGigE0/0/0/8"
    cables = pd.DataFrame([["leaf3", port, "spine2", port]], columns=CABLE_COLUMNS)
    incidents = analyze(log[["time", "node", "port", "up", "enabled"]], cables=cables)
    by_ports = {frozenset(ports(each)): each for each in incidents}
    assert len(incidents) == len(by_ports) == 2
    storm = {finding.kind: finding for finding in by_ports[frozenset({"leaf3:30"})].findings}
    assert list(storm) == ["link_down", "flap"]
    assert storm["flap"].evidence["downs"] >= 254
    # Two pulled modules count, once each. The two shutdowns do not.
    assert by_ports[frozenset({"leaf3:8", "spine2:8"})].lead.evidence["downs"] in (2, 3)


def test_the_testbed_s_46_episodes_are_one_incident_and_its_control_is_silent(samples, analyze):
    rows = pd.read_csv(samples / "traces/optical-testbed-ber/SoftFailure_dataset.csv.gz")
    rows = rows[rows.Type == "Devices"]
    trace = pd.DataFrame(
        {"time": rows.Timestamp, "node": rows.ID, "port": "1", "raw_ber": rows.BER}
    )
    (incident,) = analyze(trace, cables=coherent(trace))
    assert incident.kind == "ber_drift"
    assert incident.severity == "warning"
    assert incident.state == "open"
    assert "SPO2/18/11:1" in ports(incident)
    assert 0 < incident.opened_at - 1624471835 < 30


def test_no_drift_among_the_alibaba_receivers(samples, analyze):
    rows = pd.read_csv(samples / "traces/alibaba-production-ber/performance_elec.csv.gz")
    rows = rows[rows.stats_type == "avg"]
    names = {"node": rows.side + rows.och_group.astype(str), "port": rows.och.astype(str)}
    trace = pd.DataFrame({"time": pd.to_datetime(rows.time), "raw_ber": rows.value, **names})
    assert [
        x.summary for x in analyze(trace, cables=coherent(trace)) if x.kind != "source_down"
    ] == []


@pytest.mark.parametrize("form", ["gauges", "counters"])
def test_under_one_percent_of_a_surveyed_fabric_warns(samples, analyze, form):
    survey = pd.read_csv(samples / "infiniband/ber-survey/fabric-ber.csv.gz")
    ratios = survey[["Raw BER", "Effective BER", "Symbol BER"]].to_numpy(float)
    names = {"node": survey.NodeGUID, "port": survey.PortNumber.astype(str)}
    random, totals, sweeps = np.random.default_rng(0), np.zeros(ratios.shape, np.int64), []
    for sweep in range(20):
        totals = totals + random.poisson(ratios * 400e9 * 300)
        values = {"raw_ber": ratios[:, 0], "effective_ber": ratios[:, 1]}
        if form == "counters":
            columns = "corrected_bits", "uncorrected_codewords", "symbol_errors"
            values = dict(zip(columns, totals.T, strict=True))
        sweeps.append(pd.DataFrame({"time": 300 * sweep, "speed_gbps": 400, **names, **values}))
    warned = {port[:2] for each in paging(analyze(pd.concat(sweeps))) for port in each.ports}
    worst = survey.iloc[ratios[:, 0].argmax()]
    assert (worst.NodeGUID, str(worst.PortNumber)) in warned
    assert len(warned) < 0.01 * len(survey)
