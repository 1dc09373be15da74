"""Tables and the config as people save them: the right value, or a message with the cause."""

from datetime import UTC, datetime
from pathlib import Path

import pandas as pd
import pytest

from fabwatch.config.schema import load_config
from fabwatch.formats.tables import small_tables, trace
from fabwatch.offline.inspection import inspect
from fabwatch.util.errors import InputError, ParseError
from fabwatch.util.units import parse_duration
from tests.support.tables import parsed

PLAN = "node_a,port_a,node_b,port_b,speed_gbps,rack_a\nh1,p0,s,7,400,Zürich 2\nh2,p0,s,8,200,R1\n"
JOBS = "job,nodes,gpus\n"


def read_trace(text):
    return parsed(trace, trace.parse_trace, text)[0]


def read_plan(text):
    return parsed(small_tables.topology_format(None), small_tables.parse_topology, text)


def read_jobs(text):
    return parsed(small_tables.JOBS, small_tables.parse_jobs, text)[0]


def column(name, cells, separator=";"):
    rows = [f'{at},a,1,"{cell}"'.split(",", 3) for at, cell in enumerate(cells)]
    lines = map(separator.join, [["time", "node", "port", name], *rows])
    found = read_trace("\n".join(lines))
    return (found.counters[name].raw if name in found.counters else found.gauges[name]).tolist()


@pytest.mark.parametrize(
    ("name", "cells", "separator", "values"),
    [
        ("rx_power_dbm", ["-2,5", "-1,125", "\u22123,0", "N/A"], ";", [-2.5, -1.125, -3, None]),
        ("rx_power_dbm", ["-1,125"], ",", [-1.125]),
        ("rx_power_dbm", ["-1.125"], ";", [-1.125]),
        ("raw_ber", ["1,5E-09", "15E-255"], ";", [1.5e-9, 0]),
        ("tx_bytes", ["1,234", "5"], ",", [1234, 5]),
        ("tx_bytes", ["1.234", "1.234.567"], ";", [1234, 1234567]),
        ("tx_bytes", ["1 234", "1\u202f234", "1'234", "\uff11\uff12"], ";", [1234] * 3 + [12]),
        ("tx_bytes", ["9,223,372,036,854,775,809", "12.0", "1e3"], ",", [2**63 + 1, 12, 1000]),
        ("tx_bytes", ["9223372036854775809.0", "0.000", "2.000"], ",", [2**63 + 1, 0, 2]),
        ("speed_gbps", ["1.600", "12,5"], "\t", [1600, 12.5]),
        ("speed_gbps", ["53.125"], ";", [53.125]),
        ("speed_gbps", ["400G", "200 Gb/s", "1.6T", "100GbE"], ",", [400, 200, 1600, 100]),
        ("up", ["TRUE", "Down", "1,0"], ";", [1, 0, 1]),
    ],
)
def test_numbers(name, cells, separator, values):
    found = [None if value != value else value for value in column(name, cells, separator)]
    assert found == (values if name == "tx_bytes" else pytest.approx(values, abs=1e-15))


@pytest.mark.parametrize(
    ("name", "cells", "separator", "message"),
    [
        ("speed_gbps", ["400", "1.600"], ";", "line 3: .*thousands separator.*'1.600'"),
        ("speed_gbps", ["1,600"], ",", "line 2: .*only one way"),
        ("tx_bytes", ["1.234"], "\t", "line 2: .*only one way"),
        ("rx_power_dbm", ["0.5", "-1,125"], ";", "line 3: .*only one way"),
        ("tx_bytes", ["5", "1.23457E+15"], ",", "line 3: .*a spreadsheet has rounded it"),
        ("tx_bytes", ["1,23,4"], ";", "line 2: .*a number such as"),
        ("tx_bytes", ["#DIV/0!"], ",", "line 2: .*'#DIV/0!'"),
    ],
)
def test_a_number_in_doubt_is_refused(name, cells, separator, message):
    with pytest.raises(ParseError, match=message):
        column(name, cells, separator)


def test_another_column_settles_the_decimal_mark():
    (job,) = read_jobs("job;nodes;gpus;comm_share;restart_minutes\n1.001;n;2.048;25 %;0,5\n")
    assert job.name == "1001"
    assert job.gpus == 2048
    assert job.comm_share == 0.25
    assert job.restart_seconds == 30


