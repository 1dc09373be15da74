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
from collections import Counter, defaultdict, deque
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from fabwatch.collectors.infiniband.local_port import DevicePair
from fabwatch.formats.infiniband.ib_mad import (
    DIRECTED_CLASS,
    PERFORMANCE_CLASS,
    SUBNET_CLASS,
    Attribute,
)
from fabwatch.util.arrays import Bools, Bytes, Indices, which
from fabwatch.util.errors import SourceError

_MAD_SIZE = 256
# Offsets in a datagram.
_HOP_COUNT, _ID, _ATTRIBUTE, _MODIFIER, _M_KEY = 7, 12, 16, 20, 24
_DIRECTED_LIDS, _DATA, _PATH = 32, 64, 128
_ADDRESS = 20  # In the library's header: the queue pair, its key, the LID and the service level.
_REDIRECTION = struct.Struct(">25xB2xH2xII")  # In ClassPortInfo: the same, in another order.
_GET, _REPLY = 0x01, 0x81
_BUSY, _REDIRECT, _DIRECTION = 1, 2, 0x8000  # In a reply's status.
_ANY_LID = 0xFFFF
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
    """Chooses the queries to send, within a total limit and a limit for each node."""

    def __init__(self, lids: list[int], in_flight: int, per_node: int) -> None:
        self._lids = lids
        self._waiting = defaultdict[int, list[int]](list)  # By LID, the next query last.
        for query in reversed(range(len(lids))):
            self._waiting[lids[query]].append(query)
        # A node has one turn for each query that it may have in flight.
        self._turns, queues = deque[list[int]](), [*reversed(self._waiting.values())]
        for turn in range(per_node):
            self._turns += (queues := [x for x in queues if len(x) > turn])
        self._timeouts = Counter[int]()
        self._alive: set[int] = set()
        self.ready = [self._turns.popleft().pop() for _ in range(min(in_flight, len(self._turns)))]
        self.in_flight = set(self.ready)

    def done(self, query: int, answered: bool, again: bool = False) -> None:
        """End a query, and add the next to `ready`. A turn lasts until its node has none left."""
        self.in_flight.remove(query)
        queries = self._waiting[lid := self._lids[query]]
        if answered:
            self._alive.add(lid)
        elif lid not in self._alive:
            self._timeouts[lid] += 1
            if self._timeouts[lid] >= _GIVE_UP_AFTER:
                queries.clear()
        if again:  # The node is busy, so the others go first.
            queries.insert(0, query)
            self._turns.append(queries)
            queries = []
        while not queries and self._turns:
            queries = self._turns.popleft()
        if queries:
            self.in_flight.add(query := queries.pop())
            self.ready.append(query)


