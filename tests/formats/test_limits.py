"""A small file may stand for far more than memory holds."""

import gzip
import io
import json
import zipfile

import pandas as pd
import pytest

from fabwatch import files
from fabwatch.formats import hostlist
from fabwatch.formats.tables import table
from fabwatch.formats.tables.containers import part, workbook
from fabwatch.model.errors import InputError, ParseError
from fabwatch.offline.inspection import inspect
from fabwatch.offline.replay import open_replay
from tests.support import tables


def test_gzip_counts_unzipped(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MOST_BYTES", 32 << 20)
    (tmp_path / "jobs.gz").write_bytes(gzip.compress(bytes(1 << 20)) * 100)
    with pytest.raises(InputError, match="larger than the limit"):
        files.load_jobs(tmp_path / "jobs.gz")


def test_a_streamed_line_has_an_end(tmp_path):
    start = gzip.compress(b"time,node,port,up\n1,a,1,1\n")
    (tmp_path / "trace.gz").write_bytes(start + gzip.compress(b"x" * (1 << 20)) * 10_000)
    with pytest.raises(InputError, match="line 3: longer than the limit of 64 MiB"):
        open_replay([tmp_path / "trace.gz"], print)


def test_a_workbook_counts_unzipped():
    saved = io.BytesIO(tables.workbook(A=[["a", "b"]]))
    with zipfile.ZipFile(saved, "a") as archive:
        archive.writestr("xl/more.xml", "")
        archive.getinfo("xl/more.xml").file_size = workbook.MOST_UNZIPPED
    with pytest.raises(ParseError, match="limit of 512 MiB unzipped"):
        table.parse_table(saved.getvalue(), ["a"])


def test_a_workbook_counts_its_cells(monkeypatch):
    monkeypatch.setattr(workbook, "MOST_CELLS", 10)
    with pytest.raises(ParseError, match="limit of 10 cells"):
        table.parse_table(tables.workbook(A=[["a", "b"]] * 3, B=[["a", "b"]] * 3), ["a"])


def test_parquet_counts_in_memory(monkeypatch):
    monkeypatch.setattr(table, "MOST_BYTES", 1 << 20)
    with pytest.raises(ParseError, match="its cells are over the limit"):
        table.parse_table(pd.DataFrame({"a": [0] * 200_000}).to_parquet(), ["a"])


def test_json_lines_have_only_so_many_keys():
    data = "".join(json.dumps({"a": 1, str(key): 1}) + "\n" for key in range(2000))
    with pytest.raises(ParseError, match=r"line 1000: .*1,000 different keys"):
        table.parse_table(data.encode(), ["a"])


def test_the_hosts_of_a_million_gpus_are_within_the_limits():
    hosts = hostlist.expand("gpu-r[0001-1000]-n[001-250]")
    assert len(hosts) == 250_000
    assert len(",".join(hosts)) < part.LONGEST_LINE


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


@pytest.mark.parametrize(
    "text",
    [
        "job,nodes,gpus\n" + "a,n[1-6],8\n" * 2,
        "JOBID ST NODELIST\n" + "7 R n[1-6]\n" * 2,
        "JobId=7 JobState=RUNNING NodeList=n[1-6] MinCPUsNode=1\n" * 2,
        json.dumps([{"job_id": 7, "job_state": "RUNNING", "nodes": "n[1-6]"}] * 2),
        "SwitchName=a Nodes=n[1-6]\nSwitchName=b Nodes=n[1-6]\n",
    ],
)
def test_the_host_lists_of_a_file_count_together(tmp_path, monkeypatch, text):
    monkeypatch.setattr(hostlist, "MOST_IN_A_FILE", 10)
    (tmp_path / "file").write_text(text)
    with pytest.raises(InputError, match=r"(line|job) \d: its host lists name over 10 hosts"):
        inspect(tmp_path / "file", 0)
