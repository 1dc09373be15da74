"""The installed product, away from the checkout. Its dependencies are the ones already here."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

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


def installed(source, folder):
    target = folder / "installed"
    subprocess.run([*PIP, "install", *OFFLINE, "--target", target, source(folder)], check=True)
    return target


def contents(target):
    paths = (x for x in target.glob("*/**/*") if x.is_file() and x.suffix != ".pyc")
    return {x.relative_to(target): x.read_bytes() for x in paths if ".dist-info" not in str(x)}


def test_a_wheel_and_git_install_the_same_and_the_demo_runs(tmp_path):
    (tmp_path / "git").mkdir()
    target = installed(wheel, tmp_path)
    assert contents(installed(git_url, tmp_path / "git")) == contents(target)
    packages = {each.name for each in target.iterdir() if not each.name.endswith(".dist-info")}
    assert packages == {"bin", "fabwatch", "fabwatch_exporters", "fabwatch_rules"}

    # -S leaves out the editable install, so nothing can come from the checkout.
    program = [sys.executable, "-S", target / "bin" / "fabwatch"]
    path = {"PYTHONPATH": f"{target}:{sysconfig.get_path('purelib')}"}
    with Daemon(tmp_path, "demo", program=program, env=os.environ | path) as demo:
        assert len(demo.api("incidents")) == 4


def test_the_lock_file_names_no_index():
    assert "://" not in (ROOT / "requirements.lock").read_text()
