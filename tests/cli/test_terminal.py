"""The commands as a person at a terminal meets them, against one real daemon."""

import csv
import json
import os
import pty
import re
import select
import shlex
import signal
import subprocess
import time

import pytest
from typer.main import get_command
from typer.testing import CliRunner

from fabwatch.cli import status as status_command
from fabwatch.cli.app import build_app
from fabwatch.cli.check import check
from fabwatch.cli.client import Client
from fabwatch.cli.status import status_lines
from fabwatch.report.text import seconds
from fabwatch.util.errors import InputError
from tests.support.pages import Page
from tests.support.processes import FABWATCH, Daemon, free_port, until

COMMANDS = get_command(build_app()).commands
SLOW = 60  # More links than `status` shows.


def run(*arguments):
    result = CliRunner().invoke(build_app(), [*map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


class Terminal:
    """A command on a pseudo-terminal of 80 columns by 24 rows."""

    def __init__(self, *arguments):
        self._master, slave = pty.openpty()
        size = {"TERM": "xterm", "COLUMNS": "80", "LINES": "24"}
        argv, self._raw = [*FABWATCH, *map(str, arguments)], b""
        self.process = subprocess.Popen(argv, stdout=slave, stderr=slave, env=os.environ | size)
        self._slave = slave

    def __enter__(self):
        return self

    def __exit__(self, *failure):
        self.process.kill()
        self.process.wait()
        os.close(self._master)
        os.close(self._slave)

    @property
    def raw(self):
        while select.select([self._master], [], [], 0)[0]:
            self._raw += os.read(self._master, 1 << 16)
        return self._raw.decode(errors="replace")

    def screen(self, is_wanted):
        """The last frame, once it is as wanted."""

        def frame():
            last = re.sub(r"\x1b\[[\d;?]*[a-zA-Z]", "", self.raw.rpartition("\x1b[H")[2])
            return is_wanted(last) and last.replace("\r", "").splitlines()

        return until(frame, "a frame", lambda: self.raw)

    def finish(self):
        until(lambda: self.raw and self.process.poll() is not None, "its end")
        return self.process.returncode


class Lab:
    """A daemon on a fixed port, whose one host has many slow links and a dead receiver."""

    def __init__(self, folder):
        self.folder, self.url = folder, f"http://127.0.0.1:{free_port()}"
        self.writing = "--url", self.url, "--token-file", folder / "state/token"
        for number in range(SLOW):
            port = folder / f"sys/mlx5_{number}/ports/1"
            port.mkdir(parents=True)
            (port / "state").write_text("4: ACTIVE\n")
            (port / "rate").write_text("400 Gb/sec (4X NDR)\n")

    def start(self):
        config = (
            'interval = "1s"\nstate_dir = "state"\n[rules.shared]\nlinks = 100\n'
            '[[collector]]\ntype = "sysfs"\nroot = "sys"\nhost = "gpu01"\n'
            f'[[notify]]\ntype = "webhook"\nurl = "http://127.0.0.1:{free_port()}"\n'
        )
        port = self.url.rpartition(":")[2]  # A restart must keep it.
        self.daemon = Daemon(self.folder, config=config, port=port).__enter__()

    def kill(self):
        self.daemon.process.kill()
        self.daemon.process.wait()


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    lab = Lab(folder := tmp_path_factory.mktemp("lab"))
    lab.start()
    try:
        lab.daemon.sweeps()
        for rate in folder.glob("sys/*/ports/1/rate"):
            rate.write_text("200 Gb/sec (2X NDR)\n")
        lab.daemon.until(lambda: len(lab.daemon.api("incidents")) >= SLOW, "the incidents")
        yield lab
    finally:
        lab.kill()


@pytest.mark.parametrize("name", COMMANDS)
def test_every_help_has_an_example_with_real_options(name, capsys):
    if name == "check":
        with pytest.raises(SystemExit):
            check(["--help"])
    text = capsys.readouterr().out or run(name, "--help")
    example = re.search(rf"Example: .*?(fabwatch\s+{name}\b.*?)(\n\n|\Z)", text, re.S)
    flags = {word for word in shlex.split(example[1]) if word.startswith("--")}
    assert flags <= set(re.findall(r"--[\w-]+", text.replace(example[1], "")))


def test_the_list_of_commands_cuts_no_line_short():
    about, _, commands = run("--help").partition("Commands:")
    assert "Example: fabwatch" in about
    assert len(commands.strip().splitlines()) == len(COMMANDS)
    assert "..." not in commands


@pytest.mark.slow
def test_status_fetches_only_what_it_shows_and_tells_of_a_failing_receiver(lab):
    assert len(status_command._fetch(Client(lab.url), every_incident=False)["incidents"]) == 50
    text = until(lambda: "FAILING" in (x := run("status", "--url", lab.url)) and x, "a failure")
    answer = json.loads(run("status", "--url", lab.url, "--json"))
    total = len(answer["incidents"])
    assert f"{total} unresolved incidents on {SLOW} links" in text
    assert text.count("  Action:") == 50
    assert f"And {total - 50} more" in text
    answer["health"]["trouble"] = "cannot write fabwatch.db: disk is full"
    assert any("NOT SAVED (cannot write" in line.text for line in status_lines(answer))


@pytest.mark.slow
def test_report_in_every_form(lab, tmp_path):
    assert "none of the one before" in run("report", "--url", lab.url)
    files = "--csv", tmp_path / "w.csv", "--html", tmp_path / "r.html"
    answer = json.loads(run("report", "--url", lab.url, "--since", "1h", "--json", *files))
    assert len(answer["work"]) == SLOW
    assert answer["previous"]["modelled"] is None
    with (tmp_path / "w.csv").open(encoding="utf-8-sig") as file:
        assert [row["node"] for row in csv.DictReader(file)] == ["gpu01"] * SLOW
    assert "mlx5_59" in Page((tmp_path / "r.html").read_text()).text


def test_link_in_every_form(lab):
    asked = "link", "gpu01:mlx5_7", "--url", lab.url
    assert "Up at 200 Gb/s on 2 lanes" in run(*asked)
    assert json.loads(run(*asked, "--json"))["incidents"][0]["kind"] == "degraded"
    assert "on 2 of 4 lanes" in Page(run(*asked, "--html", "-")).text


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["report", "--since", "soon"], "--since: expected a time"),
        (["report", "--since", "1d", "--until", "2d"], "before its end"),
        (["report", "--json", "--csv", "-"], "a file of its own"),
        (["report", "--csv", "/"], "cannot write /"),
        (["link", "gpu01:mlx5_7", "--hours", "0"], "hours must be"),
        (["link", "gpu01"], "choose one of"),
        (["link", "1", "--html", "/no/such/folder.html"], "a folder that exists"),
    ],
)
def test_bad_input(lab, arguments, words):
    with pytest.raises(InputError, match=words):
        run(*arguments, "--url", lab.url)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["gpu01", "--for", "5"], "--for: expected a duration"),
        (["--kind", "flop"], "--kind: expected one of .*flap"),
        (["1", "gpu01"], "one incident, or else nodes"),
        (["--end", "1", "--for", "2h"], "no other option"),
        (["-m", "why"], "say what to silence"),
        (["gpu01", "--every", "Tue", "--for", "2h"], "--for does not go with"),
        (["gpu01", "-m", "x" * 2001], "comment: .*at most 2000 characters"),
    ],
)
def test_a_bad_silence(lab, arguments, words):
    with pytest.raises(InputError, match=words):
        run("silence", *arguments, *lab.writing)


