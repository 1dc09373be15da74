"""Both ways of reading a fabric give the same numbers, and never invent a zero."""

import json
import random
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

READER = Path(__file__).parents[1] / "support" / "read_lab.py"
ERRORS = {
    "SymbolErrorCounter": ("symbol_errors", 16),
    "LinkErrorRecoveryCounter": ("link_recoveries", 8),
    "LinkDownedCounter": ("link_downs", 8),
    "PortRcvErrors": ("rx_errors", 16),
    "PortXmitDiscards": ("tx_discards", 16),
    "PortRcvSwitchRelayErrors": ("relay_errors", 16),
    "PortXmitConstraintErrors": ("tx_constraint_errors", 8),
    "PortRcvConstraintErrors": ("rx_constraint_errors", 8),
    "LocalLinkIntegrityErrors": ("integrity_errors", 4),
    "ExcessiveBufferOverrunErrors": ("buffer_overruns", 4),
    "VL15Dropped": ("vl15_dropped", 16),
    "PortXmitWait": ("tx_wait_ticks", 32),
}
TRAFFIC = {
    "PortXmitData": ("tx_bytes", 4),
    "PortRcvData": ("rx_bytes", 4),
    "PortXmitPkts": ("tx_packets", 1),
    "PortRcvPkts": ("rx_packets", 1),
}
PORT_COUNTERS = 0x12
OUR_OWN_QUERIES = 10**8  # They count as traffic.

both_methods = pytest.mark.parametrize("method", ["direct", "commands"])


@contextmanager
def reader(lab, method):
    argv, pipes = [sys.executable, READER, method], subprocess.PIPE
    with subprocess.Popen(
        argv, env=lab.env(), cwd=lab.directory, stdin=pipes, stdout=pipes
    ) as child:

        def sweep(key=None):
            child.stdin.write(b"\n")
            child.stdin.flush()
            ports = json.loads(child.stdout.readline())
            if key:
                return ports[key]
            nodes = lab.topology.nodes
            return {end: ports[f"{nodes[end[0]].guid}:{end[1]}"] for end in lab.topology.peers}

        yield sweep


@both_methods
def test_random_counters_read_back(big_lab, method):
    draw = random.Random(7)
    errors = {
        (end, name): draw.choice([0, 2**bits - 1, draw.getrandbits(bits)])
        for end in big_lab.topology.peers
        for name, (_, bits) in ERRORS.items()
    }
    traffic = {
        (end, name): draw.getrandbits(63) for end in big_lab.topology.peers for name in TRAFFIC
    }
    big_lab.set_counters((*end, name, value) for (end, name), value in errors.items())
    big_lab.set_counters((*end, f"PortCountersExtended.{x}", n) for (end, x), n in traffic.items())
    with reader(big_lab, method) as sweep:
        read = sweep()
    assert {(end, name): read[end][ERRORS[name][0]] for end, name in errors} == errors
    for (end, name), value in traffic.items():
        ours, unit = TRAFFIC[name]
        assert 0 <= read[end][ours] - value * unit < OUR_OWN_QUERIES


@both_methods
def test_a_lost_datagram_is_missing_and_never_zero(lab, method):
    lab.set_counters((*end, "SymbolErrorCounter", 9) for end in lab.topology.peers)
    with reader(lab, method) as sweep:
        assert {values["symbol_errors"] for values in sweep().values()} == {9}

        lab.drop("leaf02", 100, attribute=PORT_COUNTERS)
        read = sweep()
        assert {read[end]["symbol_errors"] for end in read if end[0] == "leaf02"} == {None}
        assert {read[end]["symbol_errors"] for end in read if end[0] == "leaf01"} == {9}

        lab.drop("leaf02", 50, attribute=PORT_COUNTERS)
        seen = {values["symbol_errors"] for _ in range(15) for values in sweep().values()}
        assert seen == {9, None}

        lab.drop("leaf02", 0)
        lab.drop("node003-mlx5_0", 100)
        assert set(sweep()["node003-mlx5_0", 1].values()) == {None}


def test_ports_that_a_sum_covers_are_skipped_and_no_count_is_lost(lab):
    draw, ends = random.Random(3), list(lab.topology.peers)
    truth = {(end, name): 0 for end in ends for name in ERRORS}

    def change(values):
        truth.update(values)
        lab.set_counters((*end, name, value) for (end, name), value in values.items())

    def is_right(read):
        return {(end, name): read[end][ERRORS[name][0]] for end, name in truth} == truth

    def packets_in_six_sweeps():
        """Counted by the simulator, at the port that the collector sends from."""
        sent = [sweep()["node001-mlx5_0", 1]["tx_packets"] for _ in range(10)]
        return sent[9] - sent[3]

    with reader(lab, "direct") as sweep:
        quiet = packets_in_six_sweeps()
        for number in range(4):  # A clear and a rise that cancel, in either kind of sweep.
            old, new = (("leaf01", 1 + x % 2) for x in (number, number + 1))
            change({(old, "PortRcvErrors"): 0, (new, "PortRcvErrors"): 5})
            assert is_right(sweep()) or is_right(sweep())
            assert all(is_right(sweep()) for _ in range(3 + number % 2))
        for _ in range(30):
            end, name = draw.choice(list(truth))
            rise, full = draw.choice([1, 1, 9, 300, 2**32]), 2 ** ERRORS[name][1] - 1
            change({(end, name): min(truth[end, name] + rise, full) * (draw.random() > 0.2)})
            assert is_right(sweep())
        change({(end, "SymbolErrorCounter"): 40_000 for end in ends})  # Every sum is full.
        # Each quiet sweep skipped half of the 24 switch ports, for at most four sums.
        assert packets_in_six_sweeps() - quiet >= 6 * (12 - 4)


def test_a_datagram_confirms_the_master_until_it_stops(lab):
    (folder := lab.directory / "bin").mkdir()
    real = shutil.which("sminfo", path=lab.env()["PATH"])
    (folder / "sminfo").write_text(f'#!/bin/sh\necho >>{folder}/runs\nexec {real} "$@"\n')
    (folder / "sminfo").chmod(0o755)
    with reader(lab, "direct") as sweep:
        assert [sweep("managers") for _ in range(3)] == [{"1": "master"}] * 3
        assert (folder / "runs").read_text() == "\n"
        lab.kill_manager()
        assert sweep("managers") == {}
