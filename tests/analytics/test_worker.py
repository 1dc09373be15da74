import os
import signal

import pytest

from fabwatch.analytics.worker import Worker
from fabwatch.util.errors import FabwatchError
from tests.support.processes import until

pytestmark = pytest.mark.slow


@pytest.fixture
def worker():
    worker = Worker()
    yield worker
    worker.close()


def test_it_answers_in_one_other_process_and_survives_an_exception(worker):
    pid = worker.call("worker:os.getpid")
    with pytest.raises(RuntimeError, match="FileNotFoundError"):
        worker.call("worker:os.stat", "")
    assert worker.call("worker:os.getpid") == pid != os.getpid()


def test_a_process_that_is_killed_fails_one_question_and_is_replaced(worker):
    pid = worker.call("worker:os.getpid")
    with pytest.raises(FabwatchError, match="ended"):
        worker.call("worker:os.kill", pid, signal.SIGKILL)
    assert worker.call("worker:os.getpid") != pid


def test_it_ends_when_the_daemon_has_gone(worker):
    worker.call("worker:os.getpid")
    worker._process.stdin.close()
    until(lambda: worker._process.poll() == 0, "its end")
