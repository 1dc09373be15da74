"""The script and the real `fabwatch check`, between stand-ins for the daemon and for Slurm."""

import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from tests.support.deployment import DEPLOY, output
from tests.support.processes import free_port

SUMMARY = 'gpu01:mlx5_0 ↔ $(leaf) "1" went down; twice'
DRAIN = ["update", "NodeName=gpu01", "State=DRAIN", f"Reason=fabwatch: {SUMMARY}"]
RESUME = ["update", "NodeName=gpu01", "State=UNDRAIN"]
TRAITS = {
    "": {},  # As an earlier daemon answers.
    "fatal": {"aborts_jobs": True, "widespread": False},
    "minor": {"aborts_jobs": False, "widespread": False},
    "blind": {"aborts_jobs": None, "widespread": False},
    "everywhere": {"aborts_jobs": True, "widespread": True},
}


class _Verdicts(BaseHTTPRequestHandler):
    def do_GET(self):
        """The address's first part is what to say."""
        status, _, trait = self.path.split("/")[1].partition("-")
        self.send_response(int(status) if status.isdigit() else 200)
        self.end_headers()
        host = {"host": "gpu01", "status": status, "summary": SUMMARY} | TRAITS[trait]
        self.wfile.write(json.dumps({"hosts": [host]}).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def daemon():
    with HTTPServer(("127.0.0.1", 0), _Verdicts) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return str(path)


def told(folder, url, reason="none", state=None, **settings):
    """What scontrol was told. It fails, as it might, and the script still must not."""
    state = state or ("idle" if reason == "none" else "drained")
    answer = f"case $* in *%T) echo {state} ;; *) echo '{reason}' ;; esac"
    script(folder / "sinfo", answer if reason else "exit 1")
    script(folder / "scontrol", f"printf '%s\\n' \"$@\" > {folder}/told; exit 1")
    (folder / "told").write_text("")
    environment = {"SLURMD_NODENAME": "gpu01", "SLURM_BIN": folder, "HOME": folder}
    environment |= {"FABWATCH": Path(sys.executable).with_name("fabwatch"), "FABWATCH_URL": url}
    output(DEPLOY / "slurm/fabwatch-health-check", env=environment | settings)
    return (folder / "told").read_text().splitlines()


@pytest.mark.parametrize(
    ("verdict", "reason", "expected"),
    [
        pytest.param("critical", "none", DRAIN, id="a fault drains"),
        pytest.param("critical-minor", "none", DRAIN, id="so does a costly slow link"),
        pytest.param("warning-fatal", "none", DRAIN, id="so does what would abort a job"),
        pytest.param("warning", "none", DRAIN, id="and a warning with nothing said of it"),
        pytest.param("warning-minor", "none", [], id="a lesser warning does not"),
        pytest.param("warning-minor", "fabwatch: flap", RESUME, id="nor does it keep a node out"),
        pytest.param("warning-blind", "fabwatch: flap", [], id="unless it may hide worse"),
        pytest.param("warning-everywhere", "none", [], id="a fault of most hosts drains none"),
        pytest.param("critical-everywhere", "none", [], id="even a critical one"),
        pytest.param("ok", "fabwatch: flap", RESUME, id="a mended node resumes"),
        pytest.param("warning-fatal", "fabwatch: flap", [], id="a half-mended one does not"),
        pytest.param("ok", "bad DIMM", [], id="another's drain is not lifted"),
        pytest.param("critical", "bad DIMM", [], id="another's reason is kept"),
        pytest.param("critical", "", [], id="Slurm does not answer"),
        pytest.param("unknown", "none", [], id="an unknown host stays in"),
        pytest.param("unknown", "fabwatch: flap", [], id="an unknown host stays out"),
        pytest.param("401", "none", [], id="no token"),
        pytest.param("503", "none", [], id="a daemon that is starting"),
    ],
)
def test_what_slurm_is_told(daemon, tmp_path, verdict, reason, expected):
    assert told(tmp_path, f"{daemon}/{verdict}", reason) == expected


def test_an_old_reason_on_a_node_in_service_is_ignored(daemon, tmp_path):
    assert told(tmp_path, f"{daemon}/critical", "fabwatch: flap", "mixed") == DRAIN


def test_it_can_drain_on_every_warning_or_on_none(daemon, tmp_path):
    assert told(tmp_path, f"{daemon}/warning-minor", DRAIN_ON="warning") == DRAIN
    assert told(tmp_path, f"{daemon}/warning-fatal", DRAIN_ON="critical") == []


@pytest.mark.parametrize("reason", ["none", "fabwatch: flap"])
def test_a_daemon_that_is_away_changes_nothing(tmp_path, reason):
    assert told(tmp_path, f"http://127.0.0.1:{free_port()}", reason) == []


def test_a_broken_install_drains_nothing(daemon, tmp_path):
    for broken in (script(tmp_path / "broken", "echo Traceback; exit 2"), str(tmp_path / "absent")):
        assert told(tmp_path, f"{daemon}/critical", FABWATCH=broken, DRAIN_ON="warning") == []
