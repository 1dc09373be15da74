import asyncio
import threading

from fabwatch.store import database
from fabwatch.store.database import Database


async def test_no_one_commits_half_of_another_s_transaction(tmp_path):
    store = Database(tmp_path)
    async with store.transaction():
        store.write("totals", {"at": 1}, {"json": "first"})
        other = asyncio.create_task(store.commit())
        for _ in range(5):
            await asyncio.sleep(0)
        assert store.rows("SELECT json FROM totals") == []
        store.write("totals", {"at": 2}, {"json": "second"})
    assert store.rows("SELECT json FROM totals") == [("first",), ("second",)]
    await other
    store.close()


async def test_a_row_that_cannot_be_stored_does_not_hold_up_the_others(tmp_path, caplog):
    store = Database(tmp_path)
    store.write("silences", {"id": 2**70}, {"record": "too large an id"})
    store.write("totals", {"at": 1}, {"json": "kept"})
    await store.commit()
    assert store.error is None
    assert store.rows("SELECT json FROM totals") == [("kept",)]
    assert "dropped a row" in caplog.text
    store.close()


async def test_when_too_many_rows_wait_link_events_go_first(tmp_path, monkeypatch):
    store = Database(tmp_path)
    monkeypatch.setattr(database, "_MAX_PENDING", 20)
    store.write("silences", {"id": 1}, {"record": "kept"})
    store.write("outbox", {"receiver": "hook", "place": 1}, {"record": "kept"})
    for at in range(100):
        store.write("link_events", {"link": "link", "at": at}, {"json": ""})
    await store.commit()
    assert store.rows("SELECT record FROM silences UNION ALL SELECT record FROM outbox") == [
        ("kept",),
        ("kept",),
    ]
    assert store.rows("SELECT count(*) <= 20, max(at) FROM link_events") == [(1, 99)]
    store.close()


async def test_a_disk_that_hangs_is_named_and_loses_nothing(tmp_path, monkeypatch):
    store, answers = Database(tmp_path), threading.Event()
    monkeypatch.setattr(database, "_COMMIT_TIMEOUT", 0.01)
    store._thread.submit(answers.wait)
    store.write("totals", {"at": 1}, {"json": "kept"})
    await store.commit()
    answers.set()
    assert store.error.endswith("the disk does not answer")
    monkeypatch.undo()
    await store.commit()
    assert store.error is None
    assert store.rows("SELECT json FROM totals") == [("kept",)]
    store.close()
