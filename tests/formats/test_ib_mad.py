"""What the simulator cannot show: 64-bit error counters, and NDR and XDR links."""

import struct

import numpy as np
import pytest

from fabwatch.formats.infiniband import ib_mad
from fabwatch.model.batch import MISSING

YES, NO = np.array([True]), np.array([False])


def data(size, *fields):
    row = bytearray(size)
    for offset, layout, value in fields:
        struct.pack_into(">" + layout, row, offset, value)
    return np.frombuffer(bytes(row), np.uint8).reshape(1, size)


NARROW = data(44, (4, "H", 65535), (24, "I", 2**32 - 1), (40, "I", 3))
WIDE = data(176, (8, "Q", 2**40), (72, "Q", 70000), (168, "Q", 2**35))


def read(mask, mask2, wide_answered=YES):
    abilities = ib_mad.parse_abilities(data(8, (2, "H", mask), (4, "I", mask2 << 5 | 19)))
    counters = ib_mad.parse_counters(abilities, (YES, NARROW), (wide_answered, WIDE))
    return [
        None if each.raw[0] == MISSING else "stuck" if each.raw == each.ceiling else each.raw[0]
        for each in map(counters.get, ("symbol_errors", "tx_bytes", "tx_wait_ticks"))
    ]


def test_the_widest_counter_that_a_device_has_is_used():
    assert read(0x0000, 0) == ["stuck", "stuck", None]
    assert read(0x1200, 0) == ["stuck", 2**40, 3]
    assert read(0x1400, 2) == [70000, 2**40, 2**35]


@pytest.mark.parametrize(
    ("name", "narrow", "wide"),
    [
        ("relay_errors", (12, "H", 0xFFFF), 112),
        ("tx_constraint_errors", (16, "B", 0xFF), 128),
        ("rx_constraint_errors", (17, "B", 0xFF), 136),
        ("integrity_errors", (19, "B", 0xF0), 144),
        ("buffer_overruns", (19, "B", 0x0F), 152),
        ("vl15_dropped", (22, "H", 0xFFFF), 160),
    ],
)
def test_each_minor_counter_has_its_own_bits(name, narrow, wide):
    replies = (YES, data(44, narrow)), (YES, data(176, (wide, "Q", 2**40)))
    counters = ib_mad.parse_counters(np.uint8([ib_mad.HAS_WAIT]), *replies)
    assert {x: each.raw == each.ceiling for x, each in counters.items() if each.raw} == {name: True}
    counters = ib_mad.parse_counters(np.uint8([7]), *replies)
    assert {x: each.raw[0] for x, each in counters.items() if each.raw} == {name: 2**40}


def test_a_lost_wide_reply_is_not_replaced_by_the_narrow_one():
    assert read(0x1200, 2, wide_answered=NO) == [None, None, None]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        pytest.param({31: 2, 62: 0x8F, 63: 0x0F}, (1, 1, 4, 400, 400), id="NDR"),
        pytest.param({31: 2, 62: 0x8F, 63: 0x0F, 56: 0x29}, (1, 1, 4, 800, 800), id="XDR"),
        pytest.param({31: 1, 62: 0x8F, 63: 0x0F, 56: 0x29}, (1, 1, 1, 200, 200), id="a plane"),
        pytest.param({31: 16, 62: 0x47, 63: 0x07}, (1, 1, 2, 100, 100), id="a split port"),
        pytest.param({31: 1, 62: 0x47, 63: 0x07}, (1, 1, 1, 50, 200), id="one lane"),
        pytest.param({31: 2, 62: 0x27, 63: 0x07}, (1, 1, 4, 100, 200), id="trained slow"),
        pytest.param({31: 2, 62: 0x27, 63: 0x03}, (1, 1, 4, 100, 100), id="set slow"),
        pytest.param({31: 2}, (1, 1, 4, 40, 40), id="QDR"),
        pytest.param({31: 2, 33: 0x20}, (0, 1, *[np.nan] * 3), id="polling"),
        pytest.param({31: 2, 33: 0x30}, (0, 0, *[np.nan] * 3), id="disabled"),
    ],
)
def test_port_info(fields, expected):
    fields = {30: 0x1F, 33: 0x52, 35: 0x47} | fields
    row = data(64, *((offset, "B", value) for offset, value in fields.items()))
    gauges = ib_mad.parse_port_info(YES, row)
    np.testing.assert_equal([x[0] for name, x in gauges.items() if name != "active"], expected)
    assert np.isnan(list(ib_mad.parse_port_info(NO, row).values())).all()


@pytest.mark.parametrize(
    ("state", "expected"), [(1, (0, np.nan)), (2, (1, 0)), (3, (1, 0)), (4, (1, 1))]
)
def test_a_trained_port_is_active_only_once_a_manager_has_made_it_so(state, expected):
    gauges = ib_mad.parse_port_info(YES, data(64, (32, "B", 0x70 + state), (33, "B", 0x52)))
    np.testing.assert_equal((gauges["up"][0], gauges["active"][0]), expected)


@pytest.mark.parametrize(
    ("corrected", "uncorrected", "expected"),
    [
        pytest.param(900, 0, [900, 0], id="RS-FEC"),
        pytest.param(0, 0, [MISSING, MISSING], id="reserved bytes, without it"),
        pytest.param(2**32 - 1, 4, [2**32 - 1, 4], id="full"),
    ],
)
def test_fec_counters(corrected, uncorrected, expected):
    reply = data(152, (140, "I", 800), (144, "I", uncorrected), (148, "I", corrected))
    assert [each.raw[0] for each in ib_mad.parse_fec(YES, reply).values()] == expected
    assert [each.raw[0] for each in ib_mad.parse_fec(NO, reply).values()] == [MISSING, MISSING]


@pytest.mark.parametrize(("byte", "expected"), [(0x52, (0xAB, 7, 5, "standby", None)), (4, None)])
def test_sm_info(byte, expected):
    assert ib_mad.parse_sm_info(7, bytes(data(21, (0, "Q", 0xAB), (20, "B", byte)))) == expected
