import pytest

from tests.support.acting import Site
from tests.support.rig import Rig


@pytest.fixture
async def start(tmp_path):
    """Start a site whose fabric has been healthy for a few sweeps. By default no job runs."""
    sites = []

    async def start(rig=None, **options):
        (folder := tmp_path / str(len(sites))).mkdir()
        sites.append(Site(folder, rig or Rig(jobs=()), **options))
        await sites[-1].step(3)
        return sites[-1]

    yield start
    for site in sites:
        await site.stop()
