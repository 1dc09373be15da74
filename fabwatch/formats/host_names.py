"""What a host is called, whichever source names it."""

import re

_ADDRESS = re.compile(r"[\d.]+")


def short_host(name: str) -> str:
    return name if _ADDRESS.fullmatch(name) else name.partition(".")[0] or name
