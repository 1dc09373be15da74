"""Every counter is in the history, the API, `link` and the charts."""

from contextlib import closing, contextmanager

import numpy as np
import pyarrow.parquet as pq
import pytest

from fabwatch.model.catalogue import CHARTED, COUNTERS
from fabwatch.report.link import link_lines
from fabwatch.report.link_page import link_page
from fabwatch.store.history import parquet
from fabwatch.store.history.history import History
from fabwatch.store.history.rows import merge
from fabwatch.store.history.settings import HistorySettings
from tests.support.browser import chromium, tab, visit
from tests.support.field import PACKET_BYTES, Field
from tests.support.pages import Page
from tests.support.rig import START, port
from tests.support.stage import Stage

NIC = "h1:mlx5_0"


def record(folder, snapshots):
    with closing(History(folder, HistorySettings())) as history:
        for snapshot in snapshots:
            history.offer(snapshot, wait=True)
        history.series([port(NIC)], START, START)


@contextmanager
def served(folder, field):
    snapshots = field.run().snapshots
    record(folder / "history", snapshots)
    history = History(folder / "history", HistorySettings())
    with closing(history), Stage(folder, snapshots[-1]) as stage:
        stage.history = history
        yield stage


def test_only_counters_that_are_kept_in_another_form_are_not_charted():
    assert COUNTERS.keys() - CHARTED.keys() == {"tx_wait_ticks", "corrected_bits", "rx_bits"}


def test_link_shows_every_counter_that_moved(tmp_path):
    field = Field(hosts=4, hours=0.3)
    for name in CHARTED.keys() - {"link_downs", "link_transitions"}:
        field.count(name)[5:, field.port(NIC)] = 6
    with served(tmp_path, field) as stage:
        _, answer = stage.ask("link", name=NIC)
    text = [line.text for line in link_lines(answer, 1)]
    charts = Page(link_page(answer, 1)).charts
    for name in CHARTED.keys() - {"link_downs", "link_transitions"}:
        assert answer["ends"][0]["counters"][name] >= 6 * 14
        assert any(line.strip().startswith(CHARTED[name].title) for line in text)
        assert any(title.startswith(CHARTED[name].title) for title in charts)
    assert "84 in all" in next(line for line in text if "Replays" in line)
    assert "0.078 mean" in next(line for line in text if "CNPs sent" in line)


def test_a_counter_that_no_source_gives_is_unknown_and_takes_no_column(tmp_path):
    field = Field(hosts=4, hours=0.3)
    field.rate("tx_discards")
    with served(tmp_path, field) as stage:
        _, answer = stage.ask("link", name=NIC)
    counters = answer["ends"][0]["counters"]
    assert (counters["tx_discards"], counters["link_replays"]) == (0, None)
    text = [line.text for line in link_lines(answer, 1)]
    assert "outbound discards" in next(line for line in text if "stayed at zero" in line)
    assert "replays" in next(line for line in text if "Unknown" in line)
    for path in (tmp_path / "history").glob("*.parquet"):
        assert "link_replays" not in pq.read_schema(path).names


def test_files_with_different_counters_merge(tmp_path):
    before, after = Field(hosts=4, hours=0.1), Field(hosts=4, hours=0.2)
    after.count("link_replays")[:] = 60
    record(tmp_path, before.run().snapshots)
    record(tmp_path, after.run().snapshots[7:])
    files = [parquet.describe(path) for path in tmp_path.glob("*.parquet")]
    parquet.write(tmp_path, merge(parquet.read_all(x.path) for x in files), 1000, 0, files)
    with closing(History(tmp_path, HistorySettings())) as history:
        (chart,) = history.series([port(NIC)], START, START + 720)
    assert chart["values"]["link_replays"] == [None] * 8 + [1] * 5


@pytest.mark.slow
def test_the_page_charts_counters_and_says_what_it_cannot_see(tmp_path):
    field = Field(hosts=8, hours=0.5)
    field.rate("link_replays")[10:, field.port(NIC)] = 1000
    field.rate("ecn_marks")[:] = np.where(field.load > 0.3, 500, 0)
    field.rate("tx_discards")
    with served(tmp_path, field) as stage, chromium() as browser, tab(browser) as page:
        page.goto(stage.url)
        visit(page, f"/link/{NIC}")
        text = page.get_by_role("region", name="History").inner_text()
        charts, _, notes = text.partition("Stayed at zero")
        zero, _, unknown = notes.partition("Unknown")
        assert "Replays" in charts
        assert "ECN marks" in charts
        assert "Outbound discards" in zero
        assert "Retrainings" in unknown
        visit(page, "/health")
        assert "how long ports were paused" in page.inner_text("main")
        page.close()


@pytest.mark.slow
def test_an_incident_s_first_chart_is_the_counter_that_caused_it(tmp_path):
    field = Field(hosts=8, hours=0.6)
    field.rate("link_replays")[10:, field.port(NIC)] = 1000
    sent = field.load[10:, field.port("l0:51")] * field.gbps * 1e9 / 8
    field.rate("rx_bytes")[10:, field.port("s1:1")] = -0.03 * sent
    field.rate("rx_packets")[10:, field.port("s1:1")] = -0.03 * sent / PACKET_BYTES
    with served(tmp_path, field) as stage, chromium() as browser, tab(browser) as page:
        page.goto(stage.url)
        first = {}
        for incident in stage.published.snapshot.incidents:
            visit(page, f"/incident/{incident.id}")
            first[incident.kind] = page.locator("figcaption > *").first.inner_text()
        assert first == {"replays": "Replays", "packet_loss": "Packets lost"}
        page.close()
