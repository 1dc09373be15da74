"""Parquet. Its rows are numbered as lines, from 1."""

from collections.abc import Iterator, Sequence
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fabwatch.formats.tables.containers.part import TablePart, lacking, no_header
from fabwatch.util.errors import ParseError

MARK = b"PAR1"
PART_ROWS = 1 << 16
MAX_PART_BYTES = 128 << 20


def parts(stream: IO[bytes], required: Sequence[str]) -> Iterator[TablePart]:
    from pyarrow import parquet

    try:
        metadata = parquet.read_metadata(stream)
        groups = [metadata.row_group(at) for at in range(metadata.num_row_groups)]
        file = parquet.ParquetFile(
            stream,
            metadata=metadata,
            read_dictionary=_dictionary_columns(groups),
            pre_buffer=False,
            buffer_size=1 << 18,
        )
        names = file.schema_arrow.names
        if lacking(required, names):
            raise no_header(required, [(None, names)])
        first = 1
        for batch in file.iter_batches(_part_rows(groups), use_threads=False):
            batch.validate(full=True)
            _check_size(sum(map(_decoded_bytes, batch.columns)), len(batch))
            lines = np.arange(first, first + len(batch))
            yield TablePart(names, batch.columns, lines, file_rows=metadata.num_rows)
            first += len(batch)
        if first == 1:
            yield TablePart(names, file.schema_arrow.empty_table().columns, np.arange(0))
    except (pa.ArrowException, OSError, ValueError) as error:
        reason = str(error).partition("\n")[0]
        raise ParseError(f"damaged Parquet: {reason}") from None


def _dictionary_columns(groups: Sequence[Any]) -> list[str]:
    """List the text columns that can stay dictionary-encoded until their size is known."""
    encodings: dict[str, set[str]] = {}
    for chunk in (group.column(at) for group in groups for at in range(group.num_columns)):
        if chunk.physical_type == "BYTE_ARRAY" and "." not in chunk.path_in_schema:
            encodings.setdefault(chunk.path_in_schema, set()).update(chunk.encodings)
    return [
        name
        for name, used in encodings.items()
        if any("DICTIONARY" in x for x in used) and not any("DELTA" in x for x in used)
    ]


def _part_rows(groups: Sequence[Any]) -> int:
    """Choose the rows per part, with fewer for wide rows so that a part stays small."""
    sizes = (x.total_byte_size // max(x.num_rows, 1) + 8 * x.num_columns for x in groups)
    row_bytes: int = max(sizes, default=1)
    _check_size(row_bytes, 1)
    return max(min(PART_ROWS, MAX_PART_BYTES // (4 * row_bytes or 1)), 1)


def _decoded_bytes(cells: Any) -> int:
    """Measure a column's size once decoded, which for a dictionary can be far larger."""
    if not pa.types.is_dictionary(cells.type) or pa.types.is_primitive(cells.type.value_type):
        return int(cells.nbytes)
    return int(pc.sum(pc.binary_length(cells.dictionary).take(cells.indices)).as_py() or 0)


def _check_size(size: int, rows: int) -> None:
    if size > MAX_PART_BYTES:
        limit = f"the limit of {MAX_PART_BYTES >> 20} MiB"
        raise ParseError(f"{rows:,} of its rows hold over {limit}; leave out its long texts")
