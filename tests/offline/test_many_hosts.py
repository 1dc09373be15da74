"""Many hosts' output in one file, as pdsh, clush and dshbak print it."""

from itertools import zip_longest

import pytest

from fabwatch.formats import hostlist
from fabwatch.offline.inspection import inspect
from fabwatch.util.errors import InputError
from tests.support import ib_output as written
from tests.support.analysing import analyze, raised

NVLINK = "GPU 0: NVIDIA H100 (UUID: GPU-1)\n\t Link 0: 25 GB/s\n\t Link 1: <inactive>\n"
LLDP = """{"lldp": {"interface": {"eth0": {
"chassis": {"leaf": {"id": {"type": "mac", "value": "02:00:00:00:00:01"}}},
"port": {"id": {"type": "ifname", "value": "swp%d"}}}}}}
"""


def ethtool(bad):
    return f"NIC statistics:\n     rx_bytes_phy: {10**12}\n     rx_crc_errors_phy: {bad}\n"


def perfquery(lid, downs):
    return f"# Port counters: Lid {lid} port 1 (CapMask: 0x1300)\nLinkDownedCounter:.....{downs}\n"


def pdsh(outputs):
    lines = ([f"{host}: {x}\n" for x in text.splitlines()] for host, text in outputs.items())
    return "".join(line for turn in zip_longest(*lines, fillvalue="") for line in turn)


def dshbak(outputs, rule="-" * 16):
    return "".join(f"{rule}\n{hosts}\n{rule}\n{text}" for hosts, text in outputs.items())


def clush(outputs):
    return dshbak(outputs, "-" * 15)


every_layout = pytest.mark.parametrize("layout", [pdsh, dshbak, clush])


@pytest.fixture
def read(save):
    return lambda text: inspect(save(text), 0).to_json(1)


def values(found):
    return {f"{x['node']}:{x['port']}": x["values"] for x in found["ports"]}


@every_layout
@pytest.mark.parametrize("text", [ethtool(5), NVLINK, written.IBSTAT, written.IBSTATUS])
def test_each_host_reads_as_it_would_alone(read, layout, text):
    alone, found = read(text), read(layout({"n2.example": text, "n1.example": text}))
    assert found["format"] == alone["format"]
    assert found["warnings"] == []
    assert values(found) == {
        name.replace("host", host): each
        for host in ("n1", "n2")
        for name, each in values(alone).items()
    }


def test_hosts_keep_their_own_counters(read):
    found = read("n1.a:   rx_crc_errors_phy: 1\nn1.b:   rx_bytes_phy: 2\n")
    assert values(found) == {"n1.a:saved": {"rx_errors": 1}, "n1.b:saved": {"rx_bytes": 2}}


def test_hosts_that_printed_the_same_share_lines(read):
    blocks = clush({"n[01-02],m (3)": ethtool(0), "n03": ethtool(7)})
    lines = "m,n[01-03]: NIC statistics:\nm,n[01-02]:  rx_crc_errors_phy: 0\n"
    for text in (blocks, f"{lines}n03:  rx_crc_errors_phy: 7\n"):
        errors = {x["node"]: x["values"]["rx_errors"] for x in read(text)["ports"]}
        assert errors == {"m": 0, "n01": 0, "n02": 0, "n03": 7}


def test_neighbours_become_each_hosts_cables(read):
    found = read(pdsh({"n1": LLDP % 1, "n2": LLDP % 2}))
    assert [(x["a"]["node"], x["b"]["port"]) for x in found["links"]] == [
        ("n1", "swp1"),
        ("n2", "swp2"),
    ]
    assert [x["name"] for x in found["nodes"]] == ["n1", "leaf", "n2"]


@every_layout
def test_the_command_at_a_prompt_names_the_port(read, layout):
    both = layout({"n1": ethtool(1), "n2": ethtool(2)})
    text = "".join(f"me@login:~$ pdsh -a 'ethtool -S eth{x}'\n{both}" for x in (0, 1))
    assert list(values(read(text))) == ["n1:eth0", "n1:eth1", "n2:eth0", "n2:eth1"]


@pytest.mark.parametrize(
    "text",
    [
        pdsh({"n1": NVLINK, "n2": "no such tool", "pdsh@login": "n3: ssh exited with exit code 1"}),
        dshbak({"pdsh@login": "n3: ssh exited with exit code 1\n", "n1": NVLINK, "n2": "no\n"}),
        "n2: no such tool\n" + clush({"n1": NVLINK}) + "clush: n3: exited with exit code 1\n",
    ],
)
def test_hosts_that_failed_are_warnings(read, text):
    found = read(text)
    assert [x["name"] for x in found["nodes"]] == ["n1"]
    failed, unlike = found["warnings"]
    assert "n3: " in failed
    assert "left out n2" in unlike


