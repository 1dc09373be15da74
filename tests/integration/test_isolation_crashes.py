"""The daemon is killed in the middle of actions on a simulated fabric."""

import random
import sqlite3
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from itertools import product
from pathlib import Path

from fabwatch.cli.client import Client
from fabwatch.model.actions import Action, ActionState
from fabwatch.model.state_codec import decode
from fabwatch.util.errors import FabwatchError
from tests.support.lives import KILLS, Lives
from tests.support.processes import PATIENCE, is_running, need, until

ROUNDS, VERBS = KILLS // 10, ("isolate", "restore")
CONFIG = """interval = "0.3s"
[[collector]]
type = "infiniband"
forwarding_tables = false
[[actuator]]
type = "infiniband"
[actions]
max_per_hour = 100
"""
POINTS = BEFORE_INTENT, BEFORE_WRITE, IN_WRITE, BEFORE_RECORD, ANY_TIME = (
    "before the intent",
    "between intent and write",
    "during the write",
    "between write and record",
    "any time",
)
# While the file `hold` exists, each of the actuator's commands waits for its own file to go.
WRAPPER = """#!/bin/sh
case "$0 $*" in *ibportstate*|*"300 --Direct"*)
    [ -e {gate}/hold.{name} ] && : > {gate}/$$.{name}
    while [ -e {gate}/hold.{name} ] && [ -e {gate}/$$.{name} ]; do sleep 0.01; done
esac
exec {real} "$@"
"""
TOOLS = "smpquery", "ibportstate"


class Victim(Lives):
    def __init__(self, lab, folder):
        super().__init__(folder, CONFIG)
        self.lab, self.gate, self._state = lab, folder / "gate", folder / "state"
        env = lab.env()
        self.gate.mkdir()
        for name in TOOLS:
            real = need(name, "infiniband-diags")
            (folder / name).write_text(WRAPPER.format(gate=self.gate, name=name, real=real))
            (folder / name).chmod(0o755)
        self._env = env | {"PATH": f"{folder}:{env['PATH']}"}

    def start(self):
        self.lab.reap()
        super().start(cwd=self.lab.directory, env=self._env)
        until(self.ready, "the first sweep")
        self._client = Client(self.url, token_file=self._state / "token")

    def ask(self, verb, dry_run=False):
        body = {"verb": verb, "target": "leaf01:35", "force": True, "dry_run": dry_run}
        return self._client.send("POST", "actions", body, "guards")

    def next_verb(self):
        """Return the verb that would change the port, once the guards allow it."""
        verb = "restore" if self.lab.disabled() else "isolate"
        until(lambda: self.ask(verb, True)["ok"], verb, lambda: self.ask(verb, True)["error"])
        return verb

    def switch(self):
        """Let one action run to its end. Its length says over what time to spread kills."""
        verb, began = self.next_verb(), time.monotonic()
        assert self.ask(verb)["ok"]
        self.action_seconds = time.monotonic() - began
        self.lab.settle()

    def stored(self):
        with closing(sqlite3.connect(f"file:{self._state}/fabwatch.db?mode=ro", uri=True)) as db:
            return [decode(Action, x) for (x,) in db.execute("SELECT record FROM actions")]

    def held(self):
        """The ports that the database shows as pending or done, and not ended."""
        return {(x.ports[0].node, x.ports[0].number) for x in self.stored() if x.in_effect}

    def is_pending(self):
        return any(x.state is ActionState.PENDING for x in self.stored())

    def agrees(self):
        return not self.is_pending() and self.held() == self.lab.disabled()

    def point(self, disabled_before, is_writing):
        """Say how far the action has come, from the database and the device."""
        is_written = self.lab.disabled() != disabled_before
        if not self.is_pending():
            return "after the record" if is_written else BEFORE_INTENT
        return BEFORE_RECORD if is_written else IN_WRITE if is_writing else BEFORE_WRITE

    def run_to(self, point, skip, disabled_before, answer):
        """Let the actuator's commands through, up to one that comes at this point."""
        deadline = time.monotonic() + PATIENCE
        while not answer.done():
            assert time.monotonic() < deadline
            for waiting in self.gate.glob("[0-9]*"):
                is_write = waiting.suffix == ".ibportstate"
                if self.point(disabled_before, is_write) == point:
                    if is_write or not skip:
                        return
                    skip -= 1
                waiting.unlink()
            time.sleep(0.005)

    def writers(self):
        """The ibportstate commands that the daemon has started."""
        found = []
        for children in Path(f"/proc/{self.process.pid}/task").glob("*/children"):
            with suppress(OSError):
                pids = children.read_text().split()
                found += [
                    x for x in pids if "ibportstate" in Path(f"/proc/{x}/cmdline").read_text()
                ]
        return found

    def let_go(self, name, orphans=()):
        for each in self.gate.glob(f"*.{name}"):
            each.unlink()
        until(lambda: not any(map(is_running, orphans)), "the orphaned write to land")


def test_kills_leave_no_port_down_that_the_record_does_not_show(lab, tmp_path):
    draw, victim, counts = random.Random(17), Victim(lab, tmp_path), Counter()
    plan = draw.sample(list(product(VERBS, POINTS, range(ROUNDS))), KILLS)
    victim.start()
    try:
        victim.switch()
        with ThreadPoolExecutor() as pool:
            for verb, point, turn in plan:
                kill_once(victim, pool, draw, counts, verb, point, turn)
    finally:
        victim.kill()
        for name in TOOLS:
            victim.let_go(name)
    print(*(f"{count:3} {' '.join(key)}" for key, count in sorted(counts.items())), sep="\n")
    for verb in VERBS:
        assert all(counts[verb, point] >= ROUNDS - 1 for point in POINTS[:4])
        assert counts[verb, "landed after the restart"]


def kill_once(victim, pool, draw, counts, verb, point, turn):
    lab, skip, share = victim.lab, draw.randrange(3), (turn + draw.random()) / ROUNDS
    if bool(lab.disabled()) != (verb == "restore"):
        victim.switch()
    assert victim.next_verb() == verb
    before = lab.disabled()
    for name in TOOLS if point != ANY_TIME else ():
        (victim.gate / f"hold.{name}").touch()
    answer = pool.submit(victim.ask, verb)
    if point == ANY_TIME:
        time.sleep(share * victim.action_seconds)
    else:
        victim.run_to(point, skip, before, answer)
    orphans = victim.writers()
    victim.kill()
    with suppress(FabwatchError):
        answer.result()
    assert lab.disabled() <= victim.held()
    counts[verb, victim.point(before, bool(orphans))] += 1

    victim.let_go("smpquery")
    is_late = point == IN_WRITE and turn % 2 == 0
    if not is_late:
        victim.let_go("ibportstate", orphans)
        assert lab.disabled() <= victim.held()
        lab.settle()
    victim.start()
    until(victim.agrees, "the record to agree with the device", victim.stored)
    if is_late:  # The new daemon has found that nothing changed, and now it does.
        assert lab.disabled() == before
        victim.let_go("ibportstate", orphans)
        assert lab.disabled() != before
        until(victim.agrees, "the record to show the late write", victim.stored)
        counts[verb, "landed after the restart"] += 1
        lab.settle()
