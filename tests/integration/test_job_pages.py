"""What the job pages and `fabwatch job` show of a verdict."""

import pytest

from tests.support.browser import chromium, tab
from tests.support.processes import fabwatch
from tests.support.rig import START, Rig, job
from tests.support.stage import Stage


def test_a_job_that_was_not_seen_has_dashes_and_not_zeros(tmp_path):
    expect = pytest.importorskip("playwright.sync_api").expect
    jobs = job("seen", ("h1", "h2"), start=START), job("unseen", ("h3", "ghost"), start=START)
    snapshot, dash = Rig(jobs=jobs).step(3).snapshot, "\N{EN DASH}"
    with Stage(tmp_path, snapshot) as stage, chromium() as browser, tab(browser) as page:
        page.goto(f"{stage.url}/#/jobs")
        seen, unseen = (page.locator("tbody tr").nth(row).locator("td") for row in (0, 1))
        for column, zero in ((4, "0%"), (5, "0")):
            expect(seen.nth(column)).to_have_text(zero)
            expect(unseen.nth(column)).to_have_text(dash)
        page.get_by_role("link", name="unseen").click()
        expect(page.locator(".figures")).to_contain_text(f"lost now{dash}Lost so far{dash}Size")
        page.close()


def test_job_lists_real_bounces_first_and_a_spine_once(tmp_path):
    rig = Rig(hosts=32, rails=1, pods=32, interval=10)
    rig.jobs = (job("7", tuple(f"h{host + 1}" for host in range(32))),)
    rig.step(3)
    for host in range(8):
        rig.bounce(f"h{host + 1}:mlx5_0")
        rig.step(8)
    rig.power_off("s1")
    with Stage(tmp_path, rig.step(9).snapshot) as stage:
        text = fabwatch("job", "7", "--url", stage.url).stdout
    events = [line for line in text.splitlines() if "UTC  " in line]
    assert ["bounce: h" in line for line in events[:9]] == [True] * 8 + [False]
    (spine,) = (line for line in events if "s1" in line)
    assert "s1 lost 32 of its 32 links" in spine
