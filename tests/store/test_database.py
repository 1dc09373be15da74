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
    assert (store.trouble, store.rows("SELECT json FROM totals")) == (None, [("kept",)])
    store.close()
