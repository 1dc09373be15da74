"""From a repair to its verdict, with a real daemon, its commands and its page."""

import json
import re
import signal

import pytest

from tests.support.adapters import Adapters
from tests.support.browser import chromium, tab, visit
from tests.support.processes import Daemon, fabwatch, get

expect = pytest.importorskip("playwright.sync_api").expect

RULES = '[rules.repair]\nsettle = "0.2s"\nprove_for = "1h"\n'
NOTE = "reseating <img src=x>"


def test_one_repair_fails_and_the_next_holds(tmp_path):
    adapters = Adapters(tmp_path, 4)
    config = adapters.config(RULES, state_dir="state").replace("0.1s", "0.3s")
    with Daemon(tmp_path, config=config) as daemon, chromium() as browser, tab(browser) as page:
        token, main = tmp_path / "state/token", page.locator("main")

        def run(*arguments):
            done = fabwatch(*arguments, "--url", daemon.url, "--token-file", token)
            assert done.returncode == 0, done.stderr
            return done.stdout

        def incident():
            return json.loads(get(f"{daemon.url}/api/v1/incidents/{number}")[1])

        daemon.sweeps(2)
        adapters.bounce(0, 2)
        (flap,) = daemon.until(lambda: daemon.api("incidents"), "a flap")
        number = flap["id"]
        run("ack", number, "--by", "night-shift", "-m", NOTE)
        assert re.search(f"acknowledged by night-shift\n.*\n  Note: +{NOTE}", run("status"))
        page.goto(f"{daemon.url}/#token={token.read_text().strip()}")
        expect(page.get_by_role("row").last).to_contain_text("Acknowledged by night-shift")
        expect(page.get_by_role("row").last).to_contain_text(NOTE)

        # While it is being tested, nothing says that all is well.
        rule = "holds after 60 min under traffic with no link down and no warning: 60 min to go"
        assert rule in run("repaired", number, "-m", "reseated")
        assert f"Testing #{number}, gpu01:mlx5_0. The repair holds after" in run("status")
        for address in (f"/incident/{number}", "/link/gpu01:mlx5_0", "/incidents", "/"):
            visit(page, address)
            expect(main).to_contain_text(re.compile(r"no warning: \d+ min to go"))
            assert not re.search(
                "Resolved\n.*ago|No open incident|Nothing needs", main.inner_text()
            )
            assert page.get_by_role("button", name="Mark repaired").count() == 0
        expect(main).to_contain_text("1 repair is being tested")

        daemon.until(lambda: incident()["repair"]["seconds_left"] < 3599.5, "the test to run")
        adapters.bounce(0)
        daemon.until(lambda: incident()["repair"]["state"] == "failed", "the repair to fail")
        text = run("status")
        assert "went down once since it was repaired, and 2 times before" in text
        assert "The last repair did not hold" in text
        visit(page, f"/incident/{number}")
        expect(main).to_contain_text("The repair did not hold")

        (tmp_path / "fabwatch.toml").write_text(config.replace('"1h"', '"1s"'))
        daemon.process.send_signal(signal.SIGHUP)
        daemon.until(lambda: "Reloaded the config" in daemon.log, "a shorter test")
        page.get_by_role("button", name="Mark repaired").click()
        page.get_by_label("Comment").fill("new cable")
        page.keyboard.press("Enter")
        expect(page.locator(".heading")).to_contain_text("Repair held")
        rows = page.get_by_role("region", name="Timeline").get_by_role("listitem")
        story = "Began.*Raised.*Marked repaired.*repair failed.*Reopened.*new cable.*repair held"
        assert re.search(story, " ".join(rows.all_text_contents()))
        times = rows.locator("time").evaluate_all("all => all.map(x => Date.parse(x.dateTime))")
        assert times == sorted(times)
        assert re.search(rf"{number}  repair held +warning +flap", run("incidents", "new", "cable"))
        assert run("incidents", "--kind", "optics") == "No incident matches.\n"

        visit(page, "/")
        expect(main).to_contain_text("Nothing needs fixing")
        page.get_by_role("link", name="All incidents").click()
        page.get_by_label("Kind").select_option("optics")
        page.get_by_role("button", name="Filter").click()
        expect(main).to_contain_text("No incident matches")
        page.go_back()
        expect(page.get_by_role("row").last).to_contain_text("Repair held")
        expect(page.get_by_label("Kind")).to_have_value("")
        assert page.locator("main img").count() == 0
        page.close()
