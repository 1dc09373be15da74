"""Infers a missing subnet manager from one reading of the ports' logical states."""

import numpy as np

from fabwatch.util.arrays import Doubles, Floats


def no_manager(active: Floats | Doubles, sm_lid: Floats | Doubles, links: int) -> str | None:
    """Say why no manager seems to run, given that this many links are in Init or Armed.

    Ports stay Active after their manager stops, so None does not prove that one runs.
    """
    if not links or np.any(active == 1):
        return None
    if np.any(sm_lid == 0) and not np.any(sm_lid > 0):
        return "No subnet manager has reached these ports: none is Active, and their SM LID is 0"
    return "No subnet manager seems to be running: no port is Active" if links > 1 else None
