import gc
import os
import signal
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

SAMPLES = Path(__file__).resolve().parents[2] / "shared" / "samples"
NO_SAMPLES = "the real samples are not beside the checkout, in ../shared/samples"
SLOW_FOLDERS = ("benchmarks", "cli", "delivery", "deploy", "integration")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=60,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")
# A shell's background job ignores Ctrl-C, and so would the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the garbage collector off the modules and the tests, which live until the end."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(20_000)
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark the tests that read real captures as slow, and run the slow folders first."""
    for item in items:
        if "samples" in item.fixturenames:
            item.add_marker(pytest.mark.slow)
    # Otherwise one worker is left with a long file at the end.
    items.sort(key=lambda item: item.path.parent.name not in SLOW_FOLDERS)


@pytest.fixture(scope="module", autouse=True)
def _shared_state_folder(tmp_path_factory):
    """No daemon that a test starts may meet the user's state."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(folder := tmp_path_factory.mktemp("state")))
        yield folder


@pytest.fixture(autouse=True)
def _own_state_folder(_shared_state_folder, monkeypatch):
    # Not in pytest's own folder, all of which it lists each time that it makes a `tmp_path`.
    monkeypatch.setenv("XDG_STATE_HOME", tempfile.mkdtemp(dir=_shared_state_folder))


@pytest.fixture(scope="session")
def samples():
    if not SAMPLES.is_dir():
        pytest.skip(NO_SAMPLES)
    return SAMPLES


def pytest_sessionfinish(session):
    """CI installs every program, so a skip is a fault there. It cannot install the samples."""
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    skipped = [x for x in reporter.stats.get("skipped", ()) if NO_SAMPLES not in x.longreprtext]
    if os.environ.get("FABWATCH_FAIL_ON_SKIP") and skipped:
        reporter.write_line(
            "\nFailing, because tests were skipped and FABWATCH_FAIL_ON_SKIP is set."
        )
        session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED
