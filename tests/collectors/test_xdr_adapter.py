"""A multi-plane adapter's two devices, with stand-ins for libibumad and the commands."""

import ctypes
import errno
import struct
from collections import deque
from functools import partial

import numpy as np
import pytest

from fabwatch.collectors.base import CollectorContext
from fabwatch.collectors.commands import Output
from fabwatch.collectors.infiniband import diags, discovery
from fabwatch.collectors.infiniband.collector import InfinibandSettings
from fabwatch.collectors.infiniband.direct import DirectReader
from fabwatch.collectors.infiniband.local_port import DevicePair, find_pair
from fabwatch.collectors.infiniband.worker import Limits, UmadPort
from fabwatch.formats.infiniband.ib_mad import Attribute
from fabwatch.util.errors import SetupError, SourceError
from tests.support import xdr

PAIR = DevicePair("mlx5_1", "smi0", xdr.PLANES)
PORTS = {near[:2]: (near, far) for ports in xdr.nodes() for near, far, _ in ports}


class Library:
    """As in the kernel, mlx5_1 refuses subnet management and smi0 refuses the rest."""

    def __init__(self):
        self.opened, self.replies, self.statuses, self.sent = [], {}, deque(), []
        self.symbol_errors = {}

    def umad_init(self):
        pass

    def umad_size(self):
        return 64

    def umad_open_port(self, device, port):
        self.opened.append((device, port))
        return len(self.opened) - 1

    def umad_register(self, fd, management_class, *_):
        if self.opened[fd][0] == (b"smi0" if management_class == 4 else b"mlx5_1"):
            ctypes.set_errno(errno.EPROTONOSUPPORT)
            return -errno.EPERM
        return management_class

    def umad_send(self, fd, agent, request, *_):
        request = ctypes.string_at(request, 320)
        mad = bytearray(request[64:])
        self.sent.append(struct.unpack_from(">IIH", request, 20))
        assert mad[1] == agent != 1
        if agent == 0x81:
            at = 0x310, self.opened[fd][1]
            assert not mad[7] or mad[129] == at[1]
            for port in mad[129 : 129 + mad[7]]:
                at = PORTS[at[0], port][1][:2]
            assert not mad[23] or (at[0], mad[23]) in PORTS
            mad[4], mad[94:98], mad[120] = 0x80, (0x1F, 1, 4, 0x52), 0x29  # 1x XDR, and Active.
        elif self.statuses:
            mad[5] = self.statuses.popleft()
            struct.pack_into(">H2xII", mad, 92, 77, 5, 0x1234)
        elif mad[17] == 0x12:
            struct.pack_into(">H", mad, 68, self.symbol_errors.get((self.sent[-1][2], mad[65]), 0))
        mad[3] = 0x81
        self.replies.setdefault(fd, deque()).append(bytes(64) + mad)
        return 0

    def umad_recv(self, fd, reply, *_):
        reply.raw = self.replies[fd].popleft()
        return 0


@pytest.fixture
def library(monkeypatch):
    library = Library()
    monkeypatch.setattr(ctypes, "PyDLL", lambda *_, **__: library)
    return library


@pytest.fixture
def root(tmp_path):
    devices = (
        ("mlx5_0", 1, 1, "Ethernet"),
        ("mlx5_1", 2, 1, "InfiniBand"),
        ("smi0", 2, 4, "InfiniBand"),
    )
    for name, guid, ports, layer in devices:
        for number in range(1, ports + 1):
            (port := tmp_path / name / f"ports/{number}").mkdir(parents=True)
            (port / "link_layer").write_text(f"{layer}\n")
            (port / "state").write_text("4: ACTIVE\n")
        (tmp_path / name / "node_guid").write_text(f"0200:0000:0000:000{guid}\n")
    return tmp_path


@pytest.fixture
def build(monkeypatch, root, library):
    """Builds a collector on a host with infiniband-diags 44, where only ibnetdiscover works."""

    async def run(tool, *argv, seconds):
        assert argv[:2] == ("-C", "smi0")
        if tool == "ibnetdiscover":
            return Output(0, xdr.ibnetdiscover(planes=[int(argv[3])], rate="1x???"), "")
        return Output(255, f"{tool}: iberror: failed: Failed to open 'smi0' port '0'", "")

    async def open_here(reader):
        reader.port = UmadPort(*reader._opening, reader.pair)

    async def call_here(reader, request, seconds):
        return reader.port.query(*request)

    monkeypatch.setattr(diags.commands, "find_tool", lambda name, _: name)
    monkeypatch.setattr(diags.commands, "run", run)
    monkeypatch.setattr(discovery, "find_pair", partial(find_pair, root=root))
    monkeypatch.setattr(DirectReader, "open", open_here)
    monkeypatch.setattr(DirectReader, "_call_worker", call_here)
    return lambda **keys: InfinibandSettings(**keys).build("ib", CollectorContext(lambda: 0, 10))


def test_either_device_names_the_pair(root):
    pairs = [find_pair(device, root) for device in (None, "mlx5_1", "smi0", "mlx5_0", "absent")]
    assert pairs == [PAIR, PAIR, PAIR, None, None]
    assert find_pair(None, root / "absent") is None


async def test_every_plane_is_scanned_and_read(build, library):
    library.symbol_errors = {(xdr.end("gpu02", 0, 3).lid, 3): 7}
    collector = build()
    batch = await collector.collect()
    await collector.close()
    assert len(batch.topology.links) == 4
    assert list(batch.gauges["speed_gbps"]) == list(batch.gauges["max_speed_gbps"]) == [800] * 8
    errors = zip(batch.ports, batch.counters["symbol_errors"].raw, strict=True)
    assert {str(port): count for port, count in errors if count} == {"gpu02:mlx5_0": 7}
    assert batch.managers is None
    assert collector.note.endswith("multi-plane XDR needs infiniband-diags 56 or later")


async def test_the_commands_are_refused_with_the_reason(build):
    collector = build(method="commands")
    with pytest.raises(SetupError, match="cannot read every plane"):
        await collector.collect()
    await collector.close()


def test_a_refusal_gives_the_systems_own_reason(library):
    with pytest.raises(SourceError, match="mlx5_1 for subnet management: Protocol not supported"):
        UmadPort("", "mlx5_1", None, Limits(1, 1, 1, 1), 0, None)


@pytest.mark.parametrize(
    ("statuses", "answered", "last"),
    [
        pytest.param([1, 1], True, (1, 0x80010000, 9), id="busy"),
        pytest.param([2], True, (5, 0x1234, 77), id="redirected"),
        pytest.param([1] * 99, False, (1, 0x80010000, 9), id="always busy"),
        pytest.param([0x0C], False, (1, 0x80010000, 9), id="unsupported"),
    ],
)
def test_a_busy_or_redirecting_device_is_asked_again(library, statuses, answered, last):
    library.statuses += statuses
    port = UmadPort("", None, None, Limits(1, 1, 1, 1), 0, PAIR)
    assert port.query(Attribute.PORT_COUNTERS, np.array([9]), np.array([1]), None)[0] == answered
    assert library.sent[-1] == last
    assert len(library.sent) <= 3
