"""The page in Chromium, and the API's description, against the demo."""

import json
import re

import pytest

from tests.support.browser import chromium, tab, visit
from tests.support.openapi import check_answer
from tests.support.processes import Daemon, get

expect = pytest.importorskip("playwright.sync_api").expect


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    with Daemon(tmp_path_factory.mktemp("demo"), "demo", "--speed", "5") as daemon:
        daemon.token = daemon.until(lambda: re.search(r"#token=(\S+)", daemon.log), "a token")[1]
        yield daemon


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser, demo):
    with tab(browser) as page:
        yield page
        assert all(url.startswith(demo.url) for url in page.asked)


def incident_of(demo, kind):
    """The costliest of its kind."""
    return next(each for each in demo.api("incidents") if each["kind"] == kind)


def time_under(page, chart, share):
    """What a chart's legend says with the pointer this far across it."""
    box = chart.locator(".u-over").bounding_box()
    page.mouse.move(box["x"] + box["width"] * share, box["y"] + box["height"] / 2)
    value = chart.locator(".u-value").first
    expect(value).not_to_have_text("latest")
    text = value.inner_text()
    page.mouse.move(0, 0)
    expect(value).to_have_text("latest")
    return text


def test_from_the_overview_to_the_costliest_link_through_its_chart_to_a_silence(page, demo):
    costliest = demo.api("incidents")[0]
    page.goto(f"{demo.url}/#token={demo.token}")
    first, cable = page.get_by_role("article").first, page.get_by_role("article").last
    expect(first).to_contain_text(costliest["action"])
    expect(cable).to_contain_text(f"Cable {incident_of(demo, 'flap')['cable']}")
    assert demo.token not in page.url

    first.get_by_role("link", name="See the evidence").click()
    expect(page.locator(".cable")).to_contain_text(f"Cable {costliest['cable']}")
    assert page.get_by_role("button", name="Mark repaired").count() == 0  # It is congestion.
    assert page.locator(".wires .critical").count() == 1
    assert page.locator(".wires .stalled").count() > 20

    chart = page.get_by_role("figure", name="Traffic sent")
    chart.scroll_into_view_if_needed()
    whole, box = time_under(page, chart, 0.05), chart.locator(".u-over").bounding_box()
    page.mouse.move(box["x"] + box["width"] * 0.5, box["y"] + 50)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] * 0.9, box["y"] + 50, steps=3)
    page.mouse.up()
    expect(page.get_by_role("button", name="Reset zoom")).to_be_visible()
    zoomed = time_under(page, chart, 0.05)
    assert zoomed != whole

    page.get_by_role("button", name="Silence").click()
    page.get_by_label("Comment").fill("asked the job's owner")
    with page.expect_response("**/api/v1/link?*"):  # An update leaves the dialog alone.
        pass
    expect(page.get_by_label("Comment")).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.locator("main")).to_contain_text("Silenced until")
    chart.scroll_into_view_if_needed()
    assert time_under(page, chart, 0.05) == zoomed

    page.get_by_role("link", name="See the silences").click()
    row = page.get_by_role("row").filter(has_text="asked the job's owner")
    row.get_by_role("button", name="End").click()
    page.get_by_role("button", name="End now").click()
    expect(row).to_contain_text("Ended")
    assert costliest["key"] in [each["key"] for each in demo.api("silences")]


def test_by_keyboard_alone_and_with_the_token_typed_in(page, demo):
    flap = incident_of(demo, "flap")
    page.goto(demo.url)
    expect(page.get_by_role("article").first).to_be_visible()
    page.keyboard.type(f"/{flap['cable']}\n")
    expect(page.locator("main a").first).to_be_focused()
    page.keyboard.press("ArrowDown")
    page.keyboard.press("Enter")
    expect(page).to_have_url(f"{demo.url}/#/incident/{flap['id']}")
    expect(page.get_by_role("figure", name="Link downs")).to_be_visible()
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.get_by_role("dialog", name="Acknowledge")).to_be_visible()
    for text, key in (("on it", "Tab"), ("oncall", "Tab"), (demo.token, "Enter")):
        page.keyboard.type(text)
        page.keyboard.press(key)
    expect(page.get_by_role("region", name="Timeline")).to_contain_text("Acknowledged by oncall")
    expect(page.get_by_role("region", name="Notes")).to_contain_text("on it")

    visit(page, "/map")
    cut = "names => names.filter(x => x.scrollWidth > x.clientWidth).map(x => x.textContent)"
    assert page.locator(".cell span").evaluate_all(cut) == []
    page.get_by_role("link", name="leaf01:").focus()
    for key in ("ArrowDown", "ArrowUp", "ArrowRight", "Enter"):
        page.keyboard.press(key)
    expect(page).to_have_url(f"{demo.url}/#/map?node=leaf02")
    expect(page.locator(".wires .link")).to_have_count(48)
    expect(page.get_by_role("link", name="leaf02:")).to_be_focused()


