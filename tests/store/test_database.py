import asyncio
import threading

from fabwatch.store import database
from fabwatch.store.database import Database


async def test_no_one_commits_half_of_another_s_transaction(tmp_path):
    store = Database(tmp_path)
    async with store.transaction():
        store.put("totals", 1, "first")
        other = asyncio.create_task(store.commit())
        for _ in range(5):
            await asyncio.sleep(0)
        assert store.rows("SELECT json FROM totals") == []
        store.put("totals", 2, "second")
    assert store.rows("SELECT json FROM totals") == [("first",), ("second",)]
    await other
    store.close()


async def test_a_row_that_cannot_be_stored_does_not_hold_up_the_others(tmp_path, caplog):
    store = Database(tmp_path)
    store.put("silences", 2**70, 1, "too large an id")
    store.put("totals", 1, "kept")
    await store.commit()
    assert store.trouble is None
    assert store.rows("SELECT json FROM totals") == [("kept",)]
    assert "dropped a row" in caplog.text
    store.close()


async def test_when_too_many_rows_wait_link_events_go_first(tmp_path, monkeypatch):
    store = Database(tmp_path)
    monkeypatch.setattr(database, "_MAX_WAITING", 20)
    store.put("silences", 1, 1, "kept")
    store.put("outbox", "hook", 1, 1, "kept")
    for at in range(100):
        store.put("link_events", "link", at, "")
    await store.commit()
    assert store.rows("SELECT record FROM silences UNION ALL SELECT record FROM outbox") == [
        ("kept",),
        ("kept",),
    ]
    assert store.rows("SELECT count(*) <= 20, max(at) FROM link_events") == [(1, 99)]
    store.close()


async def test_a_disk_that_hangs_is_named_and_loses_nothing(tmp_path, monkeypatch):
    store, answers = Database(tmp_path), threading.Event()
    monkeypatch.setattr(database, "_PATIENCE", 0.01)
    store._thread.submit(answers.wait)
    store.put("totals", 1, "kept")
    await store.commit()
    answers.set()
    assert store.trouble.endswith("the disk does not answer")
    monkeypatch.undo()
    await store.commit()
    assert store.trouble is None
    assert store.rows("SELECT json FROM totals") == [("kept",)]
    store.close()
