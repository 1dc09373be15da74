import glob

import pytest

from tests.iblab import Lab, Topology
from tests.support.processes import need


def _start(topology):
    need("ibsim", "ibsim-utils")
    need("opensm", "opensm")
    need("ibnetdiscover", "infiniband-diags")
    if not glob.glob("/usr/lib/*/umad2sim/libumad2sim.so"):  # noqa: PTH207
        pytest.skip("the simulator's library is missing: install the package libumad2sim0")
    return Lab.start(topology)


@pytest.fixture
def lab():
    with _start(Topology(leaves=2, spines=2, hosts=4, hcas=2)) as started:
        yield started


@pytest.fixture
def big_lab():
    with _start(Topology(leaves=32, spines=16, hosts=127, hcas=8)) as started:
        yield started