@pytest.mark.parametrize(
    ("start", "end"),
    [
        ("2026-01-02 13:05:00 UTC", ""),
        ("2026-01-02T14:05:00+0100", ""),
        ("2026-01-02 13:05:00 +0000 UTC", ""),
        ("2026/01/02 13:05", ""),
        ("02.01.2026 13:05:00", ""),
        ("2.1.26 13:05", ""),
        ("02/01/2026 13:05", "13/01/2026 00:00"),
        ("1/2/2026 1:05:00 PM", "1/13/2026 12:00:00 AM"),
        ("1/2/26 13:05", "1/13/26 0:00"),
        ("2 Jan 2026 13:05", ""),
        ("02-Jan-26 13:05", ""),
        ("January 2, 2026 1:05 pm", ""),
        ("Fri Jan  2 13:05:00 UTC 2026", ""),
        ("Fri, 02 Jan 2026 08:05:00 -0500", ""),
        ("1767359100000000000", ""),
        ("1 767 359 100,0", "2026-01-13"),
    ],
)
def test_dates(start, end):
    (job,) = read_jobs(f"job;nodes;gpus;start;end\na;n;8;{start};{end}\n")
    assert job.start == datetime(2026, 1, 2, 13, 5, tzinfo=UTC).timestamp()
    assert job.end == (datetime(2026, 1, 13, tzinfo=UTC).timestamp() if end else None)


@pytest.mark.parametrize(
    ("start", "end", "message"),
    [
        ("01/02/2026", "03/02/2026", "day and month cannot be mistaken"),
        ("13/01/2026", "01/14/2026", "day and month cannot be mistaken"),
        ("26/01/02", "", "day and month cannot be mistaken"),
        ("46024.545", "", "not a date written as a number"),
        ("20260102130500", "", "not a date written as a number"),
        ("2026-01-02 13:05 CET", "", "zone.*offset"),
        ("31.02.2026", "", "ISO 8601"),
        ("13:05", "", "ISO 8601"),
    ],
)
def test_a_date_in_doubt_is_refused(start, end, message):
    with pytest.raises(ParseError, match=f"line 2: start: .*{message}"):
        read_jobs(f"job;nodes;gpus;start;end\na;n;8;{start};{end}\n")


@pytest.mark.parametrize(
    ("content", "warning"),
    [
        (PLAN.replace(",7,", ",7.0,").replace(",8,", ",8E+00,"), None),
        (PLAN.replace("ü", "u\u0308").replace(" 2", "\u00a02"), None),
        (PLAN.replace("h1", "\x1b[32mh1\x1b[0m\0"), None),
        (PLAN.replace(",h", ", h").replace(",s,", ', "s",'), None),
        (PLAN.replace("\n", "\r"), None),
        (PLAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"), None),
        ('sep=;\n"Plan; rev 2\n\n' + PLAN.replace(",", ";") + ";;;;;\n", None),
        (PLAN.replace("node_a", '"Node\nA"').replace("speed_gbps", '"Speed, Gbps"'), None),
        (PLAN + PLAN, None),
        (PLAN.replace("a\n", "a\n,,,,Gb/s,\n", 1), "line 2: skipped, since it holds units"),
        (PLAN + "Total,,,,600,\n", "line 4: skipped, since it holds totals"),
        (PLAN.replace("h2", "# Row B\nh2"), "line 3: skipped, since it is a note"),
        (PLAN.replace("\n", ",\n").replace("R1,", "R1,x"), "column 7, which has values but no"),
    ],
)
def test_a_plan_reads_the_same(content, warning):
    plan, warnings = read_plan(content)
    assert plan == read_plan(PLAN)[0]
    assert [warning in each for each in warnings] == ([True] if warning else [])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        *(
            (PLAN.replace(",8,", f",{date},"), "line 3: port_b: .*format the column as text")
            for date in ("17-Jan", "Jan-17", "17. Jan", "1/1/2001")
        ),
        (PLAN.replace("h2", "#REF!"), "line 3: node_a: expected a name"),
        (PLAN.encode("cp1252"), "line 2: rack_a: .*CSV UTF-8"),
        (PLAN.replace("Zürich", '"Zürich'), "line 2: a quote opens a cell"),
        (PLAN.replace("R1\n", '"R1'), "line 3: a quote opens a cell"),
        (PLAN.replace("Zürich 2", '"a\nb"').replace("200", "x"), "line 4: speed_gbps"),
        (PLAN + "node_a,node_b,port_a,port_b\n", "line 4: a second header"),
        (PLAN.replace(",", " "), "commas, semicolons or tabs"),
    ],
)
def test_a_plan_that_would_be_misread_is_refused(content, message):
    with pytest.raises(ParseError, match=message):
        read_plan(content)


