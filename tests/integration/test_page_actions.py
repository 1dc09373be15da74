"""Actions and roles on the page, in Chromium."""

import re
from contextlib import contextmanager
from dataclasses import replace

import pytest

from fabwatch.model.action_settings import ActionsSettings
from fabwatch.model.actions import (
    NEVER_TRIPPED,
    Action,
    ActionState,
    ActionVerb,
    Assessment,
    Breaker,
    Guard,
    GuardVerdict,
    Outcome,
    ShellCommand,
)
from fabwatch.model.address import Address
from fabwatch.web.access import Access, AccessSettings
from tests.support.browser import chromium, tab, visit
from tests.support.processes import Daemon
from tests.support.rig import HALF, START, Rig
from tests.support.stage import Stage

expect = pytest.importorskip("playwright.sync_api").expect

MARKUP = "<img src=x>"
PROPOSAL = replace(
    Action(1, ActionVerb.DRAIN, MARKUP, ActionState.PROPOSED, START),
    comment=MARKUP,
    incident=1,
    actuator="slurm",
)
COMMAND = ShellCommand(ActionVerb.DRAIN, MARKUP, f"scontrol  update '{MARKUP}'", "undo it")


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    with tab(browser) as page:
        yield page
        page.errors[:] = [each for each in page.errors if "status of 409" not in each]


def lost_now(page):
    return float(page.locator(".figure .value").first.inner_text().removesuffix("GPUs"))


def test_the_demos_proposal_is_approved_and_the_loss_falls(page, tmp_path):
    with Daemon(tmp_path, "demo", "--speed", "10") as demo:
        token = re.search(r"#token=(\S+)", demo.log)[1]
        target = re.search(r"proposes to isolate (\S+?),", demo.log)[1]
        page.goto(demo.url)
        expect(page.locator("main")).to_contain_text(f"proposes to isolate {target}.")
        before, dialog = lost_now(page), page.get_by_role("dialog")
        page.get_by_role("link", name="Review it").click()
        expect(page.locator("code").first).to_have_text(f"fabwatch isolate {target}")
        page.get_by_role("button", name="Isolate").click()
        page.get_by_label("Token").fill(token)
        page.keyboard.press("Enter")
        expect(dialog.locator("summary")).to_have_text(re.compile(r"All \d+ guards passed"))
        page.get_by_label("Comment").fill(MARKUP)
        page.get_by_label("Your name").fill("night-shift")
        page.keyboard.press("Enter")
        expect(page.locator("main")).to_contain_text("The link is isolated, and waits for a repair")
        timeline = page.get_by_role("region", name="Timeline")
        expect(timeline).to_contain_text(f"Isolated {target} by token:night-shift")
        expect(timeline).to_contain_text(MARKUP)

        visit(page, "/")
        expect(page.get_by_role("row").filter(has_text=target)).to_contain_text("Mitigated")
        demo.until(lambda: lost_now(page) < 0.9 * before, "the loss to fall")

        visit(page, "/actions")
        out = page.get_by_role("region", name="Out of service")
        out.get_by_role("button", name="Restore").click()
        dialog.get_by_role("button", name="Restore").click()
        expect(out).to_contain_text("keeps no link isolated")
        expect(page.get_by_role("region", name="History")).to_contain_text(f"Restored {target}")
        page.get_by_role("button", name="Sign out").click()
        expect(page.locator("#user")).to_be_empty()
        page.close()


class Runner:
    """Answers every request with the verdicts that the test chooses."""

    settings, actuator_names = ActionsSettings(), ("slurm",)

    def __init__(self, stage):
        self.stage, self.refusing, self.requests = stage, (), []

    def page(self, offset, limit):
        actions = list(self.stage.published.snapshot.actions)
        return actions, len(actions)

    async def request(self, request):
        self.requests.append(request)
        verdicts = (GuardVerdict(x, x not in self.refusing, f"{MARKUP} {x}") for x in Guard)
        assessment = Assessment(tuple(verdicts))
        error = "refused" if assessment.refusals(request.force) else None
        return Outcome(PROPOSAL, assessment, request.dry_run, error)

    async def reset_breaker(self, by):
        self.requests.append(by)
        self.stage.published.update(replace(self.stage.published.snapshot, breaker=NEVER_TRIPPED))
        return NEVER_TRIPPED


