"""Cable lists under the headers and words of inventories and spreadsheets."""

import json
from datetime import UTC, datetime

import pytest

from fabwatch.formats.tables.cable_headers import CableList
from fabwatch.formats.tables.small_tables import write_topology
from fabwatch.model.topology import Module
from fabwatch.offline.inspection import inspect
from fabwatch.runtime import files
from fabwatch.util.errors import InputError
from tests.support.processes import fabwatch
from tests.support.tables import workbook

OWN, ENDS = "node_a,port_a,node_b,port_b", "gpu1,mlx5_0,leaf1,7"
THEIRS = "Source Device,Source Port,Destination Device,Destination Port"
FEB_1, JAN_2 = (datetime(2024, *x, tzinfo=UTC).timestamp() for x in ((2, 1), (1, 2)))


@pytest.fixture
def read(tmp_path):
    def load(content, **site):
        path, warnings = tmp_path / "cables", []
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        plan = files.load_topology(path, warnings.append, site=CableList(**site))
        return plan, [x.removeprefix(f"{path}: ") for x in warnings]

    return load


def column(header, *cells):
    rows = (f'gpu{at},mlx5_0,leaf1,{at},"{cell}"\n' for at, cell in enumerate(cells, 1))
    return f"{OWN},{header}\n{''.join(rows)}"


def ends(plan):
    return [f"{link.a} {link.b}" for link in plan.links]


@pytest.mark.parametrize(
    "header",
    [
        THEIRS,
        "A-Side Device,A-Side Port,Z-Side Device,Z-Side Port",
        "A-Node Name,A-Port,Z-Node Name,Z-Port",
        "#StartDevice,StartPort,EndDevice,EndPort",
        "From,From Port,To,To Port",
        "Device A,Termination A,Device B,Termination B",
        "Side A,Termination A,Side B,Termination B",
        "side_a_device,side_a_name,side_b_device,side_b_name",
        "termination_a_device,termination_a_name,termination_b_device,termination_b_name",
        "Termination A Parent,Termination A,Termination B Parent,Termination B",
        "Device 1,Port 1,Device 2,Port 2",
        "Switch,Port,Peer Device,Peer Interface",
        "Host,Host Port,Switch,Switch Port",
        "Name,HCA/Port,Name,Port",
    ],
)
def test_the_usual_headers(read, header):
    plan, warnings = read(f"Cables\n{header}\n{ENDS}\n{header}\n")
    assert (ends(plan), warnings) == (["gpu1:mlx5_0 leaf1:7"], [])


def test_a_netbox_export(read):
    plan, warnings = read(
        "Label,side_a_device,side_a_type,side_a_name,side_b_device,side_b_type,side_b_name,"
        "type,length,length_unit\n"
        "C1,gpu1,dcim.interface,mlx5_0,leaf1,dcim.interface,7,dac-passive,10,ft\n"
        "C2,gpu1,dcim.powerport,PSU1,pdu1,dcim.poweroutlet,3,power,2,m\n"
        "C3,leaf1,dcim.interface,8,panel1,dcim.frontport,1,mmf-om4,2,m\n"
        'C4,leaf1,dcim.interface,9,gpu2,dcim.interface,"eth0,eth1",aoc,2,m\n'
    )
    (link,) = plan.links
    assert (link.cable, link.medium, link.module) == ("C1", "copper", Module(length_m=3.048))
    assert [x.partition(", since")[0] for x in warnings] == [f"line {x}: skipped" for x in "345"]


@pytest.mark.parametrize(
    ("states", "kept"),
    [(("Connected", "Planned", "decommissioning", ""), "14"), (("Planned", "Planned"), "12")],
)
def test_cables_that_are_not_laid_are_left_out_unless_none_is(read, states, kept):
    rows = (f"gpu{x},mlx5_0,leaf1,{x},{state}\n" for x, state in enumerate(states, 1))
    plan, warnings = read("Device A,Port A,Device B,Port B,Status\n" + "".join(rows))
    assert "".join(link.b.port for link in plan.links) == kept
    assert len(warnings) == len(states) - len(kept)