def test_a_silence_starts_after_a_duration_and_one_that_is_late_keeps_its_end(lab):
    def times(start):
        asked = "silence", "--kind", "optics", "--start", start, "--for", "1h", "--json"
        answer = json.loads(run(*asked, *lab.writing))
        return seconds(answer["starts_at"]), seconds(answer["ends_at"])

    now = int(time.time())
    late_start, late_end = times(now - 600)
    start, end = times("2h")
    assert now - 1 <= late_start <= start - 7200 <= time.time() + 1
    assert late_end == now + 3000
    assert end - start == pytest.approx(3600)


def test_a_schedule_is_printed_as_understood_and_can_be_skipped_or_ended(lab):
    asked = "gpu01", "--maintenance", "--start", "tomorrow", "--every", "tuesday 2:00-4:00"
    first, repeats = run("silence", *asked, *lab.writing).splitlines()[:2]
    number = re.match(r"Maintenance (\d+), pending: gpu01, from \S+ 02:00 UTC to", first)[1]
    assert repeats == "  Repeats Tue 02:00-04:00 UTC, until ended."
    assert "Only this occurrence has ended" in run("silence", "--skip", number, *lab.writing)
    ended = run("silence", "--end", number, *lab.writing)
    assert re.match(rf"Maintenance {int(number) + 1}, cancelled: gpu01, on .* before its", ended)
    assert "Repeats" not in run("silence", *lab.writing)


