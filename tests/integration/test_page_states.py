"""The page in Chromium, in states that the demo never reaches."""

from dataclasses import replace

import pyarrow.parquet as pq
import pytest

from fabwatch.model.controls import Remark, Silence, WindowReport
from fabwatch.model.event_log import EntryType, LogEntry
from fabwatch.model.source_health import SourceHealth
from fabwatch.model.subnet import Subnet
from fabwatch.model.topology import Link, Node, Port, Role, Topology
from fabwatch.util.units import DAY
from tests.support.browser import chromium, tab, visit
from tests.support.changing import COMMENT, changing
from tests.support.logs import GPU_LOST, append, syslog
from tests.support.maps import congested, racked
from tests.support.processes import Daemon
from tests.support.rig import HALF, START, Rig, job
from tests.support.stage import Stage, snapshot_of
from tests.support.timelines import NOTE, reopened

expect = pytest.importorskip("playwright.sync_api").expect

MARKUP = "<img src=x>"


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    with tab(browser) as page:
        yield page


def poll(page):
    """As when the tab is shown again, so that no test waits for the timer."""
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")


def test_a_node_named_in_markup_shows_as_text(page, tmp_path):
    links = [Link(Port(MARKUP, x), Port("leaf", x), cable=f"{MARKUP}{x}") for x in ("1", "a/?#%")]
    snapshot = snapshot_of(Topology((Node(MARKUP, Role.HOST, MARKUP),), tuple(links)), down=[0])
    with Stage(tmp_path, snapshot) as stage:
        page.goto(stage.url)
        for address in ("/", "/incident/1", "/map", "/search?q=img", f"/node/{MARKUP}"):
            visit(page, address)
            assert MARKUP in page.inner_text("main")
            assert page.locator("main img").count() == 0
        page.get_by_role("link", name="a/?#%", exact=True).click()
        expect(page.locator("h1")).to_have_text(f"{MARKUP}:a/?#% ↔ leaf:a/?#%")
        page.close()


def test_an_earlier_note_stays_above_the_advice_as_text(page, tmp_path):
    with reopened(tmp_path) as stage:
        page.goto(f"{stage.url}/#/incident/1")
        notes = page.get_by_role("region", name="Notes")
        expect(notes.locator("b")).to_have_text(["back again", "on my way", NOTE])
        expect(notes).to_contain_text("Acknowledged by ana")
        assert notes.bounding_box()["y"] < page.locator(".advice").bounding_box()["y"]
        expect(page.get_by_role("region", name="Timeline")).to_contain_text("Reopened")
        assert page.locator("main img").count() == 0
        page.close()


# The answer is then handled before `hashchange` is.
LEAVE_AS_THE_OVERVIEW_ARRIVES = """
const read = Response.prototype.json;
Response.prototype.json = async function () {
    const answer = await read.call(this);
    if (this.url.includes("views/overview")) location.hash = "/silences";
    return answer;
};
"""


def test_an_answer_for_an_address_that_was_left_is_not_shown(page, tmp_path):
    page.add_init_script(LEAVE_AS_THE_OVERVIEW_ARRIVES)
    with Stage(tmp_path, Rig().step().snapshot) as stage:
        page.goto(stage.url)
        expect(page.locator("h1")).to_have_text("Silences")
        page.close()


def test_a_link_followed_just_after_typing_is_not_overtaken_by_the_search(page, tmp_path):
    with Stage(tmp_path, Rig().step().snapshot) as stage:
        page.clock.install(time=START)
        page.goto(stage.url)
        page.clock.pause_at(START + DAY)
        page.get_by_role("searchbox").fill("h1")
        page.get_by_role("link", name="Jobs").click()
        expect(page.locator("h1")).to_have_text("Jobs")
        page.clock.run_for(1000)
        assert page.evaluate("location.hash") == "#/jobs"
        page.close()


