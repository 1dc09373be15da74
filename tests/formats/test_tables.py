import gzip
import io
import json

import pandas as pd
import pytest

from fabwatch.formats.hostlist import expand
from fabwatch.model.batch import MISSING
from fabwatch.runtime import files
from fabwatch.util.errors import InputError, ParseError

BIG = 2**63 + 1
TRACE = f"time,node,port,rx_bits,raw_ber\n1700000060,leaf,07,,1e-9\n1700000000,leaf,07,{BIG},\n"


@pytest.fixture
def load(tmp_path):
    def read(loader, content):
        (tmp_path / "table").write_bytes(
            content if isinstance(content, bytes) else content.encode()
        )
        read.warnings = []
        return loader(tmp_path / "table", read.warnings.append)

    return read


def as_parquet():
    columns = {
        "time": pd.to_datetime([1700000060, 1700000000], unit="s", utc=True),
        "node": pd.Categorical(["leaf"] * 2),
        "port": ["07"] * 2,
        "rx_bits": pd.array([None, BIG], "UInt64"),
        "raw_ber": [1e-9, None],
    }
    pd.DataFrame(columns).to_parquet(buffer := io.BytesIO())
    return buffer.getvalue()


def as_json_lines():
    port = {"node": "leaf", "port": "07"}
    rows = {"time": 1700000060, "raw_ber": 1e-9}, {"time": 1700000000, "rx_bits": BIG}
    return "\n".join(json.dumps(row | port) for row in rows)


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(TRACE, id="csv"),
        pytest.param(TRACE.replace(",", "\t"), id="tsv"),
        pytest.param(TRACE.replace(",", ";").replace("\n", "\r\n"), id="semicolons"),
        pytest.param(TRACE.replace(",", " , "), id="padded"),
        pytest.param(TRACE.replace(",,", ",N/A,"), id="n/a"),
        pytest.param(TRACE.replace(",,", ",0xfffffffffffffffe,"), id="unsupported"),
        pytest.param(TRACE.replace(",\n", "\n"), id="a short row"),
        pytest.param("Export\n\n" + TRACE.replace("\n", "\n\n"), id="title and blank rows"),
        pytest.param(TRACE.replace("rx_bits,raw_ber", "RX Bits,Raw-BER"), id="headers"),
        pytest.param(TRACE.replace("1700000000", "2023-11-14T23:13:20+01:00"), id="iso"),
        pytest.param(TRACE.replace("1700000000", "1700000000000"), id="milliseconds"),
        pytest.param(TRACE.encode("utf-8-sig"), id="bom"),
        pytest.param(TRACE.encode("utf-16"), id="utf-16"),
        pytest.param(gzip.compress(TRACE.encode(), mtime=0), id="gzip"),
        pytest.param(as_json_lines(), id="json lines"),
        pytest.param(as_parquet(), id="parquet"),
    ],
)
def test_a_trace_reads_the_same_however_it_was_saved(load, content):
    trace = load(files.load_trace, content)
    assert list(map(str, trace.ports)) == ["leaf:07"]
    assert trace.time.tolist() == [1700000000, 1700000060]
    assert trace.counters["rx_bits"].raw.tolist() == [BIG, MISSING]
    assert trace.known("raw_ber").tolist() == [False, True]
    assert load.warnings == []


@pytest.mark.parametrize("last", ["17000", "1700000120,", "1700000120,le", "1700000120,leaf,"])
def test_a_last_row_that_is_cut_off_before_its_names_is_skipped(load, last):
    assert load(files.load_trace, TRACE + last).time.tolist() == [1700000000, 1700000060]
    (warning,) = load.warnings
    assert "skipped line 4" in warning
    assert "cut off" in warning


def test_a_source_keeps_its_own_names_and_units(load):
    header = "time,node,port,PortXmitData,link_downed,LinkDownedCounterExtended,colour"
    trace = load(files.load_trace, f"{header}\n1,a,1,10,255,300,red\n")
    assert {name: x.raw[0] * x.scale for name, x in trace.counters.items()} == {
        "tx_bytes": 40,
        "link_downs": 300,
    }
    assert [("link_downed" in each, "colour" in each) for each in load.warnings] == [
        (True, False),
        (False, True),
    ]


