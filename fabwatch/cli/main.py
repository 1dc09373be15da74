"""The `fabwatch` command."""

import os
import sys

from fabwatch.util.errors import FabwatchError
from fabwatch.util.units import printable


def main() -> None:
    if sys.argv[1:2] == ["check"]:  # It runs before every job, so it loads nothing it can spare.
        from fabwatch.cli.check import check

        sys.exit(check(sys.argv[2:]))
    # fabwatch does no linear algebra, and a thread per core would only cost a large node memory.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from fabwatch.util import heap

    heap.tune()
    from fabwatch.cli.app import dispatch

    try:
        sys.exit(dispatch())
    except FabwatchError as error:
        print(f"fabwatch: {printable(str(error))}", file=sys.stderr)
        sys.exit(error.exit_code)
    finally:
        heap.settle()  # Or Python would search all its modules for garbage as it exits.
