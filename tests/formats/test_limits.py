"""A small file may stand for far more than memory holds."""

import gzip
import io
import json
import os
import time
import tracemalloc
import zipfile
from contextlib import contextmanager
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fabwatch.formats import hostlist
from fabwatch.formats.tables import table
from fabwatch.formats.tables.containers import part, workbook
from fabwatch.offline.inspection import inspect
from fabwatch.offline.replay import open_replay
from fabwatch.runtime import files
from fabwatch.util.errors import InputError, ParseError
from tests.support import tables


@contextmanager
def refused(message, within_mib):
    """It is refused before Python has allocated that much."""
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=message):
            yield
        assert tracemalloc.get_traced_memory()[1] < within_mib << 20
    finally:
        # Python 3.11 crashes if tracing stops while a thread of Arrow awaits the GIL (gh-128679).
        time.sleep(0.05)
        tracemalloc.stop()


@pytest.fixture
def sparse(tmp_path):
    def sparse(start, gib):
        (tmp_path / "large").write_bytes(start)
        os.truncate(tmp_path / "large", gib << 30)
        return tmp_path / "large"

    yield sparse
    (tmp_path / "large").unlink()


@pytest.mark.parametrize(
    "load",
    [
        lambda path: inspect(path, 0),
        files.load_topology,
        files.load_jobs,
        files.load_hosts,
        files.load_pace,
        files.load_routes,
    ],
)
def test_a_file_over_the_limit_is_refused_unread(sparse, load):
    with refused("larger than the limit of 8 GiB", within_mib=64):
        load(sparse(b"", 9))


@pytest.mark.slow
def test_a_large_file_of_no_known_format_is_refused_by_its_start(sparse):
    with refused("not a format that fabwatch knows", within_mib=128):
        inspect(sparse((b"x" * 99_999 + b"\n") * 100, 7), 0)