@contextmanager
def staged(page, folder, role, action=PROPOSAL, **changes):
    """Open an incident with a proposal, as a user whom a proxy has signed in."""
    rig = Rig().step()
    rig.set_link("l0:1", **HALF)
    incidents = (replace(rig.step(5).incident, commands=(COMMAND,)),)
    stage = Stage(folder, replace(rig.snapshot, incidents=incidents, actions=(action,), **changes))
    secret = folder / "secret"
    secret.write_text("the-proxys-secret")
    secret.chmod(0o600)
    proxy = {"addresses": ["127.0.0.1"], "secret_file": secret, "default_role": role}
    stage.access = Access(AccessSettings(proxy=proxy), Address("127.0.0.1", 0), folder)
    stage.actions = Runner(stage)
    page.set_extra_http_headers(
        {"X-Forwarded-User": "night-shift", "X-Fabwatch-Proxy-Secret": "the-proxys-secret"}
    )
    with stage:
        page.goto(f"{stage.url}/#/incident/1")
        expect(page.locator("code")).to_have_text([COMMAND.command, COMMAND.undo])
        yield stage.actions
        assert page.locator("main img, dialog img").count() == 0
        page.close()


@pytest.mark.parametrize(
    ("role", "refusing"), [("operator", [Guard.COST]), ("admin", [Guard.COST, Guard.OWN_PATH])]
)
def test_a_refusal_that_cannot_be_forced_leaves_only_cancel(page, tmp_path, role, refusing):
    with staged(page, tmp_path, role) as runner:
        runner.refusing, dialog = refusing, page.get_by_role("dialog")
        page.get_by_role("button", name="Drain").click()
        expect(dialog.locator(".notice")).to_contain_text([f"{MARKUP} {x}" for x in refusing])
        assert dialog.get_by_role("button").all_inner_texts() == ["Cancel"]
        assert dialog.locator("input").count() == 0
        assert [x.dry_run for x in runner.requests] == [True]


def test_a_guard_that_refuses_only_at_the_confirmation_can_be_forced_by_an_admin(page, tmp_path):
    with staged(page, tmp_path, "admin") as runner:
        dialog = page.get_by_role("dialog")
        page.get_by_role("button", name="Drain").click()
        expect(dialog.locator("label")).to_have_text(["Comment"])  # No name, token or force.
        runner.refusing = [Guard.CAPS]
        page.keyboard.type("bad optic\n")
        expect(dialog.locator(".notice")).to_have_text(f"Caps: {MARKUP} caps")
        page.keyboard.press("Enter")  # It sends nothing until the box is ticked.
        page.get_by_label("Force it anyway").check()
        dialog.get_by_role("button", name="Drain").click()
        expect(page.locator("#toast")).to_have_text(f"Drained {MARKUP}.")
        assert [x[2:] for x in runner.requests] == [
            ("night-shift", None, False, True),
            ("night-shift", "bad optic", False, False),
            ("night-shift", "bad optic", True, False),
        ]


def test_a_viewer_sees_everything_on_a_phone_and_has_no_button_that_writes(page, tmp_path):
    page.set_viewport_size({"width": 360, "height": 740})
    blocked = replace(PROPOSAL, state=ActionState.BLOCKED, problem=f"{MARKUP} is stale")
    with staged(page, tmp_path, "viewer", blocked, breaker=Breaker(MARKUP, START)):
        expect(page.locator("#account")).to_have_text("Signed in as night-shift (viewer).")
        for address in ("/actions", "/incident/1", "/silences", "/node/l0", "/link/l0:1"):
            visit(page, address)
            buttons = set(page.locator("main").get_by_role("button").all_inner_texts())
            assert buttons <= {"Copy", "Safe to unplug?", "Safe to take down?"}, address
            assert page.evaluate("document.documentElement.scrollWidth <= innerWidth"), address
        for address in ("/incident/1", "/actions"):
            visit(page, address)
            assert f"{MARKUP} is stale" in page.inner_text("main")
            assert page.locator("main img").count() == 0


def test_with_no_actuator_there_are_commands_to_copy_and_no_button(page, tmp_path):
    page.context.grant_permissions(["clipboard-read"])
    with staged(page, tmp_path, "admin", replace(PROPOSAL, actuator=None)):
        assert page.get_by_role("button", name="Drain").count() == 0
        page.get_by_role("button", name="Copy").first.click()
        assert page.evaluate("navigator.clipboard.readText()") == COMMAND.command


def test_the_overview_leads_to_a_tripped_breaker_and_its_reset(page, tmp_path):
    with staged(page, tmp_path, "operator", breaker=Breaker("5 links failed", START)) as runner:
        visit(page, "/")
        page.get_by_role("link", name="See why").click()
        expect(page.locator("main")).to_contain_text("5 links failed.")
        page.get_by_role("button", name="Reset the breaker").click()
        page.get_by_role("button", name="Reset", exact=True).click()
        expect(page.locator("main")).not_to_contain_text("5 links failed.")
        assert runner.requests == ["night-shift"]
