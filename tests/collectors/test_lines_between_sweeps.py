"""Logs that are read between sweeps, to find the suspect links."""

import asyncio
import time

import pytest

from fabwatch.config.schema import Config
from fabwatch.daemon.sources import Sources
from tests.support.logs import GPU_LOST, append, syslog


@pytest.mark.parametrize(
    ("keys", "reads_suspects", "early"),
    [
        pytest.param({}, True, 1, id="the system's log"),
        pytest.param({"job_output": True}, True, 0, id="a job's output"),
        pytest.param({}, False, 0, id="no collector reads suspects"),
    ],
)
async def test_the_next_sweep_gives_each_line_once_and_in_order(
    tmp_path, keys, reads_suspects, early
):
    (log := tmp_path / "kern.log").touch()
    config = Config.model_validate({"collector": [{"type": "log", "path": log} | keys]})
    sources = Sources(config, time.time, tuple)
    sources.collectors[0].reads_suspects = reads_suspects
    try:
        await sources.sweep(None)
        append(log, syslog(GPU_LOST))
        assert len(await sources.read_lines(asyncio.get_running_loop().time() + 60)) == early
        append(log, syslog(GPU_LOST.replace("pid=1", "pid=2")))
        lines = [line for batch in (await sources.sweep(None))[0] for line in batch.lines]
        assert ["pid=2" in line.text for line in lines] == [False, True]
        assert not any(batch.lines for batch in (await sources.sweep(None))[0])
    finally:
        await sources.stop()
