"""Finds many literal words in a block of bytes at once, several times as fast as `re` can."""

import re
from collections.abc import Collection

import numpy as np

_STRIDE = 4
_GRAM = 6
_MIN_WORD = _GRAM + _STRIDE - 1  # Wherever such a word starts, it covers a gram that is looked at.
_BITS = 16
# Fibonacci hashing. The shift drops the bytes of a 64-bit load that are past the gram.
_FACTOR = np.uint64((0x9E3779B97F4A7C15 << 8 * (8 - _GRAM)) % 2**64)
_SHIFT = np.uint64(64 - _BITS)


class WordFinder:
    """Hashes the six bytes at every fourth offset, and looks closer where a word has that hash."""

    def __init__(self, words: Collection[bytes]) -> None:
        long = [word for word in words if len(word) >= _MIN_WORD]
        self._short = [re.compile(re.escape(word)) for word in words if len(word) < _MIN_WORD]
        self._words = {
            word[:8]: tuple(each for each in long if each[:8] == word[:8]) for word in long
        }
        self._starts = np.unique(np.frombuffer(b"".join(self._words), "<u8"))
        grams = (word[at : at + _GRAM] + b"\0\0" for word in long for at in range(_STRIDE))
        self._table = np.zeros(1 << _BITS, np.bool_)
        self._table[np.frombuffer(b"".join(grams), "<u8") * _FACTOR >> _SHIFT] = True
        # It is kept, since fresh pages cost more than the hashing.
        self._scratch = np.empty(0, np.uint64)

    def find(self, block: bytes) -> list[int]:
        """Return, in order, the offsets at which a word starts."""
        loads = np.ndarray((len(block),), "<u8", block + bytes(8), strides=(1,))
        if len(self._scratch) < len(sampled := loads[::_STRIDE]):
            self._scratch = np.empty_like(sampled)
        hashes = np.multiply(sampled, _FACTOR, out=self._scratch[: len(sampled)])
        hashes >>= _SHIFT
        near = np.flatnonzero(self._table.take(hashes.view(np.int64))) * _STRIDE
        offsets = (near[:, None] + np.arange(1 - _STRIDE, 1)).ravel().clip(0)
        seen = loads[offsets]
        found = offsets[self._starts.take(self._starts.searchsorted(seen), mode="clip") == seen]
        long = (
            at
            for at in found.tolist()
            if block.startswith(self._words.get(block[at : at + 8], ()), at)
        )
        short = (each.start() for word in self._short for each in word.finditer(block))
        return sorted([*long, *short])
