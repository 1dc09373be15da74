"""Real mlxlink and UFM output, held to the values that its SOURCES.md gives."""

import pytest

from fabwatch.offline.inspection import inspect
from fabwatch.util.errors import InputError

# The number of ports, and values of the first. None is a value that it must not have.
EXPECTED = {
    "mlxlink/400g-m-c.json": (
        1,
        {"raw_ber": 5e-10, "effective_ber": 0, "temperature_celsius": 61}
        | {"corrected_bits_lane1": 15132549, "rx_power_min_dbm": -9.914, "speed_gbps": 400},
    ),
    "mlxlink/400g-m-c-e.json": (1, {"fec_bin1": 76439959, "fec_bin2": 9232, "fec_bin10": 0}),
    "mlxlink/pcie-eye.json": (0, {}),
    "mlxlink/edited-na-fields.json": (
        1,
        {"up": 1, "bias_ma_lane2": 248.416}
        | dict.fromkeys(["raw_ber", "effective_ber", "corrected_bits", "bias_ma_lane1"]),
    ),
    "mlxlink/edited-status-error.json": (1, {"raw_ber": 5e-10}),
    "mlxlink/ndr-dac-module.txt": (
        1,
        {"speed_gbps": 400, "lanes": 4, "temperature_celsius": None, "rx_power_dbm": None},
    ),
    "mlxlink/hdr100-counters-grep-excerpt.txt": (8, {"lanes": 2, "corrected_bits": 3425407}),
    "mlxlink/400g-counters-ansi-excerpt.txt": (
        1,
        {"raw_ber": 2e-9, "corrected_bits_lane2": 7692183445},
    ),
    "ufm/telemetry-forwarded.json": (6, {"tx_bytes": 4086720, "tx_packets": 14190}),
}
NO_READINGS = "ufm/Field_BER_Thresholds.csv"


@pytest.fixture
def read(samples):
    return lambda name: inspect(samples / "infiniband" / name, 0)


@pytest.mark.parametrize("name", EXPECTED)
def test_values(read, name):
    found, (count, expected) = read(name).to_json(4e-9), EXPECTED[name]
    assert found["format"].startswith(name.partition("/")[0])
    assert len(found["ports"]) == count
    assert {key: found["ports"][0]["values"].get(key) for key in expected} == expected


def test_what_is_no_value_of_one_port(read):
    assert "32G-Gen 5" in read("mlxlink/pcie-eye.json").warnings[0]
    assert "Failed to open device" in read("mlxlink/edited-status-error.json").warnings[0]
    (details,) = read("mlxlink/ndr-dac-module.txt").values.details.values()
    assert details.module[:4] == ("FS", "OSFPFL-400G-PC01", "C2604279049-2", "copper")
    ratios = read("mlxlink/hdr100-counters-grep-excerpt.txt").values.gauges["raw_ber"]
    assert (ratios.min(), ratios.max()) == pytest.approx((4e-9, 1e-7), abs=0, rel=1e-6)
    assert read("ufm/telemetry-forwarded.json").values.time[0] == 1709652347.161873


def test_nvidias_table_of_limits_is_not_taken_for_readings(read):
    with pytest.raises(InputError, match="not a format"):
        read(NO_READINGS)


def test_no_sample_is_left_out(samples):
    files = [x for kind in ("mlxlink", "ufm") for x in (samples / "infiniband" / kind).iterdir()]
    assert {f"{x.parent.name}/{x.name}" for x in files} == {*EXPECTED, NO_READINGS}
