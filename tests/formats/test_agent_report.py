import json
import re
import struct
import zlib
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fabwatch.formats.agent_report import (
    MAX_BYTES,
    Head,
    NewerVersionError,
    OversizedError,
    decode,
    encode,
    pack,
)
from fabwatch.model.batch import MISSING, Batch, Counter, SourceInfo
from fabwatch.model.topology import (
    Details,
    Link,
    Medium,
    Module,
    Node,
    Port,
    PortType,
    Role,
    Tier,
    Topology,
)
from fabwatch.util.errors import ParseError

PORTS = (
    Port("gpu01", "mlx5_0", 2**64 - 2, 1, "1/ü", PortType.ADAPTER),
    Port("gpu01", "eth0", type=PortType.ADAPTER),
)
BATCH = Batch(
    SourceInfo("rdma", 2),
    PORTS,
    np.array([100.25, 99.5]),
    {
        "tx_bytes": Counter(np.array([2**63 + 1, MISSING], np.uint64), 4),
        "link_downs": Counter(
            np.array([255, 7], np.uint64), 1, np.array([255, MISSING], np.uint64)
        ),
    },
    {"up": np.float32([1, np.nan])},
    Topology(
        (Node("gpu01", Role.HOST, "r1"), Node("leaf", Role.SWITCH, chassis="d1")),
        (Link(PORTS[0], Port("leaf", "7"), 400.0, Tier.SCALE_OUT, Medium.OPTICAL, "c9"),),
    ),
    {1: Details(Module("Acme", "P1", "S1", Medium.COPPER), "cable pulled", "gpu0", "r1")},
)
HEAD = Head(
    run=17, sequence=5, sent=101, wall=102, interval=10, health=(("nvlink", 40.0, "no driver"),)
)
REPORT = encode(HEAD, [pack("sysfs", BATCH, np.uint64([2, 0]))])
BODY = zlib.decompress(REPORT[3:])

# Agents in the field send this. It must stay readable for ever, and never be regenerated.
VERSION_1 = bytes.fromhex(
    "465701789c9552cb6ed3401435ddb0e513aabb1ec02e4e4db3a1fc01129ba2ca8a269e1b7b94f1cc308fa45114d1"
    "0f6381c48ff44fe05e372554ac988547e7beceb9673c1445b187902dccab4640c4af196d87309f31b089c265f5a6"
    "14b095c630b860a06dc2b0915380f180d2a401e6b7b7603746db35887a4a5877ae82de6080b63df467cc155d0e4c"
    "00418d1204acb55584e22eae22c120a97b7e21c0bb90e234b2f7b9ac28359abbd9a20451bdafebcba6aecbe65d53"
    "5ecd66d565558b4a40f5f6e77768c5a901d340e5361b73fab4ad80ce655ee0717aba5b2c770989bb26c52b6922f2"
    "0cde62a1dcd652820d482123f7f632f7c89d903d9181c224b5994655620fa353d9d0767bd8a0552ed0661fbb1149"
    "8c9781dc844f2c2c62d0ec1e7c9ef642a5f348a873de9355079a4ac48b80323acb71b93478ee493d2aaaa7f528c8"
    "4b4e7e756b36b38203cb4bce3be3fa1debd98395231e4b9928389606838be979a7f8536a50ae4e9571ab533710ee"
    "0619a3a62d413191a0d9923df8cfa78125371d399a7f9e868cf1886ad12f3d51d5e5f40b258dec62eca4c1d72ea7"
    "bf0d733e698ab340b688adba621f0e37c5f1bcfa723ddd0f37d767c5f3f3e2f1bafff5748ef197c7fb099fd2f71f"
    "8ae2c7b7df0b56f450"
)


def zipped(body):
    return b"FW\x01" + zlib.compress(body, 1)


def test_version_1_is_read_exactly():
    head, [reading] = decode(VERSION_1, {})
    layout = reading.layout
    assert head == HEAD
    assert layout.source == "rdma"
    assert layout.kind == "sysfs"
    assert layout.rank == 2
    assert layout.ports == PORTS
    assert layout.topology == BATCH.topology
    assert layout.details == BATCH.details
    assert layout.counters == (("tx_bytes", 4, False), ("link_downs", 1, True))
    assert reading.counters.tolist() == [[2**63 + 1, 2**64 - 1], [255, 7]]
    assert reading.ceilings.tolist() == [[255, 2**64 - 1]]
    assert reading.time.tolist() == [100.25, 99.5]
    assert reading.downs.tolist() == [2, 0]
    np.testing.assert_array_equal(reading.gauges, [[1, np.nan]])


def test_what_is_written_is_still_version_1():
    assert REPORT[:3] == VERSION_1[:3]
    old = zlib.decompress(VERSION_1[3:])
    start = old.index(b'{"source"')
    without_types = re.sub(rb',"port_types":\[.*?\]', b"", BODY)  # Older daemons ignore this key.
    assert without_types[: start - 4] == old[: start - 4]  # The layout's length comes between.
    assert without_types[start:] == old[start:]


def test_a_report_carries_firmware_length_and_month():
    details = {0: Details(Module(firmware="1.2", length_m=3, made="2025-03"), firmware="28.1.2")}
    report = encode(HEAD, [pack("sysfs", replace(BATCH, details=details), np.uint64([2, 0]))])
    assert decode(report, {})[1][0].layout.details == details


def test_a_known_layout_is_not_read_again():
    layout = decode(REPORT, {})[1][0].layout
    assert decode(REPORT, {layout.digest: layout})[1][0].layout is layout


def test_keys_from_a_later_agent_are_skipped():
    text = json.dumps(HEAD.model_dump() | {"mood": "fine"}).encode()
    assert decode(zipped(struct.pack("<I", len(text)) + text), {}) == (HEAD, [])


@pytest.mark.parametrize(
    ("payload", "error"),
    [
        pytest.param(b"", ParseError, id="empty"),
        pytest.param(b'{"event": "opened"}', ParseError, id="an alert"),
        pytest.param(REPORT[:-1], ParseError, id="cut short"),
        pytest.param(REPORT + b"x", ParseError, id="too long"),
        pytest.param(zipped(b""), ParseError, id="no head"),
        pytest.param(zipped(struct.pack("<I", 9999) + b"[" * 9999), ParseError, id="deep"),
        pytest.param(zipped(BODY.replace(b"101.0", b"  NaN")), ParseError, id="no time"),
        pytest.param(b"FW\x02" + REPORT[3:], NewerVersionError, id="newer"),
        pytest.param(zipped(bytes(MAX_BYTES + 1)), OversizedError, id="huge when unzipped"),
    ],
)
def test_what_is_not_a_report_is_refused(payload, error):
    with pytest.raises(ParseError) as refusal:
        decode(payload, {})
    assert refusal.type is error


@pytest.mark.parametrize("inside", [False, True])
@given(at=st.integers(0, len(BODY)), cut=st.booleans(), junk=st.binary(max_size=8))
def test_a_garbled_report_raises_nothing_but_a_parse_error(inside, at, cut, junk):
    data = BODY if inside else REPORT
    at %= len(data)
    data = data[:at] + junk + (b"" if cut else data[at + len(junk) :])
    with suppress(ParseError):
        for reading in decode(zipped(data) if inside else data, {})[1]:
            assert np.isfinite(reading.time).all()
