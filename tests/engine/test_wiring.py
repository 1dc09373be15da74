"""Finding a node by the name that a scheduler gives it."""

import pytest

from fabwatch.engine.ingest.port_index import PortIndex
from fabwatch.model.topology import Port


@pytest.mark.parametrize(
    ("known", "asked", "found"),
    [
        ("h1.example.org", "H1", 0),
        ("h1", "h1.example.org", 0),
        ("h1.example.org", "h1.example.com", None),
        ("10", "10.1.2.3", None),
        ("10.1.2.3", "10", None),
    ],
)
def test_a_domain_may_be_left_out_but_an_ip_address_stays_whole(known, asked, found):
    index = PortIndex()
    index.find(Port(known, "mlx5_0"))
    assert index.wiring().find_node(asked) == found
