"""Explains why the fabric cannot be reached, and what to do about it."""

import os
from pathlib import Path

from fabwatch.util.errors import SetupError, SourceError

DEVICES = Path("/dev/infiniband")


def explain(stderr: str, device: str | None, devices: Path = DEVICES) -> SourceError:
    """Find the cause of a failed scan. The tools say only that they cannot open the port."""
    nodes = sorted(devices.glob("umad*"))
    denied = [node for node in nodes if not os.access(node, os.R_OK | os.W_OK, effective_ids=True)]
    if "UMAD port" not in stderr and "ABI version" not in stderr:
        return SourceError(f"ibnetdiscover failed: {stderr.strip().splitlines()[0][:200]}")
    if denied:
        return SetupError(
            f"no permission to open {denied[0]}; run as root, or give fabwatch's user read and"
            f" write access to {devices}/umad*"
        )
    if not nodes and "ABI version" in stderr:
        return SetupError(
            f"{devices}/umad* is missing; check that this host has an InfiniBand adapter,"
            " and run `modprobe ib_umad`"
        )
    return SetupError(
        f"cannot open the InfiniBand port{f' on {device}' if device else ''}; check `device` and"
        f" `port` against `ibstat`, and that fabwatch has permission to use {devices}/umad*"
    )
