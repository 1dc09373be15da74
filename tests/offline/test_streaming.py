"""A trace that is read in parts gives the steps of one that is read whole."""

import gzip
import random
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

from fabwatch.formats.tables.containers import delimited, parquet, part
from fabwatch.offline import spool
from fabwatch.offline.inspection import inspect
from fabwatch.offline.replay import Replay, open_replay
from fabwatch.runtime import files
from fabwatch.util.errors import FabwatchError, InputError
from tests.support import tables

HEADER = "time,node,port,rx_bits,link_downs,rx_power_dbm,up,module_serial,note\n"
FORMS = {
    "csv": str.encode,
    "gzip": lambda text: gzip.compress(text.encode()),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "decimal commas": lambda text: text.replace(",", ";").replace(".", ",").encode(),
    "json lines": tables.json_lines,
    "parquet": tables.parquet,
    "gzipped parquet": lambda text: gzip.compress(tables.parquet(text)),
}


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(part, "PART_CHARACTERS", 1500)
    monkeypatch.setattr(delimited, "_TRIED_CHARACTERS", 80)
    monkeypatch.setattr(parquet, "PART_ROWS", 37)
    monkeypatch.setattr(spool, "IN_MEMORY", 1000)


def uneven_rows():
    """Ports and columns come late, values are lost or read apart, and a module is changed."""
    draw, rows = random.Random(0), []
    for sweep in (*range(20), *range(30, 40)):
        for port in range(4 + sweep // 10):
            time = 1_700_000_000 + 10 * sweep + draw.randrange(16) / 4
            bits = 2**62 + sweep if draw.random() < 0.9 else ""
            power = -draw.randrange(40) / 8 if sweep > 12 else ""
            serial = f"S{port}-{sweep // 15}" if sweep > 5 else ""
            rows.append(f"{time},n,0{port},{bits},{sweep},{power},,{serial},\n")
            rows.append(f'{time + 0.5},n,0{port},,,,1,,"two\nlines"\n' if port % 2 else "")
    return list(filter(None, rows))


def told(replay):
    def values(batch):
        counters = {name: counter.raw.tolist() for name, counter in batch.counters.items()}
        gauges = {name: np.nan_to_num(x, nan=99).tolist() for name, x in batch.gauges.items()}
        return batch.time.tolist(), counters, gauges, dict(batch.details)

    steps = [(now, list(map(values, batches))) for now, batches in replay.steps()]
    return replay.ports, replay.start, replay.end, replay.interval, steps


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("order", ["by time", "by sweep", "by port", "shuffled"])
def test_parts_give_what_the_whole_gives(tmp_path, monkeypatch, form, order):
    rows, path = uneven_rows(), tmp_path / "trace"
    keys = {"by time": str, "by sweep": lambda _: 0, "by port": lambda row: row.split(",")[2]}
    rows.sort(key=keys.get(order, lambda row: random.Random(row).random()))
    path.write_bytes(FORMS[form](HEADER + "".join(rows)))
    warnings = []
    streamed = open_replay([path], warnings.append)
    monkeypatch.undo()
    path.write_text(HEADER + "".join(rows))
    assert told(streamed) == told(streamed) == told(Replay([files.load_trace(path)]))
    assert warnings == [f"{path}: skipped the unknown column 'note'"]


def steady(sweeps, ports=50):
    rows = (
        f"{60 * at},n,{port},{at},0,-1.5,1,,\n" for at in range(sweeps) for port in range(ports)
    )
    return HEADER + "".join(rows)


def test_cells_that_turn_odd_late_in_the_file(tmp_path):
    last = "600,n,0,9007199254740993.0,0,N/A,down,,\n"
    (tmp_path / "trace").write_text(steady(10) + HEADER + last)
    *_, (_, (batch,)) = open_replay([tmp_path / "trace"], print).steps()
    assert batch.counters["rx_bits"].raw[0] == 2**53 + 1
    assert batch.gauges["up"][0] == 0


def test_numbers_that_were_read_directly_still_prove_the_decimal_mark(tmp_path):
    text = steady(10).replace("rx_power_dbm", "speed_gbps").replace("-1.5", "12.5")
    (tmp_path / "trace").write_text(text + '600,n,0,9,0,"1,600",1,,\n')
    *_, (_, (batch,)) = open_replay([tmp_path / "trace"], print).steps()
    assert batch.gauges["speed_gbps"][0] == 1600


def test_a_wider_counter_that_comes_late_is_the_only_one(tmp_path):
    rows = [f"{at},n,1,{at}," + ("7" if at > 90 else "") for at in range(100)]
    text = "\n".join(["time,node,port,link_downed,LinkDownedCounterExtended", *rows])
    (tmp_path / "trace").write_bytes(tables.json_lines(text))
    steps = open_replay([tmp_path / "trace"], print).steps()
    counters = [x for _, batches in steps for each in batches for x in each.counters.values()]
    assert [counter.raw[0] for counter in counters] == [7] * 9


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ((steady(10) + "600,n,0,lots,,,,,\n").encode(), "line 502: rx_bits: expected a number"),
        ((steady(10) + "600,n,0,1,1,1,4,,\n").encode(), "line 502: up: expected 1 or 0"),
        (tables.json_lines(steady(10)) + b'{"time": 6', "line 501: expected one whole"),
        (gzip.compress(steady(10).encode())[:-30], "Compressed file ended"),
        (HEADER.encode(), "it has a header, but no values"),
    ],
    ids=["a cell", "a range", "json", "gzip", "empty"],
)
def test_a_late_fault_is_found_before_the_first_step(tmp_path, content, message):
    (tmp_path / "trace").write_bytes(content)
    with pytest.raises(InputError, match=f"trace: {message}"):
        open_replay([tmp_path / "trace"], print)


