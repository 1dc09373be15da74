"""The modules in an emulated fabric's ports, and the other components that links share."""

import sys

import numpy as np

from fabwatch.emulator.fabric import EmulatedFabric
from fabwatch.model.topology import Details, Medium, Module
from fabwatch.model.wiring import Wiring
from fabwatch.util.arrays import Indices
from fabwatch.util.errors import InputError

_PORTS_PER_BOARD = 8
# The vendors are invented. The first letter of each begins its parts and serials.
_BATCHES = (
    Module("Aldervane", firmware="46.120.14", made="2024-03"),
    Module("Brightfen", firmware="3.8.2", made="2024-06"),
    Module("Aldervane", firmware="46.140.2", made="2024-11"),
    Module("Corvellis", firmware="1.12.0", made="2025-02"),
    Module("Brightfen", firmware="3.9.0", made="2025-05"),
)
_COPPER_METRES, _HOST_METRES, _TRUNK_METRES = (1.0, 1.5, 2.0), (5.0, 10.0, 20.0), (20.0, 30.0, 50.0)
_ADAPTER_FIRMWARE, _SWITCH_FIRMWARE = "28.41.1000", "31.2012.4036"


def module_of(wiring: Wiring) -> Indices:
    """Return each port's module, named by the first port that it serves.

    A switch's optical module serves two neighbouring ports. A copper cable is one module.
    """
    modules = np.where(wiring.has_medium[Medium.COPPER], wiring.link_of, np.arange(len(wiring)))
    twins = np.flatnonzero(wiring.has_medium[Medium.OPTICAL] & ~wiring.on_host)
    cages = wiring.node_of[twins] * len(wiring) + _positions(wiring, twins) // 2
    _, first, cage = np.unique(cages, return_index=True, return_inverse=True)
    modules[twins] = twins[first[cage]]
    return modules


def module_details(fabric: EmulatedFabric) -> dict[int, Details]:
    """Return each port's module and firmware, by its link's position. A backplane has none."""
    if fabric.technology.is_scale_up:
        return {}
    wiring, details = fabric.wiring, dict[int, Details]()
    on_host = wiring.on_host.tolist()
    run = 4 * fabric.rails  # The ports of two hosts' links, which share twin modules.
    modules = module_of(wiring)
    batches = (_first_joined(wiring, modules) // run % len(_BATCHES)).tolist()
    for port, first in enumerate(modules.tolist()):
        medium = wiring.cables[port & ~1].medium
        twin = medium is Medium.OPTICAL and not on_host[port]
        vendor, _, _, _, firmware, _, made = _BATCHES[batches[port]]
        code = str(vendor)[0]
        part = sys.intern(f"{code}X-{'2X' * twin}400G-{str(medium).upper()}")
        optical = _HOST_METRES if on_host[port & ~1] else _TRUNK_METRES
        metres = (_COPPER_METRES if medium is Medium.COPPER else optical)[port // run % 3]
        length = None if medium is Medium.COHERENT else metres
        module = Module(vendor, part, f"{code}S{first:08}", medium, firmware, length, made)
        own = _ADAPTER_FIRMWARE if on_host[port] else _SWITCH_FIRMWARE
        details[port] = Details(module, firmware=own)
    return details


def _first_joined(wiring: Wiring, modules: Indices) -> Indices:
    """Return the first port that links and twin modules join each port to. They share a batch."""
    first = wiring.link_of
    while True:
        lowest = first.copy()
        np.minimum.at(lowest, modules, np.minimum(first, first[wiring.far]))
        if (lowest[modules] == first).all():
            return first
        first = lowest[modules]


def sharing(wiring: Wiring, port: int, component: str) -> Indices:
    """Return the ports in the same component as `port`, such as its module or its rack."""
    node = wiring.node_of[port]
    own = wiring.ports_of(node)
    match component:
        case "module":
            modules = module_of(wiring)
            return own[np.flatnonzero(modules[own] == modules[port])]
        case "board":
            boards = _positions(wiring, own) // _PORTS_PER_BOARD
            return own[np.flatnonzero(boards == boards[np.argmax(own == port)])]
        case "switch":
            return own
        case "circuit_switch":
            switches = {x: y.circuit.switch for x, y in wiring.cables.items() if y.circuit}
            if (switch := switches.get(port & ~1)) is None:
                raise InputError('a circuit switch is only on a trunk of the "ocs" fabric')
            return np.array([x + port % 2 for x, name in switches.items() if name == switch])
        case "rack" | "room":
            places = _racks(wiring) if component == "rack" else _rooms(wiring)
            return np.flatnonzero(places[wiring.node_of] == places[node])
    return np.arange(len(wiring))


def _positions(wiring: Wiring, switch_ports: Indices) -> Indices:
    return np.array([int(wiring.ports[port].port) - 1 for port in switch_ports.tolist()], np.intp)


def _racks(wiring: Wiring) -> Indices:
    return np.unique([node.rack or "" for node in wiring.nodes], return_inverse=True)[1]


def _rooms(wiring: Wiring) -> Indices:
    """Return each node's room. Each of the two has half the hosts' and the switches' racks."""
    racks = _racks(wiring)
    rooms = np.zeros_like(racks)
    for nodes in (wiring.is_host, ~wiring.is_host):
        rooms[nodes] = racks[nodes] > (racks[nodes].min() + racks[nodes].max()) / 2
    return rooms
