"""SONiC's status and link-level retry tables, and lspci."""

import pytest

from fabwatch.offline.inspection import inspect
from tests.support.analysing import analyze, raised

STATUS = """\
      Interface    Lanes    Speed    MTU    Alias    Oper    Admin             Type
---------------  -------  -------  -----  -------  ------  -------  ---------------
      Ethernet0  1,2,3,4     400G   9100     etp1  {:>6}       up  QSFP28 or later
      Ethernet8        9     100M   9100     etp2      up       up             RJ45
     Ethernet16       17      25G   9100     etp3    down     down              N/A
PortChannel0001      N/A     400G   9100      N/A    down       up              N/A
"""
LLR = """\
Port Rx    STATUS      RX_INIT    RX_NACK    RX_OK  RX_BAD    RX_REPLAY
---------  --------  ---------  ---------  -------  --------  ---------
Ethernet0  Enable            1  {replays}  {frames}  N/A      0
Ethernet8  Enable            1          0  {frames}  N/A      0

Port Tx    STATUS      TX_INIT    TX_NACK    TX_OK    TX_DISCARD    TX_REPLAY
---------  --------  ---------  ---------  -------  ------------  -----------
Ethernet0  Enable            1          0  {frames}            0  {replays}
Ethernet8  Enable            1          0  {frames}            0  {few}
"""
DETAILED = """\
LLR Counters - Ethernet0
-------------------------
LLR_NACK      CtrlOS Transmitted ............................ 0

LLR Frames Transmitted OK ................................... {frames}
LLR Tx Replay Triggered Count ............................... {replays}

LLR_NACK      CtrlOS Received ............................... N/A
"""


def values(path):
    return {x["port"]: x["values"] for x in inspect(path, 0).to_json(1)["ports"]}


def test_sonics_status_shows_a_port_that_went_down(save):
    before, after = save(STATUS.format("up"), "before"), save(STATUS.format("down"), "after", 10)
    assert values(after) == {
        "Ethernet0": {"up": 0, "enabled": 1},
        "Ethernet8": {"up": 1, "enabled": 1, "lanes": 1, "speed_gbps": 0.1},
        "Ethernet16": {"up": 0, "enabled": 0},
    }
    assert raised(analyze(before, after)) == {("link_down", "switch:Ethernet0")}


@pytest.mark.parametrize("layout", [LLR, DETAILED], ids=["tables", "detailed"])
def test_link_level_retries_show_a_bad_link_that_loses_nothing(save, layout):
    before = save(layout.format(frames=10**6, replays=0, few=0), "before")
    after = save(layout.format(frames=10**9, replays=900_000, few=2), "after", 10)
    assert values(after)["Ethernet0"]["link_replays"] == 900_000
    report = analyze(before, after)
    assert raised(report) == {("replays", "switch:Ethernet0")}
    assert "reseat" in report["incidents"][0]["action"].lower()


def device(address, what, speed, width, most=16):
    return (
        f"{address} {what}: Some Maker\n"
        f"\t\tLnkCap:\tPort #0, Speed 32GT/s, Width x{most}, ASPM not supported\n"
        f"\t\tLnkSta:\tSpeed {speed}GT/s (ok), Width x{width} (downgraded)\n"
    )


def slot(bus, width):
    bridge = device("01:00.0", "PCI bridge", 32, 8, width)
    return f"{bridge}\tBus: primary=01, secondary={bus}, subordinate={bus}, sec-latency=0\n"


def test_lspci_holds_a_card_to_what_its_slot_allows(save):
    text = slot("18", 16) + slot("29", 8) + slot("3a", 16) + slot("4b", 16)
    text += "".join(device(x, "Infiniband controller", 32, 8) for x in ("18:00.0", "18:00.1"))
    text += device("29:00.0", "Ethernet controller", 32, 8)
    text += device("3a:00.0", "3D controller", 2.5, 16)  # It is idle.
    text += device("4b:00.0", "Non-Volatile memory controller", 8, 4)
    report = analyze(save(text))
    assert raised(report, info=True) == {("degraded", "host:0000:18:00.0/pcie")}
    assert report["ports"] == 3


@pytest.mark.parametrize(
    "first", ["18:00.0 Ethernet controller: x", "$ lspci -vvs 18:00.0|grep Lnk"]
)
def test_a_narrow_card_whose_slot_is_not_listed_is_only_a_warning(save, first):
    report = analyze(save(first + "\n" + device("", "", 32, 8).partition("\n")[2]))
    assert raised(report) == set()
    assert "0000:18:00.0 (x8 at 32 GT/s of x16 at 32 GT/s)" in report["warnings"][0]