def test_a_refused_window_is_explained_and_can_be_put_right(page, demo):
    page.goto(f"{demo.url}/#token={demo.token}")
    page.get_by_role("link", name="Silences").click()
    page.get_by_role("button", name="Plan maintenance").click()
    page.get_by_label("Nodes or ports").fill("node[126-127] leaf99")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("No known node or port matches 'leaf99'")
    assert "404" in page.errors.pop()
    page.get_by_label("Nodes or ports").fill("node[126-127]")
    page.keyboard.press("Enter")
    expect(page.get_by_role("row").filter(has_text="node[126-127]")).to_contain_text("Maintenance")


def test_overlapping_silences_say_what_they_cover_and_a_lost_reply_makes_only_one(page, demo):
    flap = incident_of(demo, "flap")
    page.goto(f"{demo.url}/#token=wrong")
    page.get_by_role("link", name="Silences").click()
    page.get_by_role("button", name="New silence").click()
    assert "wrong" not in page.evaluate("JSON.stringify(sessionStorage)")
    page.get_by_label("Token").fill(demo.token)
    page.get_by_label("Nodes or ports").fill(f"cable {flap['cable']}")
    page.get_by_label("Comment").fill("x" * 2005)
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("The comment is 5 characters too long")

    held = []
    page.route("**/api/v1/silences", lambda route: held.append(route), times=1)
    page.get_by_label("Comment").fill("by its label")
    page.keyboard.press("Enter")
    expect(page.get_by_role("button", name="Cancel")).to_be_disabled()
    page.keyboard.press("Escape")
    page.keyboard.press("Escape")
    demo.until(lambda: page.title() and held, "the request")
    held[0].fetch()
    held[0].abort()
    expect(page.get_by_role("alert")).to_contain_text("may have been made")
    assert "ERR_FAILED" in page.errors.pop()
    page.get_by_role("dialog").get_by_role("button", name="Silence").click()
    expect(page.get_by_role("dialog")).to_have_count(0)
    (first,) = (x for x in demo.api("silences") if x["comment"] == "by its label")

    page.get_by_role("button", name="New silence").click()
    page.get_by_label("Kind").select_option("flap")
    page.get_by_label("Repeat").fill("daily 00:00-23:59")
    page.keyboard.press("Enter")
    recurring = page.get_by_role("row").filter(has_text="Repeats daily 00:00-23:59")
    expect(recurring).to_contain_text(f"Silence {first['id'] + 1}")
    page.request.post(
        f"{demo.url}/api/v1/silences",
        data={"incident": flap["id"], "duration": "1h"},
        headers={"Authorization": f"Bearer {demo.token}"},
    )
    expect(page.locator("main")).to_contain_text(f"Silence {first['id'] + 2}")
    recurring.get_by_role("button", name="End").click()
    page.get_by_role("combobox").select_option("all")
    page.get_by_role("button", name="End now").click()
    expect(recurring).to_have_count(0)

    row = page.get_by_role("row").filter(has_text="by its label")
    expect(row).to_contain_text(f"Covers #{flap['id']}")
    row.get_by_role("button", name="End").click()
    expect(page.get_by_role("dialog")).to_contain_text(
        f"Alerts for #{flap['id']} stay held back by silence {first['id'] + 2}."
    )
    page.get_by_role("button", name="Cancel").click()
    row.get_by_role("link", name=f"cable {flap['cable']}").click()
    expect(page.locator("main")).to_contain_text(f"Cable {flap['cable']}")