def test_a_topology_listed_from_both_ends(load):
    text = "Node A,Port A,Node B,Port B,medium,rack_a\nh,p0,s,1,Copper,R1\ns,1,h,p0,,\n"
    topology = load(files.load_topology, text)
    assert [(str(x.a), str(x.b), x.medium) for x in topology.links] == [("h:p0", "s:1", "copper")]
    assert topology.nodes[0].rack == "R1"


def test_a_row_that_contradicts_an_earlier_one_is_skipped_with_a_warning(load):
    topology = load(files.load_topology, "node_a,port_a,node_b,port_b\nh,0,s,1\ng,0,s,1\n")
    assert len(topology.links) == 1
    assert load.warnings[0].endswith("line 3: skipped, since s:1 is cabled to h:0 on line 2")


def test_jobs(load):
    text = 'job,nodes,gpus,end,checkpoint_minutes\n007,"n[1-2],m",24,2026-01-01T00:00:00Z,30\n'
    (job,) = load(files.load_jobs, text)
    assert job.name == "007"
    assert job.nodes == ("n1", "n2", "m")
    assert job.gpus == 24
    assert job.start is None
    assert job.end == 1767225600
    assert job.checkpoint_seconds == 1800


TRACE_HEAD = "time,node,port,tx_bytes,up\n1,a,1,5,1\n"
CABLES_HEAD = "node_a,port_a,node_b,port_b,medium\nh,0,s,1,\n"


@pytest.mark.parametrize(
    ("loader", "text", "message"),
    [
        (files.load_trace, TRACE_HEAD + "2,a,1,lots,1", "line 3: tx_bytes: expected a number"),
        (files.load_trace, TRACE_HEAD + "\n2,a,1,-4,1", "line 4: tx_bytes: expected a running"),
        (files.load_trace, TRACE_HEAD + "2,a,1,5,4", "line 3: up: expected 1 or 0"),
        (files.load_trace, TRACE_HEAD + "01/02/2024,a,1,5,1", "line 3: time: .*day and month"),
        (files.load_trace, TRACE_HEAD + "2,,1,5,1", "line 3: node: expected a value"),
        (files.load_trace, "time,device,port,up\n", "no column named node"),
        (files.load_trace, "time,node,port,colour\n", "no column holds a known value"),
        (files.load_trace, "", "no column named time, node, port"),
        (files.load_trace, b"PAR1 and no more", "damaged Parquet"),
        (files.load_trace, gzip.compress(TRACE.encode(), mtime=0)[:40], "ended before"),
        (files.load_topology, CABLES_HEAD + "g,0,g,0,", "line 3: g:0 is cabled to itself"),
        (files.load_topology, CABLES_HEAD + "g,0,s,2,wet", "line 3: medium: expected one of"),
        (files.load_jobs, "job,nodes,gpus\na,n[1,2],8", "line 2: 4 cells under 3 headers"),
        (files.load_jobs, "job,nodes,gpus\na,n[1-2,8", "line 2: unbalanced brackets"),
        (files.load_jobs, "job,nodes,gpus,comm_share\na,n,8,30", "line 2: comm_share: .* 0 to 1"),
        (files.load_hosts, "guid,host\nxyz,a", "line 2: guid: expected a GUID"),
    ],
)
def test_bad_input_names_the_file_and_the_line(load, loader, text, message):
    with pytest.raises(InputError, match=f"table: .*{message}"):
        load(loader, text)


@pytest.mark.parametrize(
    ("text", "hosts"),
    [
        ("n[08-10,3],login", "n08 n09 n10 n3 login"),
        ("r[1-2]n[1-2].ib", "r1n1.ib r1n2.ib r2n1.ib r2n2.ib"),
        ("a, b a", "a b"),
    ],
)
def test_host_lists(text, hosts):
    assert expand(text) == tuple(hosts.split())


@pytest.mark.parametrize("text", ["n[3-1]", "n[a]", "n[]", "n]", "n[1-9999]m[1-9999]"])
def test_bad_host_lists(text):
    with pytest.raises(ParseError):
        expand(text)
