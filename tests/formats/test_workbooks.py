from datetime import UTC, datetime, time

import pytest

from fabwatch.formats.tables import small_tables
from fabwatch.runtime import files
from fabwatch.util.errors import ParseError
from tests.support.tables import parsed, workbook

HEADER = ["Node A", "Port A", "Node B", "Port B", "Speed (Gbps)"]


def cables(content):
    plan, warnings = parsed(
        small_tables.topology_format(None), small_tables.parse_topology, content
    )
    return [(str(link.a), str(link.b), link.speed_gbps) for link in plan.links], warnings


def test_a_plan_below_a_title_and_beside_other_sheets(tmp_path):
    rows = [["Cabling"], [], HEADER, ["s", 7.0, "h", "p0", 1.125], [], ["s", "8/1", "g", 1, 400]]
    content = workbook(Notes=[["node_a", "is a switch"]], Plan=[[None, *row] for row in rows])
    assert cables(content) == ([("s:7", "h:p0", 1.125), ("s:8/1", "g:1", 400)], [])
    (tmp_path / "plan.xlsx").write_bytes(content)
    assert len(files.load_topology(tmp_path / "plan.xlsx").links) == 2


def test_visible_sheets_are_one_table():
    def hide(book):
        book["Old"].sheet_state = "hidden"

    first, second = [HEADER, ["s", 1, "h", 0]], [HEADER[::-1], [200, 0, "g", 2, "s"]]
    links, warnings = cables(workbook(hide, Old=[HEADER, ["s", 1, "x", 0]], A=first, B=second))
    assert links == [("s:1", "h:0", None), ("s:2", "g:0", 200)]
    assert warnings == ["read these sheets as one table: A, B"]


def test_a_merged_cell_holds_for_each_of_its_rows():
    rows = [HEADER, ["s", 1, "h", 0, 400], [None, 2, "g", 0]]
    content = workbook(lambda book: [book["A"].merge_cells(x) for x in ("A2:A3", "E2:E3")], A=rows)
    assert cables(content)[0] == [("s:1", "h:0", 400), ("s:2", "g:0", 400)]


@pytest.mark.parametrize("port", [datetime(2026, 1, 17), time(1, 1)])
def test_a_port_that_became_a_date_is_refused(port):
    content = workbook(A=[HEADER, ["s", 1, "h", 0]], B=[HEADER, [], ["s", port, "g", 0]])
    with pytest.raises(ParseError, match=r"sheet 'B', row 3: Port A: .*format the column as text"):
        cables(content)


def test_a_formula_that_was_never_worked_out_is_not_an_empty_cell():
    with pytest.raises(ParseError, match="sheet 'A', cell E2: a formula with no result"):
        cables(workbook(A=[HEADER, ["s", 1, "h", 0, "=4*100"]]))


def test_dates_and_numbers_as_cells():
    start = datetime(2026, 1, 2, 13, 5)
    content = workbook(A=[["job", "nodes", "gpus", "start"], [1001, "n[1-2]", 16.0, start]])
    (job,), _ = parsed(small_tables.JOBS, small_tables.parse_jobs, content)
    assert job.name == "1001"
    assert job.gpus == 16
    assert job.start == start.replace(tzinfo=UTC).timestamp()


def test_a_workbook_without_the_header_or_its_end():
    with pytest.raises(ParseError, match="no column named port_b"):
        cables(workbook(A=[["Notes"]], B=[HEADER[:3]]))
    with pytest.raises(ParseError, match=r"not a whole \.xlsx"):
        cables(workbook(A=[HEADER])[:-50])
