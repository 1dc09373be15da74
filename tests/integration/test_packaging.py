"""The installed product, away from the checkout. Its dependencies are the ones already here."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.support.processes import Daemon, need

ROOT = Path(__file__).parents[2]
PIP = [sys.executable, "-m", "pip", "--quiet"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]


def wheel(folder):
    subprocess.run([*PIP, "wheel", *OFFLINE, "--wheel-dir", folder, ROOT], check=True)
    (built,) = folder.glob("*.whl")
    return built


def git_url(folder):
    git = [need("git", "git"), "-c", "user.name=test", "-c", "user.email=test@example.org"]
    shutil.copytree(ROOT, folder / "copy", ignore=shutil.ignore_patterns(".*", "__pycache__"))
    for command in ("init -q", "add .", "commit -qm copy --no-gpg-sign"):
        subprocess.run([*git, *command.split()], cwd=folder / "copy", check=True)
    return f"git+file://{folder / 'copy'}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_the_demo_runs_once_installed(tmp_path, source):
    target = tmp_path / "installed"
    subprocess.run([*PIP, "install", *OFFLINE, "--target", target, source(tmp_path)], check=True)
    packages = {each.name for each in target.iterdir() if not each.name.endswith(".dist-info")}
    assert packages == {"bin", "fabwatch", "fabwatch_exporters", "fabwatch_rules"}

    # -S leaves out the editable install, so nothing can come from the checkout.
    program = [sys.executable, "-S", target / "bin" / "fabwatch"]
    path = {"PYTHONPATH": f"{target}:{sysconfig.get_path('purelib')}"}
    with Daemon(tmp_path, "demo", program=program, env=os.environ | path) as demo:
        assert len(demo.api("incidents")) == 4


def test_the_lock_file_names_no_index():
    assert "://" not in (ROOT / "requirements.lock").read_text()