def test_it_asks_for_the_token_and_keeps_the_address_of_an_alert(page, tmp_path):
    rig = Rig().step()
    rig.set_link("l0:1", **HALF)
    with Stage(tmp_path, rig.step(5).snapshot, locked=True) as stage:
        reply = page.goto(f"{stage.url}/#/incident/1")
        assert reply.status == 401
        assert "default-src 'none'" in reply.headers["content-security-policy"]
        expect(page.get_by_label("Token")).to_be_focused()
        assert "l0" not in page.content()
        page.keyboard.type("wrong ✓\n")
        expect(page.get_by_role("alert")).to_contain_text("did not accept")
        page.get_by_label("Token").fill(stage.access.token)
        page.keyboard.press("Enter")
        expect(page.locator("h1")).to_have_text("h1:mlx5_0 ↔ l0:1")
        page.reload()
        expect(page.locator("h1")).to_have_text("h1:mlx5_0 ↔ l0:1")
        page.close()
    page.errors[:] = [each for each in page.errors if "401" not in each]


def test_it_says_when_it_cannot_be_trusted_and_recovers(page, tmp_path):
    rig, banners = Rig(jobs=(job(),)).step(), page.locator("#banners")
    with Stage(tmp_path, rig.snapshot) as stage:
        stage.published.ready = False
        page.goto(stage.url)
        expect(page.locator("main")).to_contain_text("Waiting for the first sweep")
        stage.published.ready, stage.late = True, 600
        poll(page)
        expect(banners).to_contain_text("The data is stale")
        expect(page.locator("main")).to_contain_text("Cannot tell that all is well")
        stage.stop()
        poll(page)
        expect(banners).to_contain_text("The daemon cannot be reached")
        rig.sources, stage.late = (SourceHealth("infiniband", START, START, "no umad"),), 0
        stage.published.update(rig.minutes(15).snapshot)
        stage.start()
        poll(page)
        expect(banners).to_have_text("Cannot read infiniband. Faults may be going unseen. Details")
        page.get_by_role("link", name="See the evidence").click()
        expect(page.locator("h1")).to_have_text("Source infiniband")
        page.close()
    page.errors[:] = [each for each in page.errors if "net::ERR" not in each]


def shows_nothing_healthy(page):
    expect(page.locator("main")).to_contain_text("Cannot tell that all is well")
    assert page.locator("main .ok").count() == 0
    assert page.locator(".figure .value").all_inner_texts()[:3] == ["\u2013"] * 3


def test_a_daemon_that_hangs_is_stale_by_the_pages_own_clock(page, tmp_path):
    pulse, held = page.locator("#pulse"), []
    with Stage(tmp_path, Rig(jobs=(job(),)).step(3).snapshot) as stage:
        page.clock.install(time=START)
        page.goto(stage.url)
        expect(page.locator("main")).to_contain_text("Nothing needs fixing")
        expect(pulse).to_contain_text("Live")
        page.route("**/api/**", lambda route: held.append(route))
        with page.expect_request("**/views/status"):
            poll(page)
        page.clock.run_for(8000)
        assert "Stale" in pulse.inner_text()
        assert "not answering" in page.inner_text("#banners")
        shows_nothing_healthy(page)
        page.unroute_all(behavior="ignoreErrors")
        poll(page)
        expect(pulse).to_contain_text("Live")
        expect(page.locator("main")).to_contain_text("Nothing needs fixing")
        page.close()


@pytest.mark.parametrize(
    ("health", "banner", "state"),
    [
        ({"targets": 3, "failing": 2}, "Partly failing: dcgm (2 of 3 targets)", "Partly failing"),
        ({"stalled": True}, "Cannot read dcgm", "Failing"),
    ],
)
def test_a_source_that_partly_fails_or_hangs_is_not_green(page, tmp_path, health, banner, state):
    sources = (SourceHealth("dcgm", START, START, **health),)
    with Stage(tmp_path, replace(Rig().step(3).snapshot, sources=sources)) as stage:
        page.goto(stage.url)
        shows_nothing_healthy(page)
        expect(page.locator("#banners")).to_contain_text(banner)
        visit(page, "/health")
        assert page.locator("main .badge:not(.unread)").all_inner_texts() == [state]
        page.close()


