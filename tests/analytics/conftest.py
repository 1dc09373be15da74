import pytest

from tests.support.changing import changing


@pytest.fixture(scope="session")
def changed(tmp_path_factory):
    with changing(tmp_path_factory.mktemp("changed")) as stage:
        yield stage
