"""Names as people give them to choose nodes: shell patterns, Slurm host lists, or both at once."""

from collections.abc import Iterable

from fabwatch.formats.hostlist import expand
from fabwatch.util.errors import ParseError

MAX_NAMES = 50_000


def parse_patterns(texts: Iterable[str]) -> tuple[str, ...]:
    patterns: dict[str, None] = {}
    for text in texts:
        patterns[text] = None  # A name may itself hold a space or a comma.
        try:
            patterns |= dict.fromkeys(expand(text, MAX_NAMES))
        except ParseError:
            if not any(map(str.isalpha, text.partition("[")[2].partition("]")[0])):
                raise
        if len(patterns) > MAX_NAMES:
            raise ParseError(
                f"that names more than {MAX_NAMES:,} nodes; use a pattern such as gpu*"
            )
    # As a shell pattern, gpu[01-04] would match gpu1.
    return tuple(x for x in patterns if "[" not in x or not x.partition("[")[2][:1].isdigit())
