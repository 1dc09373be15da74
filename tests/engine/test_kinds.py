"""Every kind of incident has a complete row in the table, and an entry in the runbook."""

from pathlib import Path

import pytest

from fabwatch.model.kinds import Kind

RUNBOOK = Path(__file__).parents[2] / "docs/runbook.md"


@pytest.mark.parametrize("kind", Kind)
def test_a_kind_has_a_label_and_a_runbook_entry(kind):
    assert kind.traits.label
    assert f"### {kind}" in RUNBOOK.read_text().splitlines()


@pytest.mark.parametrize("kind", [kind for kind in Kind if kind.traits.physical])
def test_a_physical_kind_is_hardware_that_can_be_grouped(kind):
    assert kind.traits.hardware
    assert kind.traits.group_symptom


def test_precedence_follows_the_order_of_the_table():
    assert [kind.precedence for kind in Kind] == list(range(len(Kind)))
