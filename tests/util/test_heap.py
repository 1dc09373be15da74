"""When the daemon runs a full garbage collection."""

import gc

import pytest

from fabwatch.util import heap


@pytest.mark.parametrize(
    ("is_crowded", "sizes", "collections"),
    [
        pytest.param(False, [100, 100, 100], 3, id="with few incidents, whenever it is due"),
        pytest.param(True, [100, 110, 120], 0, id="with many, not at a steady size"),
        pytest.param(True, [100, 120, 130, 130], 1, id="but once the process has grown"),
    ],
)
def test_full_collections(monkeypatch, is_crowded, sizes, collections):
    collected = []
    monkeypatch.setattr(gc, "set_threshold", lambda *limits: None)
    monkeypatch.setattr(gc, "collect", lambda: collected.append(True))
    monkeypatch.setattr(heap, "_FULL_EVERY", 0)
    full = heap.FullCollections(lambda: is_crowded)
    for size in sizes:
        monkeypatch.setattr(heap, "_resident_pages", lambda size=size: size)
        full.between_steps()
    assert len(collected) == collections
