"""The worker process that calls libibumad, so that a crash or a hang cannot stop the daemon.

It reads pickled requests from its parent on stdin, and answers each with a result or an error.
"""

import os
import pickle
import signal
import struct
import sys
from typing import Any, BinaryIO

from fabwatch.collectors.infiniband.umad import UmadPort
from fabwatch.util.errors import SourceError

LENGTH = struct.Struct("<Q")


def frame(message: object) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return LENGTH.pack(len(body)) + body


def _receive(stream: BinaryIO) -> Any:
    head = stream.read(LENGTH.size)
    if len(head) < LENGTH.size:  # The daemon has gone.
        sys.exit()
    return pickle.loads(stream.read(LENGTH.unpack(head)[0]))


def main() -> None:
    # An orderly exit lets the library release the port.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    # The library prints warnings, which must not land among the answers.
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    port = None
    while True:
        request = _receive(sys.stdin.buffer)
        answer: object = None
        try:
            if port is None:
                port = UmadPort(*request)
            else:
                answer = port.query(*request)
        except SourceError as error:
            answer = error
        answers.write(frame(answer))
        answers.flush()


if __name__ == "__main__":
    main()
