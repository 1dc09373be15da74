"""The daemon is killed, or its disk fills, and it loses nothing that matters."""

import os
import random
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from tests.support.adapters import Adapters, notify
from tests.support.lives import KILLS, Lives
from tests.support.processes import (
    FABWATCH,
    PATIENCE,
    Daemon,
    fabwatch,
    need,
    samples_of,
    until,
)
from tests.support.receivers import Service

PORTS = 60


def test_kills_lose_no_incident_no_alert_and_no_bounce(tmp_path):
    draw, adapters, narrow, seen = random.Random(6), Adapters(tmp_path, PORTS), set(), {}
    unused = draw.sample(range(PORTS), PORTS)
    flapping = [unused.pop() for _ in range(12)]

    def a_fault():
        if draw.random() < 0.15 and unused:
            narrow.add(device := unused.pop())
            adapters.train(device, 2)
        else:
            adapters.bounce(draw.choice(flapping))

    with Service() as hook:
        # Links that fail together are one incident, and these faults are meant to be many.
        apart = "[rules.shared]\nlinks = 1000\n[rules.flap]\nsettle = 0\n"
        lives = Lives(tmp_path, adapters.config(notify(hook) + apart))
        lives.start()
        until(lives.ready, "the first sweep")
        try:
            for _ in range(KILLS):
                if draw.random() < 0.8:  # The others die as they start.
                    until(lives.ready, "a sweep")
                    a_fault()
                    seen |= {each["id"]: each["key"] for each in lives.incidents()}
                hook.outage = draw.choice([None, None, 500])
                time.sleep(draw.uniform(0, 0.25))  # The moment of death is what is random.
                lives.kill()
                a_fault()
                lives.start()
            hook.outage = None
            expected = {f"mlx5_{x}": "degraded" for x in narrow}
            expected |= {f"mlx5_{x}": n for x, n in enumerate(adapters.downs) if n}
            warned = {port for port, what in expected.items() if what != 1}

            def found():
                return {
                    x["ports"][0]["port"]: x["findings"][0]["evidence"].get("downs", x["kind"])
                    for x in lives.incidents()
                }

            def opened():
                events = {x["event_id"]: x for x in hook.bodies if x["event"] == "opened"}
                return Counter(x["incident"]["ports"][0]["port"] for x in events.values())

            until(lives.ready, "the last life")
            until(
                lambda: found() == expected,
                "every fault",
                lambda: found().items() ^ expected.items(),
            )
            until(lambda: opened().keys() == warned, "every alert")
            final = {each["id"]: each["key"] for each in lives.incidents()}
        finally:
            lives.kill()
    assert len(warned) > 0.3 * KILLS
    assert len(final) == len(expected), "one incident for each fault"
    assert seen.items() <= final.items()
    assert set(opened().values()) == {1}
    assert {body["event"] for body in hook.bodies} == {"opened"}


FAULTY = """
import os
from fabwatch.daemon import app as daemon
from fabwatch.ml import outliers
from fabwatch.daemon import sources

def fault(real, name):
    def call(*arguments):
        if os.path.exists(name):
            raise ZeroDivisionError(name)
        return real(*arguments)
    return call

sources.Sources.sweep = fault(sources.Sources.sweep, "sweep")
daemon.Config.receivers = fault(daemon.Config.receivers, "reload")
outliers._find_outliers = fault(outliers._find_outliers, "watch")
import fabwatch.__main__
"""


def test_exceptions_in_a_sweep_a_reload_and_the_watch_list_do_not_end_it(tmp_path):
    adapters = Adapters(tmp_path, 4)
    (tmp_path / "watch").touch()
    daemon = Daemon(tmp_path, config=adapters.config(), program=[sys.executable, "-c", FAULTY])

    def failing(part):
        return any(part in each["summary"] for each in daemon.api("incidents"))

    try:
        daemon.__enter__()
        daemon.until(lambda: failing("the watch list"), "the watch list's failure")
        (tmp_path / "reload").touch()
        daemon.process.send_signal(signal.SIGHUP)
        daemon.until(lambda: "reloading the config failed" in daemon.log, "the reload")
        (tmp_path / "sweep").touch()
        daemon.until(lambda: failing("gathering the sources"), "the sweep's failure")
        adapters.bounce(0, 3)
        (tmp_path / "sweep").unlink()
        daemon.until(lambda: failing("mlx5_0"), "the flap")
    finally:
        assert daemon.stop() == 0
    assert daemon.log.count("Traceback") == 3


