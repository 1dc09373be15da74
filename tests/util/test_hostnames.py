import pytest

from fabwatch.util.hostnames import NodeSelector, matches_any, short_host


@pytest.mark.parametrize("address", ["10.1.2.3", "10.1.2.3:9339", "::ffff:10.1.2.3", "fe80::1"])
def test_an_address_is_never_shortened(address):
    assert short_host(address) == address


def test_a_name_loses_its_domain_and_keeps_its_case():
    assert short_host("GPU01.example.org") == "GPU01"


def test_case_counts_unless_it_is_ignored():
    assert not NodeSelector(["Leaf*"]).matches("leaf01")
    assert not matches_any(("Leaf*",), "leaf01")
    assert NodeSelector(["Leaf*"], ignore_case=True).matches("LEAF01")


def test_a_port_is_selected_by_its_node_or_by_its_own_name():
    selector = NodeSelector(["gpu01", "leaf0[12]:7"])
    assert selector.matches_port("gpu01", "mlx5_0")
    assert selector.matches_port("leaf02", "7")
    assert not selector.matches_port("leaf02", "8")
    assert selector.literals == {"gpu01"}


def test_a_nodes_pattern_matches_no_port_even_beside_a_ports_name():
    selector = NodeSelector(["gpu*1", "leaf01:7"])
    assert selector.matches_port("gpu11", "mlx5_0")
    assert not selector.matches_port("gpu02", "mlx5_1")