def test_a_point_to_point_sheet(read):
    header = ["Rack", "U", "Name", "HCA/Port", "Rack", "U", "Name", "Port"]
    book = workbook(SU1=[header, ["R1", 22, "gpu1", 1, "N1", 30, "leaf1", "1/2"]])
    plan, _ = read(book, words={"port_a": {"1": "mlx5_0"}})
    assert ends(plan) == ["gpu1:mlx5_0 leaf1:1/2"]
    assert [node.rack for node in plan.nodes] == ["R1", "N1"]


@pytest.mark.parametrize(
    ("header", "field", "cells"),
    [
        ("Cable Type", "medium", dict.fromkeys(("DAC", "ACC", "AEC", "CAT6a"), "copper")),
        ("medium", "medium", dict.fromkeys(("AOC", "smf-os2", "Multimode Fiber (OM4)"), "optical")),
        ("Media", "medium", {"400ZR": "coherent", "SMF (ZR)": "coherent", "-": None}),
        ("Speed", "speed_gbps", {"NDR": 400, "HDR100": 100, "200G NDR": 200, "4x EDR": 100}),
        ("speed_gbps", "speed_gbps", {"400GE": 400, "800GBASE-DR8": 800, "1.6T": 1600, "XDR": 800}),
        ("Length", "length_m", {"3m": 3, "10 ft": 3.048, "1,5 m": 1.5, "2,250 m": 2.25}),
        ("Length (ft)", "length_m", {"10": 3.048, "50 cm": 0.5, "3 Meters": 3, "TBD": None}),
        ("S/N", "serial", {"0042": "0042", "12E45": "12E45", "98 091": "98091", "unknown": None}),
        ("Install Date", "installed", {"01/02/2024": FEB_1, "13/02/2024": FEB_1 + 12 * 86400}),
        ("installed", "installed", dict.fromkeys(("2024-02-01", "1-Feb-24", "20240201"), FEB_1)),
    ],
)  # fmt: skip
def test_the_usual_words(read, header, field, cells):
    plan, warnings = read(column(header, *cells))
    facts = [x._asdict() | {"length_m": None, "serial": None} for x in plan.links]
    facts = [x | (x["module"].to_json() if x["module"] else {}) for x in facts]
    assert ([x[field] for x in facts], warnings) == (list(cells.values()), [])


@pytest.mark.parametrize(
    ("header", "cell", "fix"),
    [
        ("installed", "01/02/2024", "set day_first"),
        ("installed", "45323", "a date such as 2026-01-31"),
        ("length", "3", "set length_unit"),
        ("length", "1,500 m", "reads only one way"),
        ("length", "2-3 m", "a number"),
        ("serial", "1.23457E+11", "format the column as text"),
        ("Type", "trunk", "[cable_list.words.medium]"),
        ("Type", "copper or fibre", "[cable_list.words.medium]"),
        ("Speed", "400000", "its unit"),
        ("Speed", "2x400G", "a number"),
    ],
)
def test_a_doubtful_fact_is_unknown_and_the_list_still_loads(read, header, cell, fix):
    plan, (warning,) = read(column(header, "", cell, cell))
    assert [link[2:] for link in plan.links] == [(None,) * 7] * 3
    assert warning.startswith(f"line 3: {header}: expected")
    assert fix in warning
    assert warning.endswith(f"got {cell!r}; left unknown here, and on 1 more line")


def test_another_columns_dates_do_not_settle_the_install_date(read):
    plan, _ = read(f"{OWN},installed,created\n{ENDS},01/02/2024,12/31/2023\n")
    assert plan.links[0].installed is None


def test_two_headers_for_one_column(read):
    plan, warnings = read(f"{OWN},vendor,Manufacturer,cable,Label\n{ENDS},Shop,Acme,C1,blue\n")
    assert (plan.links[0].module, plan.links[0].cable) == (None, "C1")
    assert [x.partition(";")[0] for x in warnings] == [
        "line 1: 'vendor' and 'Manufacturer' both mean vendor, and neither is read",
        "line 1: 'cable' and 'Label' both mean cable, and only the first is read",
    ]
    twice = f"Cables\n{THEIRS},From Device\n{ENDS},gpu2\n"
    with pytest.raises(InputError, match=r"line 2: .*'Source Device' and 'From Device' both mean"):
        read(twice)
    assert ends(read(twice, columns={"node_a": "From Device"})[0]) == ["gpu2:mlx5_0 leaf1:7"]