def test_no_room_for_the_spool(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path / "absent"))
    (tmp_path / "trace").write_text(steady(10))
    with pytest.raises(FabwatchError, match="set TMPDIR"):
        open_replay([tmp_path / "trace"], print)


@pytest.mark.slow
def test_memory_does_not_grow_with_the_trace(tmp_path, monkeypatch):
    monkeypatch.setattr(part, "PART_CHARACTERS", 200_000)

    def peak(sweeps):
        (tmp_path / "trace").write_text(steady(sweeps, ports=1000))
        tracemalloc.start()
        steps = sum(1 for _ in open_replay([tmp_path / "trace"], print).steps())
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert steps == sweeps
        return most

    assert peak(30) * 1.5 > peak(240)


def test_a_trace_is_told_by_its_start(tmp_path):
    (tmp_path / "trace").write_text(steady(10) + "broken")
    (tmp_path / "other").write_text("job,nodes,gpus\n")
    assert [spool.is_trace(tmp_path / x) for x in ("trace", "other", ".")] == [True, False, False]


@pytest.mark.parametrize("form", ["csv", "json lines", "parquet"])
@pytest.mark.parametrize("shuffled", [False, True])
def test_inspect_gives_the_latest_values_however_a_trace_is_cut(tmp_path, form, shuffled):
    rows, path = uneven_rows(), tmp_path / "trace"
    if shuffled:
        random.Random(0).shuffle(rows)
    path.write_bytes(FORMS[form](HEADER + "".join(rows)))
    whole = files.load_trace(path, print)
    for port in inspect(path, 0).to_json(4e-9)["ports"]:
        own = whole.port == [x.port for x in whole.ports].index(port["port"])
        bits = whole.counters["rx_bits"].raw[own & whole.known("rx_bits")]
        assert port["values"]["rx_bits"] == bits[-1]
        assert port["values"]["link_downs"] == 39
        assert (
            port["values"]["rx_power_dbm"]
            == whole.gauges["rx_power_dbm"][own & whole.known("rx_power_dbm")][-1]
        )
        assert port["module"]["serial"] == f"S{int(port['port'])}-2"


def test_a_trace_is_analysed_without_the_slow_imports(tmp_path):
    (tmp_path / "trace.csv").write_text("time,node,port,link_downs,up\n60,a,1,0,\n120,a,1,,1\n")
    (tmp_path / "jobs.csv").write_text("job,nodes,gpus\n7,a,8\n")
    (tmp_path / "plan.csv").write_text("node_a,port_a,node_b,port_b\na,1,b,1\n")
    command = [sys.executable, "-X", "importtime", "-m", "fabwatch", "analyze", "trace.csv"]
    command += ["--jobs", "jobs.csv", "--topology", "plan.csv", "--json"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    imported = {line.split()[-1] for line in done.stderr.splitlines()}
    assert "pyarrow" in imported
    assert not imported & {"pandas", "scipy", "aiohttp", "rich", "fabwatch.offline.inspection"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_names_that_first_appear_in_a_late_part_are_read_and_checked(tmp_path, encoding):
    path, rows = tmp_path / "trace.csv", [f"{time},a,1,0" for time in range(1, 400)]
    rows += ["400,a,1.0,0", "400, kü ,1,0", "400,a1,1,0", "400,a,11,0"]
    path.write_text("\r\n".join(["time,node,port,link_downs", *rows]), encoding)
    assert list(map(str, open_replay([path], pytest.fail).ports)) == ["a:1", "kü:1", "a1:1", "a:11"]
    path.write_text("\n".join(["time,node,port,link_downs", *rows, "401,#REF!,1,0"]), encoding)
    with pytest.raises(InputError, match="line 405: node: expected a name"):
        open_replay([path], pytest.fail)
