import dataclasses

import pytest

from fabwatch.model.estimate import Range
from fabwatch.util.records import replace


def test_replace_copies_a_record_as_the_standard_library_does():
    original = Range(1, 2, 3)
    assert replace(original, high=5, low=0) == dataclasses.replace(original, high=5, low=0)
    assert {original: "kept"}[Range(1, 2, 3)] == "kept"


def test_a_copy_is_validated_too():
    with pytest.raises(ValueError, match="low <= expected"):
        replace(Range(1, 2, 3), low=9)
