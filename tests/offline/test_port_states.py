"""A port that is trained but not Active, in each saved format that gives the logical state."""

import pytest

from fabwatch.offline.inspection import inspect
from tests.support import ib_output as written
from tests.support.analysing import analyze, raised
from tests.support.auditing import audit, failed, kinds
from tests.support.ibstat import ibstat, prefixed


def exporter(state):
    labels = '{device="mlx5_0",port="1"}'
    return (
        f"node_infiniband_state_id{labels} {state}\nnode_infiniband_physical_state_id{labels} 5\n"
    )


def ufm(state):
    header = "timestamp,Node_GUID,Port_Number,node_description,phy_state,logical_state"
    return f"{header}\n1769860800000000,0x20,1,gpu01 mlx5_0,5,{state}\n"


def table(column, state):
    return f"time,node,port,{column}\n1,gpu01,mlx5_0,{state}\n"


# Each format's text when Active and when not, and the stuck link's first end.
FORMATS = {
    "ibstat": (ibstat("Active", "Active"), ibstat("Active", "Initializing"), "host:mlx5_1"),
    "ibstat armed": (ibstat("Active"), ibstat("Armed"), "host:mlx5_0"),
    "pdsh": (
        prefixed(n1=ibstat("Active"), n2=ibstat("Active")),
        prefixed(n1=ibstat("Active"), n2=ibstat("Initializing")),
        "n2:mlx5_0",
    ),
    "ibstatus": (written.IBSTATUS, written.IBSTATUS.replace("4: ACTIVE", "2: INIT"), "host:mlx5_0"),
    "iblinkinfo": (
        written.IBLINKINFO.replace("Could be 4X ", ""),
        written.IBLINKINFO.replace("Could be 4X ", "").replace("Active/", "Initialize/", 2),
        "gpu01:mlx5_0",
    ),
    "net_dump": (written.NET_DUMP, written.NET_DUMP.replace("ACT ", "INI ", 1), "gpu01:mlx5_0"),
    "db_csv": (written.DB_CSV, written.DB_CSV.replace("1024,5,4", "1024,5,2"), "gpu01:mlx5_0"),
    "node_exporter": (exporter(4), exporter(2), "host:mlx5_0"),
    "ufm": (ufm("Active"), ufm("Init"), "gpu01:mlx5_0"),
    "state column": (table("State", "Active"), table("State", "Init"), "gpu01:mlx5_0"),
    "up column": (table("up", "4: ACTIVE"), table("up", "Armed"), "gpu01:mlx5_0"),
}


def saved(tmp_path, text):
    (tmp_path / "saved").write_text(text)
    return tmp_path / "saved"


def state_warnings(path):
    return [x for x in inspect(path, 0).to_json(4e-9)["warnings"] if "Active" in x]


@pytest.mark.parametrize("name", FORMATS)
def test_every_command_names_a_port_that_is_not_active(tmp_path, name):
    _, text, port = FORMATS[name]
    path = saved(tmp_path, text)
    assert port in state_warnings(path)[0]
    found = audit(path, warn=print)
    assert found["verdict"] == "fail"
    assert failed(found) == {port}
    assert "not Active" in found["findings"][0]["summary"]
    report = analyze(path)
    ((kind, *ends),) = raised(report)
    assert report["verdict"] == "fail"
    assert kind == "link_down"
    assert port in ends


@pytest.mark.parametrize("name", FORMATS)
def test_active_ports_raise_nothing(tmp_path, name):
    path = saved(tmp_path, FORMATS[name][0])
    assert state_warnings(path) == []
    assert "link_down" not in kinds(audit(path, warn=print))
    assert "link_down" not in {each[0] for each in raised(analyze(path))}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        pytest.param(ibstat("Initializing", "Initializing", sm_lid=0), True, id="never reached"),
        pytest.param(ibstat("Initializing", "Initializing"), True, id="none is Active"),
        pytest.param(written.IBLINKINFO.replace("Active/", "Initialize/"), True, id="a scan"),
        pytest.param(ibstat("Initializing"), False, id="one port proves nothing"),
        pytest.param(ibstat("Active", "Armed", "Armed"), False, id="another is Active"),
    ],
)
def test_saved_output_that_shows_no_subnet_manager(tmp_path, text, expected):
    path = saved(tmp_path, text)
    assert any("no subnet manager" in each for each in state_warnings(path)) == expected
    found, incidents = kinds(audit(path)), [x["kind"] for x in analyze(path)["incidents"]]
    assert found["subnet_manager"] == expected
    assert ("link_down" in found) == (not expected)
    assert incidents.count("subnet_manager") == expected
    assert ("link_down" in incidents) == (not expected)


