"""`analyze` beside `pandas.read_csv`, and on ten times the trace."""

import statistics
import sys
from pathlib import Path

import pyarrow.csv
import pyarrow.parquet

from tests.benchmarks.speed.measuring import at_most, fresh, run
from tests.support.processes import FABWATCH

SMALL, LARGE = "hosts=16,rails=8,radix=32,levels=2", "default"


def _write_csv(folder):
    trace = pyarrow.parquet.ParquetFile(folder / "trace.parquet")
    options = pyarrow.csv.WriteOptions(quoting_style="none")
    with pyarrow.csv.CSVWriter(
        folder / "trace.csv", trace.schema_arrow, write_options=options
    ) as out:
        for part in trace.iter_batches():
            out.write(part)


def _analysis_of(folder, fabric, hours):
    """At 60 s, with every counter and a dozen faults."""
    scenario = "--scenario", Path(__file__).with_name("dozen_faults.toml")
    run(*FABWATCH, "emulate", "--out", folder, "--fabric", fabric, "--hours", hours, *scenario)
    fresh(_write_csv, folder)
    tables = "--topology", folder / "topology.csv", "--jobs", folder / "jobs.csv"
    return *FABWATCH, "analyze", folder / "trace.csv", *tables, "--json"


def measure(folder):
    for ports, fabric, rounds in ((512, SMALL, 3), (4080, LARGE, 1)):
        analyze = _analysis_of(folder, fabric, 24)
        read = sys.executable, "-c", f"import pandas; pandas.read_csv('{folder}/trace.csv')"
        runs = [(*run(*analyze), run(*read)[0]) for _ in range(rounds)]
        ours, memory, theirs = map(statistics.median, zip(*runs, strict=True))
        work = f"`analyze` of a day's CSV, {ports:,} ports, 12 faults, beside `pandas.read_csv`"
        yield at_most(work, ours / theirs, 3, f"{ours:.1f} s, {theirs:.1f} s")
    short, little = run(*_analysis_of(folder, LARGE, 2.4))
    yield at_most("Ten times the trace: time", ours / short, 12, f"{short:.1f} s, {ours:.1f} s")
    sizes = f"{little >> 20:.0f} MiB, {int(memory) >> 20} MiB"
    yield at_most("Ten times the trace: memory", memory / little, 11, sizes)
