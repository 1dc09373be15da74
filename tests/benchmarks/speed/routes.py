"""The check of forwarding tables: on the lab beside dumping them, and on a very large fabric."""

import time
from itertools import product

import numpy as np

from fabwatch.engine.ingest.addresses import book_from_files
from fabwatch.model.routes import ForwardingTable, Routes
from fabwatch.model.topology import Link, Node, Port, Role, Topology
from fabwatch.runtime.files import load_routes, load_topology
from tests import iblab
from tests.benchmarks.speed.measuring import Result, faster, fresh, in_turn, resident
from tests.support.routed import check_routes

_PODS, _LEAVES, _HOSTS, _MIDDLES, _CORES = 40, 24, 40, 16, 25  # Each within the one before.


def _check(book, routes, lids):
    check = check_routes(book.wiring, routes, np.ones(len(book.wiring), np.float32), lids, 3)
    assert (check.faults, check.gaps) == ([], [])
    return check


def _large():
    """Check a three-level fat tree of 2,000 switches, in which each host's LID is its place."""
    lids = np.arange(40_001)
    pod, leaf, host = np.unravel_index((lids - 1) % 38_400, (_PODS, _LEAVES, _HOSTS))
    links, tables = [], {}

    def cable(a, one, b, other):
        links.append(Link(Port(a, str(one)), Port(b, str(other))))

    for p, x in product(range(_PODS), range(_LEAVES)):
        tables[f"l{p}.{x}"] = np.where((pod == p) & (leaf == x), host, _HOSTS + lids % _MIDDLES)
        tables[f"l{p}.{x}"] = tables[f"l{p}.{x}"].astype(np.uint8)
        for h in range(_HOSTS):
            cable(f"l{p}.{x}", h + 1, f"h{(p * _LEAVES + x) * _HOSTS + h + 1}", 1)
    for p, m in product(range(_PODS), range(_MIDDLES)):
        tables[f"m{p}.{m}"] = np.where(pod == p, leaf, _LEAVES + lids % _CORES).astype(np.uint8)
        for x in range(_LEAVES):
            cable(f"m{p}.{m}", x + 1, f"l{p}.{x}", _HOSTS + m + 1)
        for c in range(_CORES):
            cable(f"m{p}.{m}", _LEAVES + c + 1, f"c{m}.{c}", p + 1)
            tables.setdefault(f"c{m}.{c}", pod.astype(np.uint8))
    names = dict.fromkeys(port.node for link in links for port in link[:2])
    nodes = tuple(Node(x, Role.SWITCH if x in tables else Role.HOST) for x in names)
    book = book_from_files(Topology(nodes, tuple(links)), None)
    known = np.array([0 if x.node in tables else int(x.node[1:]) for x in book.wiring.ports])
    routes = Routes(tuple(ForwardingTable(x, None, out + 1) for x, out in tables.items()))
    before, began = resident(field="VmHWM"), time.perf_counter()
    check = _check(book, routes, known)
    return check.switches, time.perf_counter() - began, resident(field="VmHWM") - before


def measure(folder):
    with iblab.Lab.start(iblab.Topology(leaves=32, spines=16, hosts=127, hcas=8)) as lab:
        (folder / "cabling").write_text(lab.run(["ibnetdiscover"]).stdout)
        book = book_from_files(load_topology(folder / "cabling"), None)
        for argv in (["dump_fts", "-n"], ["dump_fts"]):
            dumping, checking = in_turn(
                5,
                lambda argv=argv: (folder / "tables").write_text(lab.run(argv).stdout),
                lambda: _check(book, load_routes(folder / "tables"), book.lids),
            )
            work = f"Parse and check the tables of 4,080 lab ports, beside `{' '.join(argv)}`"
            yield faster(work, dumping / checking, 1, f"{checking:.2f} s, {dumping:.2f} s")
    switches, seconds, memory = fresh(_large)
    work = f"Check {switches:,} tables of 40,000 LIDs"
    yield Result(work, f"{seconds:.1f} s, and {memory >> 20} MiB more")
