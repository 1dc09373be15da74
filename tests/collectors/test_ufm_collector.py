from contextlib import suppress
from types import SimpleNamespace

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from fabwatch.collectors.base import CollectorContext
from fabwatch.collectors.ufm import UfmSettings
from fabwatch.engine.engine import Engine
from fabwatch.formats.infiniband import ufm as parser
from fabwatch.model.snapshot import Inputs
from fabwatch.model.source_health import SourceHealth
from fabwatch.util.errors import SourceError
from tests.support.rig import rules
from tests.support.ufm import LEAF, NOW, cable, row, table


@pytest.fixture
async def ufm(monkeypatch):
    ufm = SimpleNamespace(now=NOW, body=table(*cable(Cable_SN="S1")), cut_off=False, asked=[])

    async def answer(request):
        ufm.asked.append(request.headers.get("Authorization"))
        reply = web.StreamResponse()
        await reply.prepare(request)
        await reply.write(ufm.body)
        if ufm.cut_off:
            request.transport.close()
        return reply

    app = web.Application()
    app.router.add_get("/csv/xcset/low_freq_debug", answer)
    monkeypatch.setenv("UFM_TOKEN", "secret")
    async with TestServer(app) as server:
        settings = UfmSettings(url=str(server.make_url("")), token_env="UFM_TOKEN")
        ufm.collector = settings.build("ufm", CollectorContext(lambda: ufm.now, 10))
        yield ufm
        await ufm.collector.close()


async def test_a_reply_of_many_pieces_is_read_and_not_asked_for_again_too_soon(ufm, monkeypatch):
    monkeypatch.setattr(parser, "PIECE_BYTES", 1000)
    switches = [{"Node_GUID": hex(n), "node_description": f"s{n}"} for n in range(256, 320)]
    ufm.body = table(*cable(), *(row(each, n) for each in switches for n in range(1, 65)))
    batch = await ufm.collector.collect()
    assert ufm.collector.note == "reading 4,098 ports and 1 link; raw BER of 4,098"
    assert not batch.gauges.keys() & {"raw_ber", "effective_ber"}
    ufm.now += 10
    assert not (await ufm.collector.collect()).counters
    assert ufm.asked == ["Bearer secret"]


@pytest.mark.slow
async def test_samples_that_repeat_between_refreshes_still_show_a_drift(ufm):
    engine, errors, kinds = Engine(rules(), 60), 0, []
    for minute in range(100):
        ufm.now = NOW + 60 * minute
        if minute % 5 == 0:
            errors += round(300 * 100e9 * (1e-9 if minute < 75 else 1e-7))
            ufm.body = table(*cable(ufm.now, Raw_Errors_Lane_2=errors))
        snapshot, _ = engine.step(ufm.now, [await ufm.collector.collect()], Inputs())
        kinds.append([each.kind for each in snapshot.incidents])
    assert not (any(kinds[:75]))
    assert kinds[-1] == ["ber_drift"]
    assert {str(port) for port in snapshot.incidents[0].ports} == {"leaf01:33", "gpu01:mlx5_0"}


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"body": b"# HELP a\na 1\n"}, "line 1: expected a header .* /csv endpoint"),
        ({"body": b""}, "expected a header"),
        ({"body": table()}, "no row"),
        ({"body": b"x" * (2 << 20) + b"\n"}, "expected a header"),
        ({"cut_off": True}, "cannot read from UFM Telemetry"),
        ({"body": table(row(LEAF, 33, at=NOW - 10800))}, "3 h old"),
    ],
    ids=["metrics", "nothing", "no rows", "one long line", "cut off", "stalled"],
)
async def test_a_bad_reply_is_an_error_and_loses_nothing(ufm, fault, message):
    good = dict(vars(ufm))
    vars(ufm).update(fault)
    with pytest.raises(SourceError, match=message):
        await ufm.collector.collect()
    vars(ufm).update(good)
    assert [x.module.serial for x in (await ufm.collector.collect()).details.values()] == ["S1"]


async def watch(ufm, minutes, rows):
    """The incidents after so many downloads. `rows` is given the minute."""
    engine = Engine(rules(), 60)
    for minute in range(minutes):
        ufm.now, batches = NOW + 60 * minute, []
        ufm.body = table(*rows(minute))
        with suppress(SourceError):
            batches.append(await ufm.collector.collect())
        health = ufm.collector.describe(SourceHealth("ufm", NOW, ufm.now))
        snapshot, _ = engine.step(ufm.now, batches, Inputs(sources=(health,)))
    return {each.kind: each for each in snapshot.incidents}


@pytest.mark.parametrize(
    ("skews", "error"),
    [
        ([3600] * 8, "60 min ahead"),
        ([0, 3600, *[0] * 6], "60 min ahead"),
        ([-1800] * 8, "30 min behind"),
        ([-86400] * 8, "24 h behind"),
    ],
    ids=str,
)
async def test_a_wrong_clock_hides_no_flap_and_is_named(ufm, skews, error):
    def rows(minute):
        return cable(ufm.now + skews[minute], Link_Down_IB=min(max(minute - 2, 0), 3))

    incidents = await watch(ufm, 8, rows)
    assert incidents["flap"].lead.evidence["downs"] == 3
    assert incidents["source_down"].lead.summary.endswith(f"UFM Telemetry is {error}")


async def test_a_repeated_sample_from_the_future_is_still_a_repeat(ufm):
    ufm.body = table(*cable(NOW + 3600))
    first = await ufm.collector.collect()
    ufm.now += 60
    assert list((await ufm.collector.collect()).time) == list(first.time) == [NOW, NOW]


async def test_a_link_whose_rows_leave_the_table_is_a_warning(ufm):
    def rows(minute):
        stays = row(LEAF, 1, at=ufm.now, Link_Down_IB=0)
        return [stays, *(cable(ufm.now, Link_Down_IB=0) if minute < 3 else ())]

    (incident,) = (await watch(ufm, 9, rows)).values()
    assert incident.kind == "link_down"
    assert incident.severity == "warning"
    assert incident.lead.summary == "gpu01:mlx5_0 ↔ leaf01:33 has been missing for 6 min"