def test_a_hosts_prefixed_lines_are_not_the_last_blocks(read):
    found = read(clush({"n1": NVLINK, "n2": NVLINK}) + pdsh({"n1": "Link 0: CRC Errors: 4"}))
    assert [name for name, x in values(found).items() if "rx_errors" in x] == ["n1:gpu0/link0"]


def test_a_block_of_no_host_is_not_the_last_hosts(read):
    found = read(dshbak({"n1": "NIC statistics:\n rx_bytes_phy: 1\n", "my notes": ethtool(9)}))
    assert values(found) == {"n1:saved": {"rx_bytes": 1}}
    assert "lines with no host name. The first is line 6" in found["warnings"][0]
    found = read(dshbak({"n1": ethtool(1)}) + "me@login:~$ ethtool -S eth0\n" + ethtool(9))
    assert list(values(found)) == ["n1:saved", "login:eth0"]


@every_layout
def test_errors_and_warnings_give_the_line_of_the_file(read, layout):
    text = layout({"n1": NVLINK, "n2": NVLINK.replace("25 GB/s", "fast")})
    number = text[: text.index("fast")].count("\n") + 1
    with pytest.raises(InputError, match=f"line {number}: n2: expected a speed"):
        read(text)
    text = layout(dict.fromkeys(("n1", "n2"), "\nFEC parameters for eth0:\n"))
    number = text[: text.index("FEC")].count("\n") + 1
    (warning,) = read(text)["warnings"]
    assert warning.startswith(f"line {number}: n1, n2: no FEC statistics")


@pytest.mark.parametrize(
    ("hosts", "message"),
    [
        ("n[1-2000000]", "more than 1,000,000 hosts"),
        ("n[1-40]", "over 50 hosts in all"),
        ("n[1-2] (3)", "lists 2 hosts"),
        ("@rack1 (2)", "names a group"),
    ],
)
def test_host_lists_that_cannot_be_used(read, monkeypatch, hosts, message):
    monkeypatch.setattr(hostlist, "MAX_IN_A_FILE", 50)
    with pytest.raises(InputError, match=rf"line \d: .*{message}"):
        read(clush({hosts: ethtool(1)}))


def test_a_scan_of_the_fabric_is_refused_and_not_half_read(read):
    with pytest.raises(InputError, match="not read through a parallel shell"):
        read(pdsh({"n1": written.IBQUERYERRORS}))
    assert read(dshbak({"n1": written.IBQUERYERRORS})) == read(written.IBQUERYERRORS)


@pytest.mark.parametrize(
    "text",
    [
        "rx_bytes_phy: 5\nrx_crc_errors_phy: 1\nrx_packets_phy: 2\n",
        "[0]: rx_ucast_packets: 5\n[1]: rx_ucast_packets: 5\nrx_crc_errors_phy: 1\n",
        written.IBSTAT.replace("\t", ""),
        "ibwarn: [7] mad_rpc: failed\n" * 30 + written.IBSTAT,
        "remark: rx_bytes_phy: 5\n" + ethtool(1),
        "INFO: Raw Physical BER : 1E-9\n",
        "mlx5_0: Raw Physical BER : 1E-9\nmlx5_1: Raw Physical BER : 1E-9\n",
        dshbak({"eth0": ethtool(1)}),
        dshbak({"Statistics": ethtool(1)}),
    ],
)
def test_an_ordinary_file_names_no_hosts(read, text):
    assert [x["name"] for x in read(text)["nodes"]] == ["host"]


@every_layout
def test_two_files_are_snapshots(save, layout):
    before = save(layout({"n1": ethtool(5), "n2": ethtool(9)}), "eth0-before.txt")
    after = save(layout({"n2": ethtool(90_000), "n1": ethtool(5)}), "eth0-after.txt", 10)
    assert raised(analyze(before, after)) == {("link_errors", "n2:eth0")}


def test_a_hosts_several_unnamed_ports_are_compared(save):
    before = save(pdsh({"n1": ethtool(5) + ethtool(5)}), "before.txt")
    after = save(pdsh({"n1": ethtool(5) + ethtool(90_000)}), "after.txt", 10)
    assert raised(analyze(before, after)) == {("link_errors", "n1:port-2")}


def test_perfquery_is_named_after_its_host_until_the_cabling_is_known(save, read):
    before = save(pdsh({"n1": perfquery(2, 0), "n2": perfquery(8, 0)}), "before.txt")
    after = save(pdsh({"n1": perfquery(2, 5), "n2": perfquery(8, 0)}), "after.txt", 10)
    assert raised(analyze(before, after)) == {("flap", "n1:lid-2/1")}
    cables = save(written.PORT_REPORT, "cables.txt")
    assert raised(analyze(cables, before, after)) == {("flap", "gpu01:mlx5_0", 'it\'s # "a":1')}
    (warning,) = read(pdsh({"n1": perfquery(7, 0), "n2": perfquery(7, 0)}))["warnings"]
    assert "several hosts read lid-7:1" in warning
