import asyncio
import threading
from types import SimpleNamespace

import pytest

from fabwatch.collectors import commands
from fabwatch.collectors.runner import Runner
from fabwatch.collectors.schedulers import base
from fabwatch.collectors.schedulers.jobs_file import JobsFile, JobsFileSettings
from fabwatch.util.errors import SetupError, SourceError
from fabwatch.util.tasks import DaemonThreadExecutor
from tests.support.processes import is_running, until
from tests.support.stand_ins import eventually


async def tick(runner):
    runner.tick()
    await runner.task


async def test_a_slow_sweep_is_not_lost_and_the_next_is_skipped_not_queued():
    release = asyncio.Event()

    async def read():
        await release.wait()
        return "batch"

    runner = Runner("slow", read, lambda: 5.0, timeout=60)
    for _ in range(3):
        runner.tick()
        await asyncio.sleep(0)
        assert runner.drain() == []
    release.set()
    await runner.task
    assert runner.drain() == ["batch"]
    assert runner.health.sweeps == 1
    assert runner.health.skipped == 2
    assert runner.health.up is True


@pytest.mark.parametrize("error", [SourceError("unplugged"), KeyError("unplugged")])
async def test_a_failing_source_backs_off_and_recovers(error):
    failing = True

    async def read():
        if failing:
            raise error
        return "batch"

    runner = Runner("flaky", read, lambda: 5.0, timeout=60)
    for _ in range(40):
        await tick(runner)
    assert "unplugged" in runner.health.error
    assert 5 < runner.health.failures < 15
    failing = False
    for _ in range(7):
        await tick(runner)
    assert runner.health.up


async def test_a_source_that_hangs_is_failing_long_before_its_timeout():
    release = asyncio.Event()
    runner = Runner("hung", release.wait, lambda: 5.0, timeout=60)
    for _ in range(4):
        runner.tick()
    assert runner.health.state == "starting"
    release.set()
    await runner.task
    assert runner.health.state == "up"
    release.clear()
    await eventually(lambda: runner.tick() or runner.health.state == "failing")
    assert "longer than usual" in runner.health.to_json()["error"]
    release.set()
    await runner.task
    assert runner.health.state == "up"


async def test_a_source_that_hangs_times_out():
    runner = Runner("hung", asyncio.Event().wait, lambda: 5.0, timeout=0.01)
    await tick(runner)
    assert runner.health.error == "no answer in 0.01 s"


async def test_blocked_reads_do_not_pile_up():
    reader, release = DaemonThreadExecutor(), threading.Event()
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(reader.call(release.wait), 0.01)
    with pytest.raises(SourceError, match="still blocked"):
        await reader.call(release.wait)
    release.set()


@pytest.mark.slow
async def test_a_cancelled_command_takes_its_children_with_it(tmp_path):
    marker = tmp_path / "pid"
    script = 'trap "" TERM; sleep 600 & echo $! > "$0"; wait'
    task = asyncio.create_task(commands.run("sh", "-c", script, str(marker), seconds=600))
    text = await asyncio.to_thread(until, lambda: marker.exists() and marker.read_text(), "a child")
    task.cancel()
    await asyncio.wait([task])
    assert until(lambda: not is_running(int(text)), "the child to end")


async def test_a_command_that_overruns_is_an_error():
    with pytest.raises(SourceError, match="did not finish"):
        await commands.run("sleep", "600", seconds=0.01)


def test_a_missing_tool_names_its_package():
    with pytest.raises(SetupError, match="install the some-package package"):
        commands.find_tool("no-such-tool", "some-package")


async def test_a_jobs_file_is_read_again_when_it_changes(tmp_path):
    path = tmp_path / "jobs.csv"
    path.write_text("job,nodes,gpus\na,n1,8\n")
    source = JobsFile(JobsFileSettings(type="file", path=path))
    assert await source.collect() is await source.collect()
    path.write_text("job,nodes,gpus\nlater,n1,8\n")
    assert [job.name for job in (await source.collect()).jobs] == ["later"]


async def test_a_repeated_list_of_jobs_keeps_its_age(tmp_path, monkeypatch):
    clock = SimpleNamespace()
    monkeypatch.setattr(base, "time", clock)
    clock.now, clock.monotonic = 0, lambda: clock.now
    (tmp_path / "jobs.csv").write_text("job,nodes,gpus\na,n1,8\n")
    source = JobsFile(JobsFileSettings(type="file", path=tmp_path / "jobs.csv", every=30))
    for now, age in (0, 0), (20, 20), (30, 0):
        clock.now = now
        await source.collect()
        assert source.age == age