class UmadPort:
    def __init__(
        self,
        library: str,
        device: str | None,
        port: int | None,
        limits: Limits,
        m_key: int,
        pair: DevicePair | None,
    ) -> None:
        try:
            # There is no other thread, so releasing the GIL in every call would only cost time.
            self._library = ctypes.PyDLL(library, use_errno=True)
        except OSError:
            raise SourceError(f"{library} cannot be loaded (package libibumad3)") from None
        self._limits, self._m_key, self._next_id = limits, m_key, 0
        self._library.umad_init()
        # By management class and plane, a descriptor and an agent. Plane 0 is the whole port.
        self._agents: dict[tuple[int, int], tuple[int, int]] = {}
        if pair:
            self._open(pair.gsi, 1, 0, PERFORMANCE_CLASS)
            for plane in pair.planes:
                self._open(pair.smi, plane, plane, DIRECTED_CLASS)
        else:
            self._open(device, port or 0, 0, PERFORMANCE_CLASS, SUBNET_CLASS, DIRECTED_CLASS)
        self._header = self._library.umad_size()  # It grows when a port is opened.

    def query(
        self, attribute: Attribute, lids: Indices, ports: Indices, routes: list[bytes] | None
    ) -> tuple[Bools, Bytes]:
        """Query one port at each LID, or at the end of each directed route.

        Return which answered, and a row of data for each.
        """
        management_class, _, size = attribute.value
        management_class = DIRECTED_CLASS if routes else management_class
        if (management_class, 0) in self._agents:
            return self._exchange((management_class, 0), attribute, lids, ports, routes)
        assert routes
        # A route starts at its plane's port. An empty one is for this node's own.
        planes = np.array([x[0] if x else port for x, port in zip(routes, ports, strict=True)])
        answered, data = np.zeros(len(lids), np.bool_), np.zeros((len(lids), size), np.uint8)
        for channel in self._agents:
            if channel[0] == DIRECTED_CLASS and (rows := which(planes == channel[1])).size:
                own = lids[rows], ports[rows], [routes[row] for row in rows]
                answered[rows], data[rows] = self._exchange(channel, attribute, *own)
        return answered, data

    def _open(self, device: str | None, port: int, plane: int, *classes: int) -> None:
        where = f"{device} port {port}" if device and port else device or "the port"
        ctypes.set_errno(0)
        fd = _check(self._library.umad_open_port(device and device.encode(), port), f"open {where}")
        for management_class in classes:
            ctypes.set_errno(0)
            agent = self._library.umad_register(fd, management_class, 1, 0, None)
            use = "counters" if management_class == PERFORMANCE_CLASS else "subnet management"
            self._agents[management_class, plane] = fd, _check(agent, f"use {where} for {use}")

    def _exchange(
        self,
        channel: tuple[int, int],
        attribute: Attribute,
        lids: Indices,
        ports: Indices,
        routes: list[bytes] | None,
    ) -> tuple[Bools, Bytes]:
        (fd, agent), size = self._agents[channel], attribute.value[2]
        (in_flight, per_node, timeout_ms, retries), header = self._limits, self._header
        if is_subnet := channel[0] != PERFORMANCE_CLASS:
            per_node = min(per_node, _SUBNET_PER_NODE)
        pipeline = Pipeline(lids.tolist(), in_flight, per_node)
        # Fresh ids, so that a late reply to an earlier call matches nothing.
        first = self._next_id if self._next_id + len(lids) < 1 << 32 else 0
        self._next_id = first + len(lids)

        rows = build_requests(attribute, header, self._m_key, first, lids, ports, routes)
        requests, row_size = (ctypes.c_char * rows.size).from_buffer(rows.data), header + _MAD_SIZE
        reply, length, byref = ctypes.create_string_buffer(row_size), ctypes.c_int(), ctypes.byref
        read_reply = struct.Struct(f">4xI{header - 8}x3xBH6xI{_DATA - 16}x{size}s").unpack_from
        send, receive = self._library.umad_send, self._library.umad_recv
        length_pointer, wait_ms = byref(length), timeout_ms * (retries + 1) + 2000
        answered, data = bytearray(len(lids)), [bytes(size)] * len(lids)
        resent = Counter[int]()
        while True:
            while pipeline.ready:
                request = byref(requests, (query := pipeline.ready.pop()) * row_size)
                if send(fd, agent, request, _MAD_SIZE, timeout_ms, retries) < 0:
                    pipeline.done(query, answered=False)
            if not pipeline.in_flight:
                joined = np.frombuffer(b"".join(data), np.uint8)
                return np.frombuffer(answered, np.bool_), joined.reshape(-1, size)
            length.value = _MAD_SIZE
            if (result := receive(fd, reply, length_pointer, wait_ms)) < 0:
                _check(result, "receive from the port")
            lost, method, status, transaction, answer = read_reply(reply)
            query, status = transaction - first, status & ~_DIRECTION if routes else status
            if query not in pipeline.in_flight:
                continue
            # A lost datagram comes back as the request itself, which would read as all zeros.
            arrived, again = not lost and method == _REPLY, False
            if arrived and not status:
                answered[query], data[query] = True, answer
            elif arrived and status in (_BUSY, _REDIRECT) and resent[query] <= retries:
                resent[query], again = resent[query] + 1, True
                level, lid, queue_pair, key = _REDIRECTION.unpack_from(reply, header + _DATA)
                if status == _REDIRECT and lid and not is_subnet:
                    address = queue_pair & 0xFFFFFF, key, lid, level >> 4
                    struct.pack_into(">IIHB", requests, query * row_size + _ADDRESS, *address)
            pipeline.done(query, arrived, again)


def build_requests(
    attribute: Attribute,
    header: int,
    m_key: int,
    first_id: int,
    lids: Indices,
    ports: Indices,
    routes: list[bytes] | None = None,
) -> Bytes:
    """Build a row for each request. The datagram follows the library's `header` bytes."""
    management_class, attribute_id, _ = attribute.value
    rows = np.zeros((len(lids), header + _MAD_SIZE), np.uint8)

    def put(offset: int, size: int, values: int | Indices) -> None:
        rows[:, offset : offset + size].view(f">u{size}")[:, 0] = values

    rows[:, header : header + 4] = 1, DIRECTED_CLASS if routes else management_class, 1, _GET
    put(header + _ID, 4, first_id + np.arange(len(lids)))
    put(header + _ATTRIBUTE, 2, attribute_id)
    put(_ADDRESS + 8, 2, _ANY_LID if routes else lids)
    if management_class == PERFORMANCE_CLASS:
        put(_ADDRESS, 8, 1 << 32 | _GSI_KEY)  # Queue pair 1, and its key.
        put(header + _DATA + 1, 1, ports)
    else:
        put(header + _M_KEY, 8, m_key)
    if attribute is Attribute.PORT_INFO:
        put(header + _MODIFIER, 4, ports | _UNDERSTANDS_EXTENDED_SPEEDS)
    if routes:
        put(header + _DIRECTED_LIDS, 4, _ANY_LID << 16 | _ANY_LID)
        put(header + _HOP_COUNT, 1, np.array([len(route) for route in routes]))
        rows[:, header + _PATH + 1 : header + _PATH + 64] = np.array(routes, "S63")[:, None].view(
            "B"
        )
    return rows


def _check(result: int, action: str) -> int:
    if result < 0:
        # The library returns -errno, but these two stand for any failure of a system call.
        cause = ctypes.get_errno() if -result in (errno.EPERM, errno.EIO) else 0
        raise SourceError(f"libibumad cannot {action}: {os.strerror(cause or -result)}")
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