def test_a_watch_into_a_pipe_prints_only_what_changed(lab, capsys):
    answer = status_command._fetch(Client(lab.url), every_incident=False)
    later = answer | {"impact": answer["impact"] | {"time": "2100-01-01T00:00:00Z"}}
    status_command._append(iter([(answer, None), (later, None), (later, "gone"), (later, None)]))
    firsts = re.findall(r"^(default|No answer)", capsys.readouterr().out, re.M)
    assert firsts == ["default", "No answer", "default"]


@pytest.mark.slow
def test_watch_redraws_survives_a_restart_and_ends_cleanly(lab):
    with Terminal("status", "--watch", "--url", lab.url) as terminal:
        frame = terminal.screen(lambda text: "Ctrl-C ends it" in text)
        assert len(frame) <= 24
        assert all(len(row) <= 80 for row in frame)
        assert re.search(r"And \d+ more\. As of", "".join(frame))
        lab.kill()
        terminal.screen(lambda text: "No answer, trying again" in text and "degraded" in text)
        lab.start()
        terminal.screen(lambda text: "No answer" not in text and "Ctrl-C ends it" in text)
        terminal.process.send_signal(signal.SIGINT)
        assert terminal.finish() == 0
        assert terminal.raw.endswith("\x1b[?1049l\x1b[?25h")  # The screen and the cursor are back.


@pytest.fixture
def trace(tmp_path):
    rows = (f"{1_800_000_000 + 60 * x},<img src=x>,1,1,{max(x - 20, 0) // 5}\n" for x in range(60))
    (tmp_path / "t.csv").write_text("time,node,port,up,link_downs\n" + "".join(rows))
    return tmp_path / "t.csv"


@pytest.mark.slow
def test_analyze_writes_the_report_and_shows_progress(trace, tmp_path):
    with Terminal("analyze", trace, "--html", tmp_path / "r.html") as terminal:
        assert terminal.finish() == 0
        assert re.search(r"Reading.*Analysing.*Wrote", terminal.raw, re.S)
    page = Page((tmp_path / "r.html").read_text())
    for words in ("saw 100% of this period", "<img src=x>:1 went down 7 times", "downs: 7"):
        assert words in page.text
    assert "Period before" not in page.text


def test_one_moment_makes_a_report_too(trace):
    trace.write_text("time,node,port,up\n1,a,1,1\n")
    assert "One moment" in Page(run("analyze", trace, "--html", "-")).text


def test_html_taken_for_a_flag_does_not_write_over_a_trace(trace):
    with pytest.raises(InputError, match="would write over"):
        run("analyze", "--html", trace, trace)
    assert trace.read_text().startswith("time,")


@pytest.mark.slow
def test_a_live_audit_shows_progress(lab):
    with Terminal("audit", "--config", lab.folder / "fabwatch.toml") as terminal:
        assert terminal.finish() == 0
        assert re.search(r"Sweeping the fabric.*Cables:", terminal.raw, re.S)
