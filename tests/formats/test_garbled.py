"""Whatever happens to a file, the user gets its contents or a message."""

import json
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fabwatch.offline.inspection import inspect
from fabwatch.util.errors import InputError
from tests.support.junk import JUNK

FILES = {
    "ibnetdiscover": (Path(__file__).parents[1] / "fixtures/ibnetdiscover.txt").read_bytes(),
    "ethtool-statistics": b"NIC statistics:\n  rx_bytes_phy: 5\n  rx_prio3_pause_duration: 7\n",
    "ethtool-link": (
        b"$ pdsh -w a,b ethtool eth0\na: Settings for eth0:\nb: Settings for eth0:\n"
        b"b: \tSpeed: 100Mb/s\na: \tLink detected: no\npdsh@login: c: command timeout\n"
    ),
    "perfquery": (
        b"---------------\nn[1-2] (2)\n---------------\n# Port counters: Lid 7 port 1\n"
        b"SymbolErrorCounter:....5\nclush: n3: exited with exit code 1\n"
    ),
    "trace": b"time,node,port,tx_bytes,raw_ber\n2026-01-01T00:00:00Z,a,1,5,1e-9\n17,a,2,6.0,\n",
    "topology": b"node_a,port_a,node_b,port_b,speed_gbps,role_a\nh,mlx5_0,s,1,400,host\n",
    "jobs": b'{"job": "a", "nodes": "n[01-04]", "gpus": 32, "start": 5}\n',
    "hosts": b"guid,host\n0x20,gpu01\n",
    "node-name-map": b'0x10 "leaf"\n',
}


@pytest.mark.parametrize("name", FILES)
def test_the_intact_file_is_recognised(tmp_path, name):
    (tmp_path / "file").write_bytes(FILES[name])
    assert inspect(tmp_path / "file", 100).format == name


@pytest.mark.parametrize("name", FILES)
@given(at=st.integers(0, 999), length=st.sampled_from([0, 1, 5, 9999]), junk=JUNK)
def test_a_garbled_file_raises_nothing_but_an_input_error(tmp_path_factory, name, at, length, junk):
    data, path = FILES[name], tmp_path_factory.getbasetemp() / "garbled"
    at %= len(data)
    path.write_bytes(data[:at] + junk + data[at + length :])
    with suppress(InputError):
        assert json.dumps(inspect(path, 100).to_json(4e-9), allow_nan=False)
