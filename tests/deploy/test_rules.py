import re

import yaml

from fabwatch.model.kinds import Kind
from tests.support.deployment import ROOT, RULES, output
from tests.support.processes import need

FILES, TESTS = sorted(RULES.glob("*.yml")), sorted(RULES.glob("tests/*.yml"))
ALERTS = {
    rule["alert"]: rule
    for file in FILES
    for group in yaml.safe_load(file.read_text())["groups"]
    for rule in group["rules"]
    if "alert" in rule
}


def test_promtool_passes_the_rules_and_their_tests():
    promtool = need("promtool", "prometheus")
    output(promtool, "check", "rules", "--lint-fatal", *FILES)
    output(promtool, "test", "rules", *TESTS)


def test_every_alert_is_tested_both_firing_and_quiet():
    cases = [case for file in TESTS for case in yaml.safe_load(file.read_text())["tests"]]
    checks = [check for case in cases for check in case.get("alert_rule_test", ())]
    tested = {(check["alertname"], bool(check["exp_alerts"])) for check in checks}
    assert tested == {(name, firing) for name in ALERTS for firing in (True, False)}


def test_every_alert_and_kind_links_to_its_entry_in_the_runbook():
    headings = re.findall(r"^##+ (\w+)$", (ROOT / "docs/runbook.md").read_text(), re.M)
    links = {
        rule["annotations"]["runbook_url"].replace("{{ $labels.kind }}", kind)
        for rule in ALERTS.values()
        for kind in Kind
    }
    assert links <= {f"docs/runbook.md#{heading.lower()}" for heading in headings}
    assert ALERTS.keys() <= set(headings)