def test_a_link_that_is_not_active_is_not_up_in_any_view(page, tmp_path):
    rig = Rig(interval=10).step(3)
    rig.set("l0:1", active=0)
    with Stage(tmp_path, rig.step().snapshot) as stage:
        page.goto(stage.url)
        shows_nothing_healthy(page)
        visit(page, "/link/h1:mlx5_0")
        assert page.locator("main .badge").all_inner_texts() == ["Not active"]
        visit(page, "/node/h1")
        assert page.locator("main .badge").all_inner_texts() == ["Not active", "Up", "Up", "Up"]
        visit(page, "/map")
        assert page.get_by_label("h1: A link is down or not active").count() == 1
        assert page.locator("main .icon.ok").count() == 0
        page.close()


def test_a_subnet_with_no_master_has_a_banner_and_failed_pricing_no_figures(page, tmp_path):
    changes = {"subnets": (Subnet("infiniband", ()),), "failed_parts": ("pricing",)}
    with Stage(tmp_path, replace(Rig().step(3).snapshot, **changes)) as stage:
        page.goto(stage.url)
        shows_nothing_healthy(page)
        expect(page.locator("#banners")).to_contain_text("Subnet manager: no master")
        expect(page.locator("#banners")).to_contain_text("Part of fabwatch is failing: pricing")
        visit(page, "/health")
        assert page.locator("main .badge:not(.unread)").all_inner_texts() == ["Faulty"]
        page.close()


def test_a_shared_fault_names_its_first_cable_and_long_lists_unfold(page, tmp_path):
    hosts = ("h1", *(f"x{number}" for number in range(519)))
    rig = Rig(jobs=(job(nodes=hosts),)).step()
    for number in "123":
        rig.set_link(f"l0:{number}", **HALF)
    with Stage(tmp_path, rig.step(3).snapshot) as stage:
        page.goto(stage.url)
        expect(page.get_by_role("article")).to_contain_text("First cableh1:mlx5_0")
        visit(page, "/job/train")
        page.get_by_text("8 more hosts").click()
        expect(page.locator("details .names a:visible")).to_have_count(8)
        visit(page, "/search?q=flapping")
        expect(page.locator("main")).to_contain_text("Nothing matches")
        rig.bounce("h4:mlx5_3", 2)
        stage.published.update(rig.step(3).snapshot)
        page.get_by_role("searchbox").press("Enter")
        expect(page.locator("main")).to_contain_text("Flapping link: h4:mlx5_3")
        visit(page, "/incidents?node=h9")
        expect(page.locator("main")).to_contain_text("No switch or host is named 'h9'")
        expect(page.get_by_role("textbox", name="Node")).to_have_value("h9")
        page.close()
    page.errors[:] = [each for each in page.errors if "404" not in each]


def test_a_job_that_was_never_seen_has_dashes(page, tmp_path):
    with Stage(tmp_path, Rig(jobs=(job(nodes=("x1", "x2")),)).step(3).snapshot) as stage:
        page.goto(f"{stage.url}/#/job/train")
        expect(page.locator(".figure .value")).to_have_text(
            ["\u2013", "\u2013", "512GPUs", "\u2013"]
        )
        page.close()