def test_ufms_planned_cabling(read):
    plan, _ = read(f"#Fields:StartDevice,StartPort,EndDevice,EndPort\n{ENDS}\n")
    assert ends(plan) == ["gpu1:mlx5_0 leaf1:7"]


def test_a_sheet_with_our_headers_wins_over_the_export_beside_it(read):
    export = [THEIRS.split(","), ["gpu9", "mlx5_0", None, None]]
    plan, warnings = read(workbook(Export=export, Plan=[OWN.split(","), ENDS.split(",")]))
    assert ends(plan) == ["gpu1:mlx5_0 leaf1:7"]
    assert warnings == ["skipped the sheets with other headers: Export"]


def test_the_config_maps_other_headers_and_words(tmp_path):
    (tmp_path / "k.csv").write_text(
        "Von;Source Port;Nach;Port B;Art;Label;Length;Installed\n"
        "gpu1;mlx5_0;leaf1;7;KUPFER;blau;1,5;01/02/2024\n"
    )
    (tmp_path / "c.toml").write_text(
        '[cable_list]\nday_first = false\nlength_unit = "m"\nwords.medium.Kupfer = "DAC"\n'
        'columns = { node_a = "Von", node_b = "Nach", medium = "Art", cable = "" }\n'
    )
    done = fabwatch("inspect", tmp_path / "k.csv", "--config", tmp_path / "c.toml", "--json")
    (link,) = json.loads(done.stdout)["links"]
    assert (link["a"]["node"], link["b"]["node"], link["medium"]) == ("gpu1", "leaf1", "copper")
    assert link["module"] == {"length_m": 1.5}
    assert datetime.fromisoformat(link["installed"]).timestamp() == JAN_2
    assert "cable" not in link


def test_inspect_names_the_columns_that_a_near_miss_lacks(tmp_path):
    (tmp_path / "c.csv").write_text(f"Source Device,Source Port,Other Box,Other Hole\n{ENDS}\n")
    with pytest.raises(InputError, match=r"line 1: no column named node_b, port_b;.*cable_list"):
        inspect(tmp_path / "c.csv", 0)


def test_a_saved_plan_keeps_the_facts(read):
    header = f"{THEIRS},Manufacturer,P/N,S/N,Length,Install Date"
    plan, _ = read(f"{header}\n{ENDS},=Acme,A1,0042,10 ft,2024-02-01\n")
    assert plan.links[0][-2:] == (Module("=Acme", "A1", "0042", length_m=3.048), FEB_1)
    assert read(write_topology(plan))[0].links == plan.links


@pytest.mark.parametrize(
    ("header", "cells", "speeds"),
    [
        ("Speed", ("100", "1000", "400G"), [None, None, 400]),
        ("Speed", ("100", "1600"), [100, 1600]),
        ("Speed (Mbps)", ("100", "400000", "200G"), [0.1, 400, 200]),
        ("speed_kbps", ("400000000",), [400]),
    ],
)
def test_a_speed_in_another_unit_is_not_taken_for_gigabits(read, header, cells, speeds):
    plan, warnings = read(column(header, *cells), columns={"speed_gbps": header})
    assert [link.speed_gbps for link in plan.links] == speeds
    assert bool(warnings) == (None in speeds)


@pytest.mark.parametrize(("header", "metres"), [("Feet long", 3.048), ("Run in tray", 10)])
def test_a_mapped_headers_unit_wins_over_the_configs(read, header, metres):
    plan, _ = read(column(header, "10"), columns={"length": header}, length_unit="m")
    assert plan.links[0].module.length_m == metres


def test_placeholders_make_no_node_rack_or_cable(read):
    rows = f"{ENDS},TBD,?", "N/A,N/A,leaf1,8,,", "gpu2,tbd,leaf1,9,,", "gpu3,mlx5_0,leaf1,1 & 2,,"
    plan, warnings = read("\n".join([f"{THEIRS},Label,Source Rack", *rows]))
    assert ends(plan) == ["gpu1:mlx5_0 leaf1:7"]
    assert (plan.links[0].cable, plan.nodes[0].rack, len(warnings)) == (None, None, 3)


def test_a_mapped_header_that_the_list_lacks_is_named(read):
    _, (warning,) = read(column("Speed", "400"), columns={"speed_gbps": "Sped"})
    assert "no header is 'Sped'" in warning
