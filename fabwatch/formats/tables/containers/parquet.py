"""Parquet. Its rows are numbered as lines, from 1."""

from collections.abc import Iterator, Sequence
from typing import IO

import numpy as np
import pyarrow as pa

from fabwatch.formats.tables.containers.part import Part, lacking, no_header
from fabwatch.model.errors import ParseError

MARK = b"PAR1"
PART_ROWS = 1 << 16


def parts(stream: IO[bytes], required: Sequence[str]) -> Iterator[Part]:
    from pyarrow import parquet

    try:
        file = parquet.ParquetFile(stream, pre_buffer=False, buffer_size=1 << 18)
        names = file.schema_arrow.names
        if lacking(required, names):
            raise no_header(required, [(None, names)])
        first = 1
        for batch in file.iter_batches(PART_ROWS, use_threads=False):
            batch.validate(full=True)
            yield Part(names, batch.columns, np.arange(first, first + len(batch)))
            first += len(batch)
        if first == 1:
            yield Part(names, file.schema_arrow.empty_table().columns, np.arange(0))
    except (pa.ArrowException, OSError, ValueError) as error:
        reason = str(error).partition("\n")[0]
        raise ParseError(f"damaged Parquet: {reason}") from None