STOPPED_AS_A_SWEEP_IS_DUE = """
import asyncio, os, signal, time
from fabwatch.util import heap

def stop():
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(1.1)  # As on a busy host, the signal and the timer are then seen together.

def once(self):
    heap.FullCollections.between_steps = lambda self: None
    asyncio.get_running_loop().call_soon(stop)

heap.FullCollections.between_steps = once
import fabwatch.__main__
"""


def test_a_sigterm_that_comes_as_a_sweep_is_due_stops_it(tmp_path):
    config = tmp_path / "fabwatch.toml"
    config.write_text('interval = "1s"\nstate_dir = "state"\n[[collector]]\ntype = "emulator"\n')
    program = [sys.executable, "-c", STOPPED_AS_A_SWEEP_IS_DUE]
    command = [*program, "run", "--config", config, "--listen", "127.0.0.1:0"]
    subprocess.run(command, check=True, timeout=PATIENCE)


def top_up(ballast):
    with suppress(OSError), ballast.open("ab", buffering=0) as file:
        while True:
            file.write(bytes(1 << 16))


@contextmanager
def paused(process):
    process.send_signal(signal.SIGSTOP)
    os.waitpid(process.pid, os.WUNTRACED)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)


@pytest.mark.parametrize("full_from_the_start", [False, True])
def test_with_its_disk_full_it_goes_on_and_says_so(tmp_path, full_from_the_start):
    adapters, disk = Adapters(tmp_path, 4), tmp_path / "disk"
    disk.mkdir()
    fill = f"cat /dev/zero >{disk}/ballast 2>/dev/null;" * full_from_the_start
    script = f'mount -t tmpfs -o size=1m tmpfs {disk} || exit; {fill} exec "$@"'
    program = [need("unshare", "util-linux"), "-r", "-m", "sh", "-c", script, "sh", *FABWATCH]
    with Service() as hook:
        config = adapters.config(notify(hook), state_dir=disk / "state")
        with Daemon(tmp_path, config=config, program=program) as daemon:
            inside = Path(f"/proc/{daemon.process.pid}/root{disk}")
            top_up(inside / "ballast")
            adapters.bounce(0, 2)

            def kinds():
                top_up(inside / "ballast")  # A file that was being replaced gives its room back.
                return sorted(body["incident"]["kind"] for body in hook.bodies)

            def state_ok():
                return samples_of(daemon.metrics(), "fabwatch_state_ok")[0].value

            daemon.until(lambda: kinds() == ["flap", "source_down"], "both alerts")
            assert state_ok() == 0
            assert len(daemon.api("incidents", "state=all")) == 2
            assert "a restart would lose state" in daemon.log

            def tell(*words):
                token = inside / "state" / "token"
                return fabwatch(*words, "--url", daemon.url, "--token-file", token)

            (flap,) = (str(x["id"]) for x in daemon.api("incidents") if x["kind"] == "flap")
            for said in () if full_from_the_start else (tell("ack", flap), tell("silence", flap)):
                assert said.returncode == 0
                assert "not stored yet" in said.stdout + said.stderr

            (inside / "ballast").unlink()
            daemon.until(state_ok, "writing to resume")
            with paused(daemon.process):  # A copy made during a commit would be torn.
                shutil.copytree(inside / "state", tmp_path / "copy")
        with Daemon(tmp_path, config=adapters.config(state_dir=tmp_path / "copy")) as daemon:
            (flap,) = (each for each in daemon.api("incidents") if each["kind"] == "flap")
            assert flap["state"] == ("open" if full_from_the_start else "acknowledged")
            assert len(daemon.api("silences")) == (0 if full_from_the_start else 1)
