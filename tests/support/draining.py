"""A real daemon that drains the hosts of a small, healthy, emulated fabric."""

from contextlib import contextmanager

from tests.support.processes import Daemon, fabwatch

_CONFIG = """
interval = "1s"
state_dir = "state"

[[collector]]
type = "emulator"
scenario = "scenario.toml"
"""


@contextmanager
def daemon_with(folder, sections, **options):
    """Its `run` gives a command's exit status and output."""

    def run(*arguments):
        done = fabwatch(*arguments, "--url", daemon.url, "--token-file", folder / "state/token")
        return done.returncode, done.stdout + done.stderr

    (folder / "scenario.toml").write_text('fabric = "small"\n')
    with Daemon(folder, config=_CONFIG + sections, **options) as daemon:
        daemon.run = run
        yield daemon
