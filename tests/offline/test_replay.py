import random

import pytest

from fabwatch.formats.tables import trace
from fabwatch.formats.tables.table import parse_table
from fabwatch.model.batch import MISSING
from fabwatch.offline.replay import Replay


def replay(*tables):
    return Replay([trace.parse_trace(parse_table(x.encode(), trace.REQUIRED)) for x in tables])


def delivered(replayed, name):
    return [
        (str(port), time, raw)
        for _, batches in replayed.steps()
        for batch in batches
        if name in batch.counters
        for port, time, raw in zip(batch.ports, batch.time, batch.counters[name].raw, strict=True)
        if raw != MISSING
    ]


@pytest.mark.parametrize("seed", range(5))
def test_every_value_arrives_once_with_its_own_time_in_any_row_order(seed):
    draw = random.Random(seed)
    cells = [
        (f"n:{port}", 1000 + sweep * 10 + round(draw.uniform(0, 9), 2), draw.randrange(99))
        for sweep in range(30)
        for port in range(8)
    ]
    rows = [f"{time},n,{port[2:]},{value}," for port, time, value in cells]
    rows += [f"{time + 0.5},n,{port[2:]},,1" for port, time, _ in cells]
    draw.shuffle(rows)
    table = "time,node,port,link_downs,up\n" + "\n".join(rows)
    assert sorted(delivered(replay(table), "link_downs")) == sorted(cells)
    assert replay(table).interval == pytest.approx(10, abs=1)
    assert len(list(replay(table).steps())) < 75


def test_a_long_silence_still_ticks_but_not_for_ever():
    table = "time,node,port,link_downs\n0,n,1,0\n1,n,1,0\n2,n,1,0\n30000000,n,1,0\n"
    times = [time for time, _ in replay(table).steps()]
    assert times == sorted(times)
    assert 20 < len(times) < 500
    assert any(300 < time < 330 for time in times)


def test_files_are_merged_by_time():
    head = "time,node,port,link_downs\n"
    merged = replay(head + "20,n,1,3\n30,n,1,4", head + "0,n,1,1\n10,n,1,2")
    assert [raw for _, _, raw in delivered(merged, "link_downs")] == [1, 2, 3, 4]


def test_a_module_is_handed_over_at_the_step_where_it_changes():
    table = (
        "time,node,port,up,module_vendor,module_part,module_serial\n"
        "0,n,1,1,,,\n10,n,1,1,X,P1,S1\n20,n,1,1,,,S1\n30,n,1,1,,,N/A\n"
        "40,n,1,1,,P2,\n41,n,1,,,,S2\n50,n,1,1,Y,,\n"
    )
    details = [batch.details for _, (batch,) in replay(table).steps()]
    assert [each[0].module[:3] if each else None for each in details] == [
        None,
        *[("X", "P1", "S1")] * 3,
        (None, "P2", "S2"),
        ("Y", "P2", "S2"),
    ]
    assert details[1] is details[3]  # Which lets the engine skip them.


def test_values_of_one_row_stay_in_one_batch():
    table = "time,node,port,fec_bin1,fec_bin2,up\n0,n,1,5,,\n0,n,2,5,1,\n1,n,1,,,1\n"
    ((_, batches),) = replay(table).steps()
    assert [[*batch.counters, *batch.gauges] for batch in batches] == [
        ["fec_bin1", "fec_bin2"],
        ["up"],
    ]
