from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import TypeAdapter

from fabwatch.collectors.base import CollectorContext
from fabwatch.config.schema import AnyPace
from fabwatch.model.job import JobThroughput, Measure
from fabwatch.runtime.files import load_pace
from fabwatch.util.errors import InputError

TABLE = """\
Time,Job,Host,Step Seconds,tensor-activity,loss
1970-01-01T00:00:20Z,41,,2.5,,0.3
10,41,gpu01,2,0.4,
30,,gpu02,NaN,0,
"""


def test_a_table_is_read_in_time_order(tmp_path):
    (tmp_path / "pace.csv").write_text(TABLE)
    warnings = []
    assert load_pace(tmp_path / "pace.csv", warnings.append) == (
        JobThroughput(10, Measure.STEP_SECONDS, 2, "41", "gpu01"),
        JobThroughput(10, Measure.TENSOR_ACTIVITY, 0.4, "41", "gpu01"),
        JobThroughput(20, Measure.STEP_SECONDS, 2.5, "41"),
        JobThroughput(30, Measure.TENSOR_ACTIVITY, 0, host="gpu02"),
    )
    assert warnings == [f"{tmp_path}/pace.csv: skipped the unknown column 'loss'"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("time,step_seconds\n1,2\n", "no column named job or host"),
        ("time,job\n1,a\n", "no column named step_seconds or tensor_activity"),
        ("time,job,step_seconds\n1,,2\n", "line 2: expected a job or a host"),
        ("time,job,step_seconds\n,a,2\n", "line 2: time"),
        ("time,job,step_seconds\n1,a,0\n", "line 2: step_seconds"),
        ("time,host,tensor_activity\n1,a,45\n", "line 2: tensor_activity: .* from 0 to 1"),
    ],
)
def test_a_bad_table_is_explained(tmp_path, text, message):
    (tmp_path / "pace.csv").write_text(text)
    with pytest.raises(InputError, match=f"pace.csv: {message}"):
        load_pace(tmp_path / "pace.csv")


@pytest.mark.slow
@given(at=st.integers(0, 120), length=st.sampled_from([0, 1, 5, 999]), junk=st.binary(max_size=4))
def test_a_garbled_table_raises_nothing_but_an_input_error(tmp_path_factory, at, length, junk):
    data, path = TABLE.encode(), tmp_path_factory.getbasetemp() / "garbled-pace"
    path.write_bytes(data[:at] + junk + data[at + length :])
    with suppress(InputError):
        assert all(pace.value >= 0 and (pace.job or pace.host) for pace in load_pace(path))


async def test_each_row_is_given_once(tmp_path):
    path = tmp_path / "pace.csv"
    source = (
        TypeAdapter(AnyPace)
        .validate_python({"type": "file", "path": path})
        .build("file", CollectorContext(lambda: 50, 10))
    )

    async def new(*rows):
        path.write_text("\n".join(["time,job,step_seconds", *rows, ""]))
        return [(pace.time, pace.job) for pace in await source.collect()]

    with pytest.raises(InputError, match="No such file"):
        await source.collect()
    assert await new("10,a,2") == [(10, "a")]
    assert await source.collect() == ()
    assert await new("10,a,2", "20,a,2", "5,late,1") == [(5, "late"), (20, "a")]
    assert await new() == []
    with pytest.raises(InputError, match="line 2"):
        await new("30,a,soon")
    assert await new("20,a,2", "30,a,2") == [(30, "a")]


async def test_a_row_from_the_future_shuts_out_no_later_row(tmp_path):
    path, now = tmp_path / "pace.csv", 50
    settings = TypeAdapter(AnyPace).validate_python({"type": "file", "path": path})
    source = settings.build("file", CollectorContext(lambda: now, 10))
    path.write_text("time,job,step_seconds\n3650,a,2\n")
    assert [pace.time for pace in await source.collect()] == [50]
    assert "60 min ahead" in source.note
    for now in (60, 4000):
        path.write_text(f"{path.read_text()}{now},a,3\n")
        assert [pace.time for pace in await source.collect()] == [now]
