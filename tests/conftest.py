import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

SAMPLES = Path(__file__).resolve().parents[2] / "shared" / "samples"

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=60,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def samples():
    if not SAMPLES.is_dir():
        pytest.skip("the real samples are not beside the checkout, in ../shared/samples")
    return SAMPLES


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if os.environ.get("FABWATCH_FAIL_ON_SKIP") and reporter.stats.get("skipped"):
        reporter.write_line(
            "\nFailing, because tests were skipped and FABWATCH_FAIL_ON_SKIP is set."
        )
        session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED
