"""Real processes and servers for the tests."""

import itertools
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
import urllib.error
import urllib.request
from contextlib import chdir, suppress
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from multiprocessing import forkserver
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

FABWATCH = [sys.executable, "-m", "fabwatch"]
PATIENCE = 90

_ports = itertools.count(os.getpid())
_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def need(program, package):
    """Return the path of an outside program, or skip the test."""
    if os.environ.get("FABWATCH_SKIP_PROGRAMS"):
        pytest.skip("it needs an outside program")
    found = shutil.which(program, path=f"{os.environ['PATH']}:/usr/sbin")
    return found or pytest.skip(f"{program} is missing: install the package {package}")


def until(condition, what, explain=str):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}\n{explain()}"
        time.sleep(0.05)
    return result


def free_port():
    """Below those that the system gives out, and apart from the other workers'."""
    first = 20_000 + 1000 * (int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % 10)
    while True:
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", first + next(_ports) % 1000))
            return probe.getsockname()[1]


def get(url):
    """The status and the body; status 0 if nothing listens."""
    try:
        with _opener.open(url, timeout=PATIENCE) as reply:
            return reply.status, reply.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()
    except OSError:
        return 0, ""


@cache
def _start_fork_server():
    """It finds what to preload only from the checkout's root, and would not say if it failed."""
    forkserver.set_forkserver_preload(["tests.support.preloaded"])
    with chdir(Path(__file__).parents[2]):
        forkserver.ensure_running()


def forked(*arguments, cwd=None, env=None, outputs=()):
    """The real command in a process of its own, which is spared two seconds of imports."""
    from tests.support.preloaded import Command

    _start_fork_server()
    process = Command(
        list(map(str, arguments)), dict(env or os.environ), cwd or Path.cwd(), outputs
    )
    process.start()
    return process


def fabwatch(*arguments, cwd=None, env=None, **options):
    argv = [*FABWATCH, *map(str, arguments)]
    if options or "LD_PRELOAD" in (env or ()):
        options |= {"capture_output": True, "text": True, "timeout": PATIENCE}
        return subprocess.run(argv, cwd=cwd, env=env, **options)
    with tempfile.TemporaryDirectory() as folder:
        outputs = Path(folder, "out"), Path(folder, "err")
        process = forked(*arguments, cwd=cwd, env=env, outputs=outputs)
        process.join(PATIENCE)
        process.kill()
        return subprocess.CompletedProcess(argv, process.exitcode, *map(Path.read_text, outputs))


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def samples_of(text, name):
    families = text_string_to_metric_families(text)
    return [each for family in families for each in family.samples if each.name == name]


class Daemon:
    """`fabwatch run` or `demo`, by default on a port of the system's choosing.

    One whose config names its collectors is forked, unless a `program` is given. The rest start as
    a user's would, so `LD_PRELOAD` can show them a simulated adapter to find.
    """

    def __init__(self, folder, *arguments, config=None, program=None, cwd=None, env=None, port=0):
        argv = [*(arguments or ["run"]), "--listen", f"127.0.0.1:{port}"]
        if config is not None:
            (folder / "fabwatch.toml").write_text(config)
            argv += ["--config", str(folder / "fabwatch.toml")]
        self._log, where = folder / "fabwatch.log", {"cwd": cwd or folder, "env": env}
        with self._log.open("w") as log:
            if program or "[[collector]]" not in (config or ""):
                argv = [*(program or FABWATCH), *argv]
                self.process = subprocess.Popen(argv, stdout=log, stderr=log, **where)
            else:
                self.process = forked(*argv, outputs=[self._log] * 2, **where)

    def __enter__(self):
        try:
            self.url = self.address()
            self.until(lambda: get(f"{self.url}/readyz")[0] == 200, "the first sweep")
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *failure):
        self.stop()
        assert "Traceback" not in self.log, self.log

    @property
    def log(self):
        return self._log.read_text()

    def address(self):
        return self.until(lambda: re.search(r"https?://[\d.:]+", self.log), "an address")[0]

    def until(self, condition, what):
        def check():
            assert self.process.poll() is None, f"the daemon ended\n{self.log}"
            return condition()

        return until(check, what, lambda: self.log)

    def stop(self, seconds=PATIENCE):
        self.process.terminate()
        try:
            return self.process.wait(seconds)
        finally:
            self.process.kill()

    def api(self, name, query=""):
        return json.loads(get(f"{self.url}/api/v1/{name}?{query}")[1])[name]

    def metrics(self):
        return get(f"{self.url}/metrics")[1]

    def sweeps(self, count=1):
        """Wait until this many whole sweeps have begun and ended."""

        def done():
            return float(
                re.search(r"^fabwatch_source_sweeps_total\S* (\S+)", self.metrics(), re.M)[1]
            )

        target = done() + count + 1
        self.until(lambda: done() >= target, "more sweeps")

    def children(self):
        lists = Path(f"/proc/{self.process.pid}/task").glob("*/children")
        return [int(pid) for each in lists for pid in _text(each).split()]

    def worker(self):
        """The child that sends datagrams."""
        (pid,) = (x for x in self.children() if "worker" in _text(Path(f"/proc/{x}/cmdline")))
        return pid


def _text(path):
    try:
        return path.read_text()
    except OSError:  # The thread has ended.
        return ""


class Webhook(ThreadingHTTPServer):
    """Records what it accepts. `replies` are the (status, headers) to answer with first."""

    def __init__(self, replies=()):
        self.bodies, self.replies, self.attempts = [], list(replies), 0
        self.times = []  # When each body came, by the monotonic clock.
        super().__init__(("127.0.0.1", 0), _Hook)
        self.url = f"http://127.0.0.1:{self.server_port}/secret-path"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *failure):
        self.shutdown()
        self.server_close()


class _Hook(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.attempts += 1
        status, headers = self.server.replies.pop(0) if self.server.replies else (200, {})
        if status == 200:
            self.server.times.append(time.monotonic())
            self.server.bodies.append(body)
        self.send_response(status)
        for name, value in {**headers, "Content-Length": "0"}.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *arguments):
        pass
