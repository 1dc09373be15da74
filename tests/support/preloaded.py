"""What the fork server imports, so that a command started from it costs no imports."""

import os
import sys
import time

import fabwatch.collectors.detect
import fabwatch.daemon.app
import fabwatch.offline.analysis
import fabwatch.offline.audit.gather  # noqa: F401
from fabwatch.cli.app import build_app
from fabwatch.cli.main import main

build_app()


def run(arguments, environment, folder, outputs):
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    time.tzset()
    for number, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), number)
    sys.argv = ["fabwatch", *arguments]
    main()
