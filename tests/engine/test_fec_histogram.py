import numpy as np
import pandas as pd
import pytest

from fabwatch.engine.detectors.fec_histogram import predict_uncorrectable
from tests.support.rig import Rig

PORT = "l0:1"


def test_a_straight_tail_is_extended_past_what_fec_can_mend():
    bins = np.float32([[10.0 ** (9 - wrong) * (wrong <= 6) for wrong in range(1, 16)]])
    assert predict_uncorrectable(bins)[0] == pytest.approx(1.1111e-7, rel=1e-3)


@pytest.mark.parametrize(("ratio", "expected"), [(0.02, []), (0.7, [("ber_drift", "warning")])])
def test_a_long_tail_warns_at_a_harmless_raw_ber(ratio, expected):
    rig = Rig(hosts=2, rails=1)
    rig.rate(PORT, **{f"fec_bin{wrong}": 2000 * ratio ** (wrong - 1) for wrong in range(1, 16)})
    assert rig.minutes(12).open == expected
    assert np.nanmax(rig.snapshot.gauges["raw_ber"]) < 1e-7
    assert [x.lead.evidence["highest_fec_bin"] for x in rig.snapshot.incidents] == [15] * len(
        expected
    )


def test_real_healthy_histograms_give_their_ber_and_no_alert(samples):
    rows = pd.read_csv(samples / "traces/fec-histograms/histograms.csv", index_col="port")
    bins = rows.loc["Ethernet24"]
    rig = Rig(hosts=2, rails=1)
    rig.rate(PORT, rx_bits=bins.sum() * 5440 / 60, **{f"fec_{x}": n / 60 for x, n in bins.items()})
    assert rig.minutes(15).events == []
    assert np.nanmax(rig.snapshot.gauges["raw_ber"]) == pytest.approx(2.46e-9, rel=0.01, abs=0)
