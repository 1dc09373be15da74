"""Tells systemd that the service is ready and alive. Anywhere else it does nothing."""

import contextlib
import os
import socket


def notify(message: str) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as out:
            out.setblocking(False)
            out.sendto(message.encode(), "\0" + address[1:] if address[0] == "@" else address)
