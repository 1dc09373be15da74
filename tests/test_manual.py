"""The manual: its links lead somewhere, and its reference says what the code does."""

import re
from collections import Counter
from functools import cache
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

from tests.tools import config_reference

ROOT = Path(__file__).resolve().parents[1]
README = ROOT / "README.md"
PAGES = [README, ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]


@cache
def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def links(page):
    """The file and the anchor of each relative link or image."""
    for token in (child for block in tokens(page) for child in block.children or ()):
        address = token.attrs.get("href") or token.attrs.get("src")
        if address and not (parts := urlsplit(address)).scheme:
            target = (page.parent / unquote(parts.path)).resolve() if parts.path else page
            yield target, unquote(parts.fragment)


def anchors(page):
    """As GitHub makes them: a heading that repeats is numbered."""
    headings = (
        tokens(page)[at + 1] for at, x in enumerate(tokens(page)) if x.type == "heading_open"
    )
    texts = ("".join(child.content for child in each.children) for each in headings)
    uses = Counter(re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in texts)
    return {f"{name}-{n}" if n else name for name, count in uses.items() for n in range(count)}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_and_anchor_resolves(page):
    broken = [
        f"{target}#{anchor}"
        for target, anchor in links(page)
        if not (target.is_relative_to(ROOT) and target.exists())
        or (anchor and anchor not in anchors(target))
    ]
    assert not broken


def test_every_page_is_reachable_from_the_readme():
    reached, waiting = set(), [README]
    while waiting:
        reached.add(page := waiting.pop())
        waiting += {target for target, _ in links(page) if target in PAGES} - reached
    assert reached == set(PAGES)


def test_the_config_reference_is_up_to_date():
    page = config_reference.PAGE.read_text()
    assert config_reference.updated(page) == page, "run python -m tests.tools.config_reference"
