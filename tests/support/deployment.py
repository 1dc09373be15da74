"""The files that ship in deploy/ and rules/prometheus/, and the programs that check them."""

import json
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest

from fabwatch.config.schema import Config
from fabwatch.formats.settings_file import validate
from tests.support.processes import PATIENCE

ROOT = Path(__file__).parents[2]
DEPLOY, RULES, TOOLS = ROOT / "deploy", ROOT / "rules/prometheus", ROOT / ".venv/tools"
DASHBOARDS = {
    path.stem: json.loads(path.read_text())
    for path in sorted(DEPLOY.glob("grafana/dashboards/*.json"))
}


def tool(name):
    found = shutil.which(name, path=TOOLS / name / "bin") or shutil.which(name)
    return found or pytest.skip(f"{name} is missing: run .ci/install-tools")


def output(*argv, **options):
    """Of a program that must succeed."""
    done = subprocess.run(argv, capture_output=True, text=True, timeout=PATIENCE, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def config_of(text):
    return validate(Config, tomllib.loads(text), Path())


def panels(board):
    return [panel for panel in board["panels"] if panel["type"] != "row"]


def queries():
    """Each with the name of its panel."""
    return [
        (f"{name}: {panel['title']}", target)
        for name, board in DASHBOARDS.items()
        for panel in panels(board)
        for target in panel["targets"]
    ]