def test_focus_follows_its_row_among_5000_incidents_behind_a_proxy(page, tmp_path):
    rig = Rig().step()
    rig.set_link("l0:1", **HALF)
    incident = rig.step(5).incident
    many = [replace(incident, id=number) for number in range(1, 5001)]
    with Stage(tmp_path, replace(rig.snapshot, incidents=tuple(many))) as stage:

        def proxy(route):
            route.fulfill(response=route.fetch(url=route.request.url.replace("/site/a/", "/")))

        page.route("**/site/a/**", proxy)
        page.goto(f"{stage.url}/site/a/#/?offset=50")
        expect(page.get_by_role("navigation", name="Pages")).to_contain_text("51 to 100 of 5,000")
        row = page.get_by_role("row").filter(has=page.locator("[href='#/incident/90']"))
        row.get_by_role("link").focus()
        scrolled = page.evaluate("scrollY")
        many.insert(87, many.pop(89))
        stage.published.update(replace(rig.step().snapshot, incidents=tuple(many)))
        poll(page)
        expect(row.get_by_role("cell").first).to_have_text("88")
        expect(row.get_by_role("link")).to_be_focused()
        assert page.evaluate("scrollY") == scrolled > 0
        assert all("/site/a/" in url for url in page.asked)
        page.unroute_all(behavior="ignoreErrors")
        page.close()


def test_a_log_line_shows_as_text_in_the_evidence_and_the_timeline(page, tmp_path):
    log = tmp_path / "kern.log"
    append(log, syslog(GPU_LOST.replace("train", MARKUP)))
    with Daemon(tmp_path, config=f'[[collector]]\ntype = "log"\npath = "{log}"\n') as daemon:
        page.goto(f"{daemon.url}/#/incident/1")
        timeline = page.get_by_role("region", name="Timeline")
        expect(timeline).to_contain_text("The kernel's log, about node1")
        expect(timeline).to_contain_text(MARKUP)
        assert page.text_content("main").count(MARKUP) == 2
        assert page.locator("main img").count() == 0
        page.close()


def test_a_long_report_and_a_long_list_of_jobs_have_a_way_to_the_rest(page, tmp_path):
    jobs = tuple(job(f"job-{x}", (f"h{x}", f"h{x + 14}"), 16) for x in range(1, 15))
    report = WindowReport(1, 30, tuple(f"link-{x} is down" for x in range(1, 28)), 27)
    window = Silence(1, START - 60, START, Remark(START), nodes=("l0",), maintenance=True)
    rig = Rig(hosts=28, rails=1, jobs=jobs)
    rig.inputs["silences"] = (
        replace(window, report=report),
        replace(window, id=2, starts=START + DAY),
    )
    with Stage(tmp_path, rig.step(2).snapshot) as stage:
        page.goto(f"{stage.url}/#/silences")
        expect(page.get_by_role("row").filter(has_text="window 2")).to_contain_text("Cancelled")
        page.get_by_text("7 more links").click()
        expect(page.get_by_text("link-27 is down")).to_be_visible()
        page.get_by_role("link", name="l0").first.click()
        page.get_by_role("button", name="Safe to take down?").click()
        page.get_by_text("4 more jobs").click()
        expect(page.get_by_role("listitem").filter(has_text="GPUs) would")).to_have_count(14)
        page.close()


def test_changes_fold_a_burst_and_show_on_an_incident_and_tables_download(page, tmp_path):
    with changing(tmp_path, locked=True) as stage:
        snapshot = stage.published.snapshot
        added = LogEntry(snapshot.time, EntryType.LINK_ADDED, text=f"{MARKUP} was added.")
        stage.store(replace(snapshot, log_entries=(added,) * 1000), [])
        page.goto(f"{stage.url}/#token={(tmp_path / 'token').read_text().strip()}")
        page.get_by_role("link", name="Fleet").click()
        expect(page.locator("tbody tr")).to_have_count(7)
        expect(page.locator("main")).to_contain_text("it was not running")
        expect(page.locator("main")).to_contain_text(f"started: {COMMENT}. By day-shift.")
        assert page.locator("main img").count() == 0
        page.get_by_role("link", name="Link added, 1,000 times").click()
        expect(page.locator(".pager")).to_contain_text("1 to 50 of 1,000")
        visit(page, "/changes?since=30d")
        expect(page.locator("main")).to_contain_text(" to today, ")
        for name, text in (("h99", "is named 'h99'"), ("R1", "5 changes, but")):
            page.get_by_label("Node, rack, link or cable").fill(name)
            page.get_by_role("button", name="Filter").click()
            expect(page.locator("main")).to_contain_text(text)
        assert page.url.endswith("since=30d&name=R1")
        visit(page, f"/incident/{stage.slow}")
        before = page.get_by_role("region", name="What changed just before")
        expect(before.locator("tbody tr").first).to_contain_text("10 min beforeThe firmware of")
        visit(page, "/export")
        with page.expect_download() as download:
            page.get_by_role("link", name="jobs.parquet").click()
        assert pq.read_table(download.value.path())["job"].to_pylist() == ["short", "long"]
        page.errors[:] = [x for x in page.errors if "401" not in x and "404" not in x]
        page.close()


