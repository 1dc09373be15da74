"""Converts between NumPy and Arrow through their buffers.

Arrow's own conversions import pandas, which would make a small daemon a quarter larger, and
add a quarter of a second to a command.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fabwatch.util.arrays import Bools


def _bits(flags: Bools) -> pa.Buffer:
    return pa.py_buffer(np.packbits(flags, bitorder="little"))


def _flags(bits: pa.Buffer, array: pa.Array) -> Bools:
    flags = np.unpackbits(np.frombuffer(bits, np.uint8), bitorder="little")
    return flags[array.offset : array.offset + len(array)].view(np.bool_)


def to_arrow(values: NDArray[Any], missing: Bools | None = None) -> pa.Array:
    valid = _bits(~missing) if missing is not None and missing.any() else None
    data = _bits(values) if values.dtype == np.bool_ else pa.py_buffer(np.ascontiguousarray(values))
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [valid, data])


def combined(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    if not isinstance(column, pa.ChunkedArray):
        return column
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def to_numpy(column: pa.Array | pa.ChunkedArray, dtype: type) -> NDArray[Any]:
    """Convert a column whose buffer has that `dtype`. Null becomes NaN."""
    if not len(array := combined(column)):
        return np.zeros(0, dtype)
    valid, data = array.buffers()
    if dtype is np.bool_:
        return _flags(data, array)
    values: NDArray[Any] = np.frombuffer(data, dtype, array.offset + len(array))[array.offset :]
    return np.where(_flags(valid, array), values, np.nan) if array.null_count else values


def with_nulls(column: pa.Array, where: pa.Array) -> pa.Array:
    import pyarrow.compute as pc  # A daemon that reads no table does without it.

    return pc.if_else(where, pa.nulls(1, column.type)[0], column)


def texts(values: Iterable[str | None], large: bool = False) -> pa.Array:
    """Build a string array. Set `large` if it may pass 2 GiB when it is joined to others."""
    given = list(values)
    encoded = [value.encode(errors="replace") if value else b"" for value in given]
    offsets = np.zeros(len(encoded) + 1, np.int64 if large else np.int32)
    offsets[1:] = np.fromiter(map(len, encoded), offsets.dtype, len(encoded)).cumsum()
    valid = _bits(np.array([value is not None for value in given])) if None in given else None
    buffers = [valid, pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded))]
    return pa.Array.from_buffers(pa.large_string() if large else pa.string(), len(given), buffers)
