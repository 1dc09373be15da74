"""Writes Prometheus text column by column, since prometheus-client is slow with many series."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fabwatch.util import arrow

Chunks = Iterator[bytes | memoryview]
Texts = Any  # An Arrow array of strings.

_EXACT = 2.0**62
_ESCAPES = (("\\", "\\\\"), ('"', '\\"'), ("\n", "\\n"))


def texts(values: Sequence[str | None]) -> Texts:
    return arrow.texts(values, large=True)


def labels(**columns: Texts) -> Texts:
    """Format each row's `{name="value",...} `. A null leaves its label out."""
    pairs = []
    for name, values in columns.items():
        for plain, escaped in _ESCAPES:
            values = pc.replace_substring(values, plain, escaped)
        pairs.append(_joined(f'{name}="', values, '"'))
    inside = pc.binary_join_element_wise(*pairs, _scalar(","), null_handling="skip")
    return _joined("{", inside, "} ")


def family(name: str, text: str, rows: Texts, values: NDArray[Any]) -> Chunks:
    """Render one metric, with `rows` from `labels`. An unknown value has no series."""
    known = np.isfinite(values)
    if not known.any():
        return
    if not known.all():
        rows, values = rows.filter(arrow.to_arrow(known)), values[known]
    name, kind = f"fabwatch_{name}", "counter" if name.endswith("_total") else "gauge"
    yield f"# HELP {name} {text}\n# TYPE {name} {kind}\n{name}".encode()
    if np.abs(values).max() < _EXACT and (values == (whole := values.astype(np.int64))).all():
        values = whole  # Whole numbers are written twice as fast.
    # Each line ends with the name that begins the next, which leaves one part fewer to join.
    numbers = arrow.to_arrow(values).cast(pa.large_string())
    lines = pc.binary_join_element_wise(rows, _scalar(f"\n{name}"), numbers)  # The last separates.
    # An Arrow string array already holds its text end to end.
    _, offsets, data = lines.buffers()
    start, end = np.frombuffer(offsets, np.int64)[[lines.offset, lines.offset + len(lines)]]
    yield memoryview(data)[start : end - len(name)]


def info(name: str, text: str, rows: Texts) -> Chunks:
    return family(f"{name}_info", text, rows, np.ones(len(rows), np.int8))


def _joined(*parts: Texts | str) -> Texts:
    columns = (_scalar(each) if isinstance(each, str) else each for each in (*parts, ""))
    return pc.binary_join_element_wise(*columns)


@lru_cache(maxsize=256)
def _scalar(value: str) -> Any:
    return texts([value])[0]