@pytest.mark.parametrize(("in_init", "stuck"), [(range(20, 22), False), (range(20, 60), True)])
def test_in_a_trace_only_a_long_wait_in_init_is_a_fault(tmp_path, in_init, stuck):
    rows = [f"{5 * x},n,1,{'Init' if x in in_init else 'Active'}" for x in range(60)]
    path = saved(tmp_path, "\n".join(["time,node,port,state", *rows]))
    assert raised(analyze(path)) == ({("link_down", "n:1")} if stuck else set())
    assert kinds(audit(path))["link_down"] == stuck


@pytest.mark.parametrize(
    ("header", "cells", "values"),
    [
        ("state,phys_state", "Initializing,LinkUp", {"up": 1, "active": 0}),
        ("Logical State,Physical State", "Down,Polling", {"up": 0}),
        ("up,port_state", "1,ARMED", {"up": 1, "active": 0}),
        ("up,link_state", "0,Active", {"up": 0, "active": 1}),
        ("link_state", "Up", {"up": 1}),
        ("state", "Initialize/LinkUp", {"up": 1, "active": 0}),
        ("state", "PORT_ACTIVE (4)", {"up": 1, "active": 1}),
        ("state,phys_state", "Down,Disabled", {"up": 0, "enabled": 0}),
        ("up,state", "1,2", {"up": 1}),
    ],
)
def test_a_table_s_columns_of_states(tmp_path, header, cells, values):
    (port,) = inspect(saved(tmp_path, table(header, cells)), 0).to_json(4e-9)["ports"]
    assert port["values"] == values


def test_a_word_that_is_no_state_is_unknown_and_said_so(tmp_path):
    text = table("port_state", "Active") + "1,gpu01,mlx5_1,Actve\n1,gpu01,mlx5_2,N/A\n"
    contents = inspect(saved(tmp_path, text), 0).to_json(4e-9)
    assert [port["values"].get("up") for port in contents["ports"]] == [1, None, None]
    assert contents["warnings"] == ["took 'Actve' in the column 'port_state' as unknown"]


@pytest.mark.parametrize(
    ("column", "before", "after"),
    [
        ("state", "allocated", "down"),
        ("state", "Established", "Active"),
        ("active", 1, 0),
        ("active", 12, "job 7"),
    ],
)
def test_a_column_that_may_mean_something_else_is_skipped(tmp_path, column, before, after):
    rows = [f"{60 * x},n,1,1,{before if x < 20 else after}" for x in range(60)]
    path = saved(tmp_path, "\n".join([f"time,node,port,up,{column}", *rows]))
    contents = inspect(path, 0).to_json(4e-9)
    assert contents["ports"][0]["values"] == {"up": 1}
    skipped, *why = contents["warnings"]
    assert skipped == f"skipped the unknown column '{column}'"
    assert [f"'{before}' is not a port state" in x for x in why] == [True] * (column == "state")
    assert raised(analyze(path)) == set()


@pytest.mark.parametrize(
    ("word", "expected"), [("Polling", {("link_down", "n:1")}), ("Disabled", set())]
)
def test_a_port_that_was_disabled_is_no_fault(tmp_path, word, expected):
    rows = [f"{60 * x},n,1,{'LinkUp' if x < 20 else word}" for x in range(60)]
    assert (
        raised(analyze(saved(tmp_path, "\n".join(["time,node,port,phys_state", *rows]))))
        == expected
    )
