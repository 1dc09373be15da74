"""The words for an estimate."""

import pytest

from fabwatch.model.estimate import Range
from fabwatch.model.wording import range_text


@pytest.mark.parametrize(
    ("estimate", "text"),
    [
        (Range(0.047, 0.12, 0.16), "12% (4.7% to 16%)"),
        (Range(0.169, 0.17, 0.171), "17%"),
        (Range(0, 0, 0.006), "0% (perhaps 0.6%)"),
        (Range(0, 0.061, 0.061), "6.1% (perhaps 0%)"),
    ],
)
def test_a_range_never_repeats_its_value(estimate, text):
    assert range_text(estimate.to_json(), 100, "%") == text
