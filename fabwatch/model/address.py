"""Where the daemon listens."""

import re
from typing import NamedTuple


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


DEFAULT_ADDRESS = Address("127.0.0.1", 10490)


def parse_address(value: object) -> Address:
    if isinstance(value, Address):
        return value
    match = re.fullmatch(r"(?:\[([\w:.%]+)\]|([\w.-]+)):([0-9]{1,5})", str(value))
    if not match or int(match[3]) > 65535:
        raise ValueError(f"expected HOST:PORT, such as {DEFAULT_ADDRESS}, got {value!r}")
    return Address(match[1] or match[2], int(match[3]))