def test_every_view_fits_a_phone_in_the_dark(page, demo):
    page.set_viewport_size({"width": 360, "height": 740})
    page.emulate_media(color_scheme="dark")
    page.goto(demo.url)
    views = {
        "/map?by=raw_ber": "raw bit error ratio",
        "/node/leaf01": "node001:mlx5_0",
        "/link/leaf01:1": "Cable C00001",
        f"/link/{incident_of(demo, 'ber_drift')['cable']}": "Acknowledge\nSilence\nMark repaired",
        f"/incident/{incident_of(demo, 'ber_drift')['id']}": "Baseline BER",
        f"/incident/{demo.api('incidents', 'state=all&kind=node_down')[0]['id']}": "Ports involved",
        "/jobs": "Slowed by the network",
        "/job/moe-train": "The network cost it",
        "/risk": "A model chose these links",
        "/actions": "Isolate spine",
        "/silences": "New silence",
        "/health": "Alerts go nowhere",
        "/search?q=llm": "512 GPUs, running",
        "/nowhere": "No such page",
        "/?which=flap": f"Flapping link #{incident_of(demo, 'flap')['id']}",
    }
    for address, words in views.items():
        visit(page, address)
        assert words in page.inner_text("main"), address
        assert not re.search(r"undefined|NaN|null|\[object", page.inner_text("main")), address
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth"), address
    for each in page.locator("#nav a").all():
        expect(each).to_be_in_viewport(ratio=1)
    expect(page.locator("html")).to_have_attribute("data-theme", "dark")
    page.get_by_role("button", name="Switch to the light theme").click()
    page.reload()
    expect(page.locator("html")).to_have_attribute("data-theme", "light")


def test_the_demos_answers_fit_the_description(page, demo):
    description = json.loads(get(f"{demo.url}/api/v1/openapi.json")[1])
    drift = incident_of(demo, "ber_drift")["id"]
    given = {"host": "node001", "target": "leaf01", "q": "leaf", "id": drift}
    named = {"/api/v1/link": {"name": drift}, "/api/v1/views/node": {"name": "leaf01"}}
    named |= {
        path: {"end": "node084,mlx5_2,,,"} for path in ("/api/v1/names", "/api/v1/link-events")
    }
    bodies = {"/api/v1/silences": {"incident": drift, "duration": "1h"}}
    bodies["/api/v1/actions"] = {"verb": "drain", "target": "node100", "dry_run": True}
    operations = [
        (method, path)
        for path, methods in description["paths"].items()
        for method in methods
        if path.startswith("/api/") and not path.endswith(".parquet")
    ]
    # Writes first, so that the reads have a silence, a remark and a repair to show.
    for method, path in sorted(operations, key=lambda x: ["post", "delete", "get"].index(x[0])):
        reply = page.request.fetch(
            demo.url + path.format(id=1 if "silences" in path else drift, name="moe-train"),
            method=method,
            params=given | {"state": "all", "limit": 50} | named.get(path, {}),
            data=bodies.get(path) if method == "post" else None,
            headers={"Authorization": f"Bearer {demo.token}"},
        )
        is_refused = path.endswith("/forget") and reply.status == 404  # No action is in effect.
        assert reply.ok or is_refused, (path, reply.text())
        check_answer(description, method, path, reply.status, reply.json())
    refusal = page.request.post(f"{demo.url}/api/v1/silences")
    check_answer(description, "post", "/api/v1/silences", 401, refusal.json())


def test_charts_count_whole_downs_label_their_baselines_and_zoom_by_touch(page, demo):
    page.set_viewport_size({"width": 390, "height": 740})
    page.goto(f"{demo.url}/#/incident/{incident_of(demo, 'flap')['id']}")
    downs = page.get_by_role("figure", name="Link downs")
    lines = downs.locator("fw-chart").evaluate("chart => chart.model.lines.map(x => x.values)")
    assert all(sum(filter(None, each)) > 3 for each in lines)
    assert all(value == round(value) for each in lines for value in filter(None, each))
    caption = page.get_by_role("figure", name="Raw BER").locator("figcaption")
    expect(caption).to_contain_text(re.compile("limit .*baseline .*baseline "))

    downs.scroll_into_view_if_needed()
    box, screen = downs.locator(".u-over").bounding_box(), page.context.new_cdp_session(page)
    for kind, shares in (("Start", [0.3]), ("Move", [0.5]), ("Move", [0.8]), ("End", [])):
        points = [{"x": box["x"] + box["width"] * x, "y": box["y"] + 40} for x in shares]
        screen.send("Input.dispatchTouchEvent", {"type": f"touch{kind}", "touchPoints": points})
    expect(page.get_by_role("button", name="Reset zoom")).to_be_visible()