def test_a_large_map_names_its_faults_shows_what_was_chosen_and_comes_back_to_it(page, tmp_path):
    page.set_viewport_size({"width": 390, "height": 740})
    with Stage(tmp_path, racked(hosts=1700, down=[1600])) as stage:
        page.goto(f"{stage.url}/#/map")
        faulty = page.get_by_role("navigation", name="Faulty nodes").get_by_role(
            "link", name="h1600"
        )
        expect(faulty).to_be_in_viewport()
        faulty.click()
        cell = page.locator("fw-map [aria-current]")
        expect(cell).to_be_in_viewport(ratio=1)
        expect(page.get_by_text("h1600: choose again to open")).to_be_in_viewport()
        expect(page.get_by_role("link", name="Open its links")).to_be_in_viewport()
        assert min(cell.bounding_box()[x] for x in ("width", "height")) >= 24
        scrolled = page.evaluate("scrollY")
        cell.click()
        expect(page.locator("h1")).to_have_text("h1600")
        page.go_back()
        expect(cell).to_be_focused()
        assert page.evaluate("scrollY") == scrolled > 740
        page.keyboard.press("Shift+Tab")
        expect(page.locator(".tip")).to_have_text("leaf0: No fault")
        page.get_by_role("link", name="R50", exact=True).click()
        expect(page.locator(".focus")).to_contain_text("33 nodes in R50")
        expect(page.locator("fw-map .named .cell")).to_have_count(33)
        page.close()


def test_a_victim_is_not_green_and_a_tree_that_is_over_is_not_critical(page, tmp_path):
    snapshot = congested()
    with Stage(tmp_path, snapshot) as stage:
        page.goto(f"{stage.url}/#/map?incident=1")
        page.get_by_role("link", name="h5: Hit by").click()
        expect(page.locator(".wires .link")).to_have_count(4)
        expect(page.locator(".wires .stalled")).to_have_count(7)
        page.get_by_role("link", name="h5: Hit by").click()
        expect(page.locator("td .badge")).to_have_text(["Hit by congestion", "Up", "Up", "Up"])
        page.get_by_role("link", name="mlx5_0", exact=True).click()
        expect(page.locator("main .notice")).to_contain_text("Congestion.")
        ended = replace(snapshot.incidents[0], resolved_at=snapshot.time)
        stage.published.update(replace(snapshot, incidents=(), resolved=(ended,)))
        visit(page, "/map?incident=1")
        expect(page.locator(".focus .badge")).to_have_text("Resolved")
        expect(page.locator(".wires path")).to_have_class(["past"])
        page.close()


def test_times_in_sentences_are_local_and_no_range_repeats_its_value(page, tmp_path):
    zone = {"timezoneId": "Asia/Kolkata"}
    page.context.new_cdp_session(page).send("Emulation.setTimezoneOverride", zone)
    subnet = Subnet("infiniband", (), last_master="sm1", last_master_at=START)
    rig = Rig(jobs=(job(),)).step()
    rig.set_link("l0:1", **HALF)
    with Stage(tmp_path, replace(rig.step(5).snapshot, subnets=(subnet,))) as stage:
        page.goto(f"{stage.url}/#/job/train")
        expect(page.locator("#banners")).to_contain_text("the last was sm1, at 13:30:00")
        expect(page.locator(".figure").first).to_have_text("Throughput lost now23%")
        page.close()
