"""The time from a fault on the lab to its webhook, with the real daemon at the default interval.

Three daemons watch one lab: one as it comes, one that also follows opensm's log, and one that reads
no suspects. Faults are spread evenly over the interval, since their place in it decides the wait.
"""

import json
import statistics
import time
import urllib.request
from contextlib import ExitStack

from tests.benchmarks.speed.measuring import Result
from tests.iblab import Lab, Topology
from tests.support.processes import Daemon, Webhook, until

_INTERVAL = 10
_LINKS = 4  # For each case.
_STAGGER = 2.5 + 1 / _LINKS  # Seconds between faults, which spreads them over a second too.
_CONFIG = """state_dir = "{folder}/state"
notify = [{{type = "webhook", url = "{url}"}}]
rules.repair.settle = "1s"
collector = [{{type = "infiniband"}}, {more}]
"""


class _Watcher(ExitStack):
    """A daemon and its webhook."""

    def __init__(self, lab, folder, keys="", more=""):
        super().__init__()
        folder.mkdir()
        self._folder, self.hook = folder, self.enter_context(Webhook())
        config = keys + _CONFIG.format(folder=folder, url=self.hook.url, more=more)
        self.daemon = self.enter_context(
            Daemon(folder, config=config, env=lab.env(), cwd=lab.directory)
        )

    def incident(self, end):
        return next((x for x in self.daemon.api("incidents") if _is_on(x, end)), None)

    def mark_repaired(self, end):
        token = (self._folder / "state/token").read_text().strip()
        headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
        url = f"{self.daemon.url}/api/v1/incidents/{self.incident(end)['id']}/repaired"
        with urllib.request.urlopen(urllib.request.Request(url, b"{}", headers)) as answer:
            json.load(answer)

    def wait(self, end, since):
        """Return the seconds from `since` to the link's next page."""

        def times():
            pages = zip(self.hook.times, self.hook.bodies, strict=False)
            opened = (x for x in pages if x[1]["event"] in ("opened", "escalated"))
            return [at for at, body in opened if at > since and _is_on(body["incident"], end)]

        return until(times, f"a page for {end}")[0] - since


def _is_on(incident, end):
    return any((x["node"], x["port"]) == (end[0], str(end[1])) for x in incident["ports"])


def _bounce(lab, ends, times=1):
    """Bounce each link in turn, and return when its last down began."""
    began, downs = time.monotonic(), {}
    for turn, end in enumerate(ends):
        time.sleep(max(began + turn * _STAGGER - time.monotonic(), 0))
        for _ in range(times):
            downs[end] = time.monotonic()
            lab.link_down(*end)
            lab.link_up(*end)
    return downs


def measure(folder):
    # Each link has a leaf and a host of its own. The daemons are on the first host.
    topology = Topology(leaves=_LINKS, spines=2, hosts=2 * _LINKS + 1, hcas=_LINKS)
    healthy, suspect = (
        [(f"leaf{rail + 1:02}", first + rail) for rail in range(_LINKS)]
        for first in (2, _LINKS + 2)
    )
    with Lab.start(topology) as lab, ExitStack() as stack:
        log = f'{{type = "log", path = "{lab.directory}/opensm.log", lookback = 0}}'
        plain, logged, slow = [
            stack.enter_context(_Watcher(lab, folder / name, *keys))
            for name, *keys in (("plain",), ("logged", "", log), ("slow", "suspect_interval = 0\n"))
        ]

        def compare(work, watcher, downs, limit):
            quick, before = ([x.wait(*each) for each in downs.items()] for x in (watcher, slow))
            mean, usual = statistics.fmean(quick), statistics.fmean(before)
            measured = f"{mean:.1f} s, at worst {max(quick):.1f} ({usual:.1f} s with sweeps alone)"
            return Result(
                f"From a fault to its webhook: {work}",
                measured,
                f"at most {limit} s",
                mean <= limit,
            )

        downs = _bounce(lab, healthy, times=2)
        for end in suspect:  # Once is only `info`.
            _bounce(lab, [end])
        yield compare("a healthy link flaps", plain, downs, _INTERVAL)
        yield compare("the same, with opensm's log", logged, downs, 2)
        for watcher in (plain, slow):
            for end in healthy:
                watcher.mark_repaired(end)
        settled = time.monotonic() + 2 * _INTERVAL
        for watcher in (plain, slow):
            until(lambda: all(map(watcher.incident, suspect)), "the bounces")  # noqa: B023
        yield compare("a link with an incident bounces", plain, _bounce(lab, suspect), 2)
        time.sleep(max(settled + _INTERVAL - time.monotonic(), 0))
        yield compare("a repair on test fails", plain, _bounce(lab, healthy), 2)
