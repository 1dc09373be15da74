"""A stand-in for devices that the simulator lacks, behind the reader of datagrams."""

from collections import Counter

import numpy as np

from fabwatch.collectors.infiniband.direct import DirectReader
from fabwatch.collectors.infiniband.inventory import Inventory
from fabwatch.collectors.infiniband.worker import Limits
from fabwatch.formats.infiniband.ib_mad import Attribute
from fabwatch.formats.infiniband.ib_names import Namer
from fabwatch.formats.infiniband.ibnetdiscover import parse_ibnetdiscover

# ClassPortInfo's CapabilityMask, with CapabilityMask2 above it.
SUMS, WIDE_TRAFFIC, WAIT, FEC, WIDE_ERRORS = 0x100, 0x200, 0x1000, 0x4000, 2 << 16
OLD = SUMS | WIDE_TRAFFIC | WAIT
CURRENT = OLD | WIDE_ERRORS | FEC

# Each counter's byte offset and size, by attribute.
LAYOUTS = {
    Attribute.PORT_COUNTERS: {
        "symbol_errors": (4, 2),
        "link_downs": (7, 1),
        "tx_discards": (14, 2),
        "tx_bytes": (24, 4),
        "tx_wait_ticks": (40, 4),
    },
    Attribute.PORT_COUNTERS_EXTENDED: {
        "tx_bytes": (8, 8),
        "symbol_errors": (72, 8),
        "link_downs": (88, 8),
        "tx_discards": (120, 8),
        "tx_wait_ticks": (168, 8),
    },
    Attribute.PORT_EXTENDED_SPEEDS_COUNTERS: {
        "uncorrected_codewords": (144, 4),
        "corrected_bits": (148, 4),
    },
}


def targets_of(topology):
    """The ports of a lab's topology, as a scan finds them."""
    nodes, lines = topology.nodes, []

    def name(node):
        return f'"{"S" if node.is_switch else "H"}-{node.guid:016x}"'

    for node in (x for x in nodes.values() if x.is_switch):
        own = f'"{node.description}" enhanced port 0 lid {node.lid} lmc 0'
        lines.append(f"\nSwitch {topology.radix} {name(node)} # {own}")
        for port in range(1, topology.radix + 1):
            if peer := topology.peers.get((node.name, port)):
                far = nodes[peer[0]]
                about = f'"{far.description}" lid {far.lid} 4xHDR'
                lines.append(f"[{port}] {name(far)}[{peer[1]}] # {about}")
    return Inventory(Namer(), 1e9).merge(parse_ibnetdiscover("\n".join(lines)), 0)


class Devices(DirectReader):
    """Answers from `counts`, which has each counter by LID and port. `masks` is by LID."""

    def __init__(self, targets, masks, counts=None):
        super().__init__("", None, None, Limits(1, 1, 1, 1), 0)
        shape = targets.lids.max() + 1, targets.numbers.max() + 2
        names = {name: None for layout in LAYOUTS.values() for name in layout}
        self.counts = counts or {name: np.zeros(shape, np.int64) for name in names}
        self.masks, self.targets = np.broadcast_to(masks, shape[0]), targets
        self.sum_limits = {}  # For the counters whose sums stick early, or are left out.
        self.sent = Counter()

    async def open(self):
        pass

    async def sweep(self):
        return await self.counters(self.targets, np.ones(len(self.targets), bool))

    def answers(self, attribute, lids, ports):
        """Which of these queries are answered. A subclass may also change the counts."""
        return np.ones(len(lids), bool)

    async def _call_worker(self, request, seconds):
        attribute, lids, ports, _ = request
        self.sent[attribute] += len(lids)
        answered = self.answers(attribute, lids, ports)
        data, masks = np.zeros((len(lids), attribute.value[2]), np.uint8), self.masks[lids]

        def put(offset, size, values):
            data[:, offset : offset + size] = values.astype(f">u{size}")[:, None].view(np.uint8)

        if attribute is Attribute.CLASS_PORT_INFO:
            put(2, 2, masks & 0xFFFF)
            put(4, 4, masks >> 16 << 5)
        is_sum = ports == 255
        assert (masks[is_sum] & SUMS).all()
        for name, (offset, size) in LAYOUTS.get(attribute, {}).items():
            counts, full = self.counts[name][lids], min(256**size, 2**63) - 1
            sums = np.minimum(counts.sum(axis=1), self.sum_limits.get(name, full))
            own = counts[np.arange(len(lids)), ports * ~is_sum]
            put(offset, size, np.minimum(np.where(is_sum, sums, own), full))
        data[~answered] = 0
        return answered, data
