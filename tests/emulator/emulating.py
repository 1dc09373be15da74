"""Runs the emulator and reads its counters."""

from pathlib import Path

from fabwatch.emulator.emulator import Emulator
from fabwatch.emulator.scenario import Scenario
from fabwatch.formats.settings_file import validate

ROCE = "hosts=16,rails=4,radix=16,ethernet=1"
TRAIN = {"name": "train", "nodes": "node[001-012]", "step": "2s", "checkpoint_for": 0}


def emulator(*faults, seed=0, **keys):
    return Emulator(
        validate(Scenario, {"fabric": "small", "fault": faults} | keys, Path()), seed, 0
    )


def run(emulated, minutes, interval=60.0):
    return [emulated.sample(interval * step) for step in range(int(minutes * 60 / interval) + 1)]


def row(batch, name):
    return [str(port) for port in batch.ports].index(name)


def rise(batches, counter):
    return batches[-1].counters[counter].raw - batches[0].counters[counter].raw


def risen(batches, counter, above=0):
    """Return the ports on which a counter rose by more than `above`."""
    ports, rises = batches[0].ports, rise(batches, counter)
    return {str(port) for port, each in zip(ports, rises, strict=True) if each > above}


def names(ports):
    """Name the ports of a truth record."""
    return ["{node}:{port}".format(**port) for port in ports]
