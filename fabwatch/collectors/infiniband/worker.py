"""The worker process that sends pipelined management datagrams through libibumad.

The library blocks, and its crash or hang must not stop the daemon. The worker reads pickled
requests from its parent on stdin, and answers each with a result or an error.
"""

import ctypes
import errno
import os
import pickle
import signal
import struct
import sys
from collections import deque
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from fabwatch.formats.infiniband.ib_mad import PERFORMANCE_CLASS, SUBNET_CLASS, Attribute
from fabwatch.util.arrays import Bools, Bytes, Indices
from fabwatch.util.errors import SourceError

_MAD_SIZE, _M_KEY, _DATA = 256, 24, 64
_GET, _REPLY = 0x01, 0x81
_GSI_KEY = 0x80010000
_UNDERSTANDS_EXTENDED_SPEEDS = 1 << 31
_GIVE_UP_AFTER = 4  # Timeouts from a node that has answered nothing: a dead switch has many ports.
_SUBNET_PER_NODE = 2  # These travel without flow control, and a switch drops what it cannot hold.
LENGTH = struct.Struct("<Q")


class Limits(NamedTuple):
    in_flight: int
    per_node: int
    timeout_ms: int
    retries: int


class Pipeline:
    """Chooses the next query, within a total limit and a limit for each node."""

    def __init__(self, lids: list[int], in_flight: int, per_node: int) -> None:
        self._lids, self._cap = lids, in_flight
        self._waiting: dict[int, deque[int]] = {}
        for query, lid in enumerate(lids):
            self._waiting.setdefault(lid, deque()).append(query)
        # A node has one turn for each query that it may have in flight.
        self._turns = deque(
            lid
            for turn in range(per_node)
            for lid, queries in self._waiting.items()
            if len(queries) > turn
        )
        self._timeouts: dict[int, int] = {}
        self._alive: set[int] = set()
        self.in_flight: set[int] = set()

    def next(self) -> int | None:
        while self._turns and len(self.in_flight) < self._cap:
            if queries := self._waiting[self._turns.popleft()]:
                self.in_flight.add(query := queries.popleft())
                return query
        return None

    def done(self, query: int, answered: bool) -> None:
        self.in_flight.remove(query)
        lid = self._lids[query]
        if answered:
            self._alive.add(lid)
        elif lid not in self._alive:
            self._timeouts[lid] = self._timeouts.get(lid, 0) + 1
            if self._timeouts[lid] >= _GIVE_UP_AFTER:
                self._waiting[lid].clear()
        if self._waiting[lid]:
            self._turns.append(lid)


class UmadPort:
    def __init__(
        self, library: str, device: str | None, port: int | None, limits: Limits, m_key: int
    ) -> None:
        try:
            self._library = ctypes.CDLL(library)
        except OSError:
            raise SourceError(f"{library} cannot be loaded (package libibumad3)") from None
        self._limits, self._m_key, self._next_id = limits, m_key, 0
        self._library.umad_init()
        self._fd = self._library.umad_open_port(device and device.encode(), port or 0)
        _check(self._fd, "open the port")
        self._agents = {}
        for management_class in (PERFORMANCE_CLASS, SUBNET_CLASS):
            agent = self._library.umad_register(self._fd, management_class, 1, 0, None)
            self._agents[management_class] = _check(agent, "register with the port")
        self._header = self._library.umad_size()  # It grows when the port is opened.

    def query(self, attribute: Attribute, lids: Indices, ports: Indices) -> tuple[Bools, Bytes]:
        """Query one port at each LID. Return which answered, and a row of data for each."""
        management_class, _, size = attribute.value
        limits, header, fd = self._limits, self._header, self._fd
        is_subnet = management_class == SUBNET_CLASS
        per_node = min(limits.per_node, _SUBNET_PER_NODE) if is_subnet else limits.per_node
        lid_of, port_of = lids.tolist(), ports.tolist()
        pipeline = Pipeline(lid_of, limits.in_flight, per_node)
        # Fresh ids, so that a late reply to an earlier call matches nothing.
        first = self._next_id if self._next_id + len(lids) < 1 << 32 else 0
        self._next_id = first + len(lids)

        request = build_request(attribute, header, self._m_key)
        reply = ctypes.create_string_buffer(header + _MAD_SIZE)
        reply_bytes, length = memoryview(reply).cast("B"), ctypes.c_int()
        read_reply = struct.Struct(f">4xI{header - 8}x3xBH6xI").unpack_from
        length_pointer, agent = ctypes.byref(length), self._agents[management_class]
        send, receive = self._library.umad_send, self._library.umad_recv
        wait_ms = limits.timeout_ms * (limits.retries + 1) + 2000
        answered, data = np.zeros(len(lids), np.bool_), bytearray(len(lids) * size)
        start, end = header + _DATA, header + _DATA + size
        while True:
            while (query := pipeline.next()) is not None:
                struct.pack_into(">H", request, 28, lid_of[query])
                struct.pack_into(">I", request, header + 12, first + query)
                if is_subnet:
                    modifier = port_of[query] | _UNDERSTANDS_EXTENDED_SPEEDS
                    struct.pack_into(">I", request, header + 20, modifier)
                else:
                    request[start + 1] = port_of[query]
                if send(fd, agent, request, _MAD_SIZE, limits.timeout_ms, limits.retries) < 0:
                    pipeline.done(query, answered=False)
            if not pipeline.in_flight:
                return answered, np.frombuffer(data, np.uint8).reshape(len(lids), size)
            length.value = _MAD_SIZE
            _check(receive(fd, reply, length_pointer, wait_ms), "receive from the port")
            lost, method, refused, transaction = read_reply(reply_bytes)
            query = transaction - first
            if query in pipeline.in_flight:
                # A lost datagram comes back as the request itself, which would read as all zeros.
                arrived = not lost and method == _REPLY
                pipeline.done(query, arrived)
                if arrived and not refused:
                    answered[query] = True
                    data[query * size : (query + 1) * size] = reply_bytes[start:end]


def build_request(attribute: Attribute, header: int, m_key: int) -> ctypes.Array[ctypes.c_char]:
    """Build a request with no address yet. The datagram follows the library's `header` bytes."""
    management_class, attribute_id, _ = attribute.value
    request = ctypes.create_string_buffer(header + _MAD_SIZE)
    struct.pack_into(">BBBB12xH", request, header, 1, management_class, 1, _GET, attribute_id)
    if management_class == PERFORMANCE_CLASS:
        struct.pack_into(">II", request, 20, 1, _GSI_KEY)
    else:
        struct.pack_into(">Q", request, header + _M_KEY, m_key)
    return request


def _check(result: int, action: str) -> int:
    if result < 0:
        reason = os.strerror(errno.EIO if result == -1 else -result)
        raise SourceError(f"libibumad cannot {action}: {reason}")
    return result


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
