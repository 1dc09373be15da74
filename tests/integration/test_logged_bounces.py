"""A real daemon that reads the lab's counters and the real opensm's log."""

import json
import re
from datetime import datetime

import pytest

from tests.support.logs import GPU_LOST, append, syslog
from tests.support.processes import Daemon, get

CONFIG = """interval = "0.5s"
[[collector]]
type = "infiniband"
[[collector]]
type = "log"
path = "{path}"
"""


def answer(daemon, path):
    return json.loads(get(f"{daemon.url}/api/v1/{path}")[1])


def first_trap(text):
    stamp = re.search(r"^(.{15} \d{6}) .*Received Generic Notice type:1 num:128", text, re.M)[1]
    return datetime.strptime(stamp, "%b %d %H:%M:%S %f").time()


def logged_lines(daemon, incident):
    timeline = answer(daemon, f"incidents/{incident['id']}")["timeline"]
    return [each for each in timeline if each["type"] == "log_line"]


@pytest.mark.parametrize(("node", "port"), [("leaf02", 1), ("leaf02", 35)], ids=["host", "trunk"])
def test_a_bounce_appears_once_with_the_time_in_opensms_log(lab, tmp_path, node, port):
    log = lab.directory / "opensm.log"
    options = {"config": CONFIG.format(path=log), "env": lab.env(), "cwd": lab.directory}
    with Daemon(tmp_path, **options) as daemon:
        daemon.sweeps(2)
        before = len(log.read_text())
        lab.link_down(node, port)
        lab.link_up(node, port)
        link = f"link?name={node}:{port}"
        daemon.until(lambda: answer(daemon, link)["bounces"], "the bounce")
        daemon.sweeps(4)
        (incident,) = daemon.api("incidents", "state=all")
        (bounce,) = answer(daemon, link)["bounces"]
        lines = logged_lines(daemon, incident)

    assert (incident["kind"], incident["severity"], bounce["times"]) == ("flap", "info", 1)
    assert incident["findings"][0]["evidence"]["downs"] == 1
    assert incident["began_at"] == bounce["time"] == lines[0]["time"]
    assert "Link state change" in lines[0]["text"]
    began = datetime.fromisoformat(incident["began_at"]).astimezone().replace(tzinfo=None)
    trap = datetime.combine(began, first_trap(log.read_text()[before:]))
    assert abs((began - trap).total_seconds()) < 0.001


def test_a_crash_repeats_no_line_and_loses_none(tmp_path):
    log = tmp_path / "kern.log"
    log.touch()
    config = f'interval = "0.2s"\n[[collector]]\ntype = "log"\npath = "{log}"\n'

    def lines(daemon):
        return [x for each in daemon.api("incidents") for x in logged_lines(daemon, each)]

    for count in (1, 2, 3):
        append(log, syslog(GPU_LOST.replace("pid=1", f"pid={count}")))
        with Daemon(tmp_path, config=config) as daemon:
            daemon.until(lambda count=count: len(lines(daemon)) >= count, "the line")
            daemon.sweeps(2)
            assert len(lines(daemon)) == count
            assert [x["kind"] for x in daemon.api("incidents")] == ["device_fault"]
            daemon.process.kill()