def test_warnings_of_what_may_be_a_slip():
    for name in ("S", "s.example.com"):
        plan, warnings = read_plan(PLAN.replace("s,8", f"{name},8"))
        assert (plan, warnings) == (read_plan(PLAN)[0], [f"{name} is taken to be s"])
    assert "line 3: it has too few cells" in read_plan(PLAN[:-5])[1][0]


def test_a_placeholder_is_no_rack():
    assert read_plan(PLAN.replace("R1", "N/A"))[0].nodes[1].rack is None


def test_a_port_is_one_port_however_it_is_written():
    assert len(read_trace("time,node,port,up\n1,a,7,1\n2,a ,7.0,1\n").ports) == 1


@pytest.mark.slow
def test_a_long_host_list_beside_a_short_row():
    hosts = ",".join(f"gpu{number:06}" for number in range(20_000))
    assert len(read_jobs(f'job,nodes,gpus,end\na,"{hosts}",8\n')[0].nodes) == 20_000


def test_a_guid_is_never_taken_in_the_wrong_base():
    def read(content):
        return list(parsed(small_tables.HOSTS, small_tables.parse_hosts, content)[0])

    guid = 0x0002C90300000050
    assert read(pd.DataFrame({"guid": [guid], "host": ["a"]}).to_parquet()) == [guid]
    assert read("guid,host\n0002:C903:0000:0050,a\n") == [guid]
    with pytest.raises(ParseError, match="line 2: guid: expected a GUID such as 0x"):
        read(f"guid,host\n{guid},a\n")


def test_paces():
    text = "Time;Job;Step seconds\n02.01.2026 00:00;1001.0;1,375\n02.01.2026 00:01;1001;1,5\n"
    paces, _ = parsed(small_tables.PACE, small_tables.parse_pace, text)
    assert [(pace.job, pace.value) for pace in paces] == [("1001", 1.375), ("1001", 1.5)]


@pytest.fixture
def saved(tmp_path):
    def save(content) -> Path:
        (tmp_path / "file").write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / "file"

    return save


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Export\ntime,node,interface,up\n1,a,1,1\n", "line 2: no column named port"),
        ('[\n {"job": "a", "nodes": "n", "gpus": 8}\n]', "line 1: .*jq -c"),
        (JOBS + "a,n1;n2,8\n", "line 2: .*put commas between hosts"),
        (b"\xd0\xcf\x11\xe0", "save it as plain .xlsx"),
    ],
)
def test_inspect_says_what_a_table_lacks(saved, text, message):
    with pytest.raises(InputError, match=message):
        inspect(saved(text), 0)


def test_inspect_sums_up_paces(saved):
    contents = inspect(saved("time,host,tensor_activity\n0,a,0.5\n60,a,40%\n"), 0)
    assert contents.format == "pace"
    assert [node.name for node in contents.nodes] == ["a"]
    assert "2 measurements" in contents.warnings[0]


def test_inspect_shows_the_latest_module(saved):
    header = "time,node,port,up,Module Vendor,module_part,module_serial\n"
    rows = "3,a,1,1,,,N/A\n1,a,1,1,X,P1,S1\n2,a,1,1,,P2,S2\n1,a,2,1,,,\n"
    ports = inspect(saved(header + rows), 0).to_json(1)["ports"]
    assert [port.get("module") for port in ports] == [{"part": "P2", "serial": "S2"}, None]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_from_windows(saved, encoding):
    config = load_config(saved('fabric = "Zürich"\r\ninterval = "1 Min"\r\n'.encode(encoding)))
    assert config.fabric == "Zürich"
    assert config.interval == 60


@pytest.mark.parametrize(
    ("line", "fix"),
    [
        ("interval = 1,5", "decimal point"),
        ("interval = 10s", "in quotes"),
        ('fabric\u00a0= "a"', "no-break space"),
        ("fabric = \u201ca\u201d", "curly quotes"),
        ('topology = "C:\\plans\\a.csv"', "single quotes"),
        ("fabric: a", "key = value"),
    ],
)
def test_a_slip_in_the_config_is_named(saved, line, fix):
    with pytest.raises(InputError, match=f"line 2: .*{fix}"):
        load_config(saved(f"# The lab.\n{line}\n"))


def test_durations():
    assert [parse_duration(x) for x in ("2 hours 30 mins", "500MS", "1 day")] == [9000, 0.5, 86400]
    for text in ("1,5s", "1 month", "9" * 400 + "s", 10**400):
        with pytest.raises(ValueError, match="expected a duration"):
            parse_duration(text)
