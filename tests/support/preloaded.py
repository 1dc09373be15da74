"""What the fork server imports, so that a command started from it costs no imports."""

import os
import sys
import time
from multiprocessing.context import ForkServerProcess
from subprocess import TimeoutExpired

import fabwatch.collectors.detect
import fabwatch.daemon.app
import fabwatch.formats.tables.small_tables
import fabwatch.formats.terminal
import fabwatch.offline.audit.gather
import fabwatch.offline.recording
import fabwatch.offline.report  # noqa: F401
from fabwatch.cli.app import build_app
from fabwatch.cli.main import main
from fabwatch.config.schema import load_config

load_config(None)  # The first use builds its validator.
build_app()


class Command(ForkServerProcess):
    """Runs `fabwatch`, and has the methods of `Popen` too."""

    def __init__(self, arguments, environment, folder, outputs):
        super().__init__(daemon=True)
        self._given = arguments, environment, folder, outputs

    def run(self):
        arguments, environment, folder, outputs = self._given
        os.environ.clear()
        os.environ.update(environment)
        os.chdir(folder)
        time.tzset()
        for number, path in enumerate(outputs, 1):
            os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), number)
        sys.argv = ["fabwatch", *arguments]
        main()

    def poll(self):
        return self.exitcode

    def wait(self, timeout=None):
        self.join(timeout)
        if self.exitcode is None:
            raise TimeoutExpired("fabwatch", timeout)
        return self.exitcode

    def send_signal(self, number):
        os.kill(self.pid, number)
