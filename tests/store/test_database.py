import asyncio
import errno
import threading
from concurrent.futures import ThreadPoolExecutor

from fabwatch.model.controls import Command, Remark
from fabwatch.store import database
from fabwatch.store.database import Database
from tests.support.monitoring import Driven, until
from tests.support.processes import PATIENCE
from tests.support.receivers import Service
from tests.support.rig import Rig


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


async def test_an_append_whose_commit_timed_out_is_stored_once(tmp_path, monkeypatch):
    store, answers = Database(tmp_path), threading.Event()
    write = store._write

    def hanging(*statements):
        write(*statements)
        answers.wait()

    monkeypatch.setattr(database, "_COMMIT_TIMEOUT", 0.05)
    monkeypatch.setattr(store, "_write", hanging)
    store.write("events", {}, {"at": 1})
    await store.commit()
    answers.set()
    assert store.error
    monkeypatch.undo()
    store.write("events", {}, {"at": 2})
    await store.commit()
    assert store.rows("SELECT at FROM events") == [(1,), (2,)]
    store.close()


async def test_a_database_that_is_deleted_while_in_use_is_reported(tmp_path):
    store = Database(tmp_path)
    (tmp_path / "fabwatch.db").unlink()
    store.write("totals", {"at": 1}, {})
    await store.commit()
    assert store.error.endswith("fabwatch.db: No such file or directory")
    store.close()


async def test_a_file_system_with_no_mmap_gets_a_rollback_journal(tmp_path, monkeypatch, caplog):
    def refuse(*arguments):
        raise OSError(errno.ENODEV, "No such device")

    monkeypatch.setattr(database.mmap, "mmap", refuse)
    store = Database(tmp_path)
    store.write("totals", {"at": 1}, {})
    await store.commit()
    assert store.rows("SELECT at FROM totals") == [(1,)]
    assert [path.name for path in tmp_path.iterdir()] == ["fabwatch.db"]
    assert "a slow query can delay an alert" in caplog.text
    store.close()


def test_a_write_ahead_log_is_set_aside_with_its_database(tmp_path):
    (tmp_path / "fabwatch.db").touch()
    (tmp_path / "fabwatch.db-wal").write_text("commits")
    Database(tmp_path).close()
    (log,) = tmp_path.glob("fabwatch.db.damaged-*-wal")
    assert log.read_text() == "commits"


async def test_slow_queries_delay_no_step_alert_ack_or_receiver(tmp_path, monkeypatch):
    rig, reading, finish, connect = Rig(), threading.Event(), threading.Event(), database._connect

    def hold():
        reading.set()
        finish.wait()

    def connect_with_hold(uri):
        connection = connect(uri)
        connection.create_function("hold", 0, hold)
        return connection

    monkeypatch.setattr(database, "_connect", connect_with_hold)
    loop = asyncio.get_running_loop()
    loop.set_default_executor(ThreadPoolExecutor(1))  # The one query fills asyncio's shared pool.
    with Service() as hook:
        monitor = Driven(rig, tmp_path, [{"type": "webhook", "url": hook.url}])
        await monitor.steps()
        query = loop.run_in_executor(None, monitor._database.rows, "SELECT hold() FROM totals")
        try:
            await until(reading.is_set)
            async with asyncio.timeout(PATIENCE):
                await monitor.reconfigure(monitor.config, monitor._stepper.sources)
                await monitor.dispatcher.start(
                    monitor.config.receivers(), "east", "http://page.example"
                )
                rig.bounce("l0:1", 3)
                await monitor.steps(2)
                await monitor.command(Command("ack", 1, Remark(rig.now)))
                await monitor.delivered()
            assert monitor.storage_error is None
            assert monitor.records.incident(1)["state"] == "acknowledged"
            assert hook.bodies[0]["event"] == "opened"
            assert not query.done()
        finally:
            finish.set()
            await query
            await monitor.close()
