"""Traces from a packet simulator that shares nothing with fabwatch."""

import json

import pandas as pd
import pytest

from tests.support.analysing import analyze, raised

RUNS = (
    "all-to-all-b",
    "background-a",
    "ecn-incast-a",
    "hash-collision-a",
    "incast-b",
    "slow-receiver-a",
    "slow-uplink-b",
    "two-incasts-one-leaf-b",
)
DROPPED = {
    "nothing": [],
    "paused time": ["tx_stall_seconds", "tx_pause_seconds"],
    "speeds": ["speed_gbps"],
}


@pytest.mark.parametrize("dropped", DROPPED)
@pytest.mark.parametrize("run", RUNS)
def test_each_root_is_named_and_little_else(samples, tmp_path, run, dropped):
    folder, trace = samples / "traces/htsim-congestion" / run, tmp_path / "trace.parquet"
    pd.read_parquet(folder / "trace.parquet").drop(columns=DROPPED[dropped]).to_parquet(trace)
    truth = json.loads((folder / "truth.json").read_text())
    roots = {f"{each['node']}:{each['port']}" for each in truth["roots"]}
    warnings = raised(analyze(trace, topology=folder / "topology.csv"))
    assert roots <= {port for each in warnings for port in each}
    others = [each for each in warnings if roots.isdisjoint(each)]
    # Frames do not say that the pauses behind this run's 93 % full trunk are brief.
    assert len(others) <= ((run, dropped) == ("two-incasts-one-leaf-b", "paused time"))
