"""A field whose FEC counters can fill."""

from dataclasses import replace

import numpy as np

from tests.support.field import Field

FULL = 2**32 - 1


class Narrow(Field):
    """Its count of corrected bits has 32 bits, and sticks."""

    def batches(self, source="field"):
        for batch in super().batches(source):
            bits = batch.counters["corrected_bits"]
            bits = replace(bits, raw=np.minimum(bits.raw, np.uint64(FULL)), ceiling=FULL)
            yield replace(batch, counters={**batch.counters, "corrected_bits": bits})
