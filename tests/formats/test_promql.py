import math
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fabwatch.formats.prometheus.promql import parse_vector
from fabwatch.util.errors import ParseError

REPLY = b"""{"status": "success", "data": {"resultType": "vector", "result": [
{"metric": {"host": "a"}, "value": [1.5, "2.5"]}, {"metric": {}, "histogram": [1.5, {}]}]}}"""


def test_what_is_no_number_is_nan():
    number, histogram = parse_vector(REPLY)
    assert number == ({"host": "a"}, 2.5)
    assert math.isnan(histogram.value)


@pytest.mark.parametrize("body", [b"<html>", b"[]", b'{"status": "success", "data": 3}'])
def test_another_server_is_not_mistaken_for_prometheus(body):
    with pytest.raises(ParseError, match="not from Prometheus"):
        parse_vector(body)


@pytest.mark.slow
@given(at=st.integers(0, 170), length=st.sampled_from([0, 1, 5, 999]), junk=st.binary(max_size=4))
def test_a_garbled_reply_raises_nothing_but_a_parse_error(at, length, junk):
    with suppress(ParseError):
        samples = parse_vector(REPLY[:at] + junk + REPLY[at + length :])
        assert all(isinstance(sample.value, float) for sample in samples)