def test_gzip_counts_unzipped(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_BYTES", 256 << 20)
    (tmp_path / "jobs.gz").write_bytes(gzip.compress(bytes(1 << 20)) * 300)
    with refused("larger than the limit", within_mib=64):
        files.load_jobs(tmp_path / "jobs.gz")


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_file_that_had_to_be_measured_is_read_whole(tmp_path, monkeypatch, pack):
    monkeypatch.setattr(files, "_SMALL", 10)
    monkeypatch.setattr(table, "MEASURE_ABOVE", 100)
    monkeypatch.setattr(part, "PART_CHARACTERS", 40)
    jobs = [str(job) for job in range(1, 30)]
    for header, row in (("job,nodes,gpus\n", "{},n1,8\n"), ("JOBID ST NODELIST\n", "{} R n1\n")):
        (tmp_path / "jobs").write_bytes(pack((header + "".join(map(row.format, jobs))).encode()))
        assert [job.name for job in files.load_jobs(tmp_path / "jobs")] == jobs


def test_what_cannot_seek_has_a_lower_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_UNSEEKABLE", 1000)
    (tmp_path / "jobs.gz").write_bytes(gzip.compress(b"PAR1" + bytes(1000)))
    reader, writer = os.pipe()
    with os.fdopen(reader, "rb"), os.fdopen(writer, "wb", buffering=0) as endless:
        endless.write(bytes(20_000))
        for path in (tmp_path / "jobs.gz", Path(f"/dev/fd/{reader}")):
            with pytest.raises(InputError, match="save it as a plain file"):
                files.load_jobs(path)


@pytest.mark.slow
def test_a_streamed_line_has_an_end(tmp_path):
    start = gzip.compress(b"time,node,port,up\n1,a,1,1\n")
    (tmp_path / "trace.gz").write_bytes(start + gzip.compress(b"x" * (1 << 20)) * 10_000)
    with pytest.raises(InputError, match="line 3: longer than the limit of 64 MiB"):
        open_replay([tmp_path / "trace.gz"], print)


def test_a_workbook_counts_unzipped():
    saved = io.BytesIO(tables.workbook(A=[["a", "b"]]))
    with zipfile.ZipFile(saved, "a") as archive:
        archive.writestr("xl/more.xml", "")
        archive.getinfo("xl/more.xml").file_size = workbook.MAX_UNZIPPED
    with pytest.raises(ParseError, match="limit of 512 MiB unzipped"):
        table.parse_table(saved.getvalue(), ["a"])


def test_a_workbook_counts_its_cells(monkeypatch):
    monkeypatch.setattr(workbook, "MAX_CELLS", 10)
    with pytest.raises(ParseError, match="limit of 10 cells"):
        table.parse_table(tables.workbook(A=[["a", "b"]] * 3, B=[["a", "b"]] * 3), ["a"])


def test_parquet_counts_in_memory(monkeypatch):
    monkeypatch.setattr(table, "MAX_BYTES", 1 << 20)
    with pytest.raises(ParseError, match="its cells are over the limit"):
        table.parse_table(pd.DataFrame({"a": [0] * 200_000}).to_parquet(), ["a"])


def test_parquet_is_refused_by_the_rows_that_it_declares():
    data = pd.DataFrame({"a": [0] * 200_000}).to_parquet()
    with pytest.raises(ParseError, match="limit of 100,000 rows"):
        table.parse_table(data, ["a"], max_rows=100_000)


def test_a_long_text_in_every_row_of_parquet_is_refused_before_it_is_repeated():
    repeated = pa.DictionaryArray.from_arrays([0] * 10_000, ["x" * 20_000])
    pq.write_table(pa.table({"a": repeated}), saved := io.BytesIO(), store_schema=False)
    with pytest.raises(ParseError, match="10,000 of its rows hold over the limit of 128 MiB"):
        table.parse_table(saved.getvalue(), ["a"])


def test_short_rows_under_a_wide_header_are_not_padded_without_end():
    header = ",".join(["a", *map(str, range(999))])
    with refused("leave out most of the 1,000 columns", within_mib=32):
        table.parse_table((header + "\n1" * 100_000).encode(), ["a"])


def test_json_lines_have_only_so_many_keys():
    data = "".join(json.dumps({"a": 1, str(key): 1}) + "\n" for key in range(2000))
    with pytest.raises(ParseError, match=r"line 1000: .*1,000 different keys"):
        table.parse_table(data.encode(), ["a"])


def test_the_hosts_of_a_million_gpus_are_within_the_limits():
    hosts = hostlist.expand("gpu-r[0001-1000]-n[001-250]")
    assert len(hosts) == 250_000
    assert len(",".join(hosts)) < part.MAX_LINE


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("n[0-1000000]", "more than 1,000,000 hosts"),
        ("n" + "[0-999999999999999999]" * 3, "more than 1,000,000 hosts"),
        ("n" * 100_000 + "[1-999999]", "over 255 characters"),
        ("n" + "[1]" * 100_000, "over 255 characters"),
    ],
    ids=["one too many", "a product", "a long name", "many groups"],
)
def test_a_host_list_is_measured_before_it_is_expanded(text, message):
    with pytest.raises(ParseError, match=message):
        hostlist.expand(text)


BLOCK = "---------------\n{1}\n---------------\nNIC statistics:\n     rx_bytes: 1\n"
JOB_LISTS = {
    "table": ("job,nodes,gpus\n", "{},{},8\n", ""),
    "squeue": ("JOBID ST NODELIST\n", "{} R {}\n", ""),
    "scontrol": ("", "JobId={} JobState=RUNNING NodeList={} MinCPUsNode=1\n", ""),
    "json": ('{"jobs": [', '{{"job_id": {}, "job_state": "RUNNING", "nodes": "{}"}},', "]}"),
    "topology.conf": ("", "SwitchName=s{} Nodes={}\n", ""),
    "clush": ("", BLOCK, ""),
}


@pytest.mark.parametrize("name", JOB_LISTS)
def test_the_host_lists_of_a_file_are_counted_before_any_is_expanded(tmp_path, name):
    start, row, end = JOB_LISTS[name]
    rows = "".join(row.format(at, f"r{at}n[1-1000000]") for at in range(1, 31))
    (tmp_path / "file").write_text(start + rows.rstrip(",") + end)
    with refused(r"(line|job) \d+: its host lists name over 20,000,000 hosts", within_mib=32):
        inspect(tmp_path / "file", 0)
