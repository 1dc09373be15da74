"""Remedies as data: a verb and its target. Every action's sentence comes from the table here."""

import re
from collections.abc import Sequence
from enum import IntEnum, StrEnum, auto
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self

from fabwatch.model.topology import Port
from fabwatch.util.memoize import memoized

if TYPE_CHECKING:
    from fabwatch.model.wiring import Wiring


class Stops(IntEnum):
    """What a remedy takes down while it is carried out."""

    NOTHING = 0
    LINK = 1
    HOST = 2


class _Row(NamedTuple):
    sentence: str  # `_sentence` lists the fields that it may use.
    stops: Stops = Stops.NOTHING
    then: str = "If the fault stays,"  # Introduces the next remedy, if there is one.
    brief: str = ""  # Replaces `sentence` after another remedy, which has named the place.


_NOTHING, _LINK, _HOST = Stops.NOTHING, Stops.LINK, Stops.HOST


class Verb(StrEnum):
    """What to do. The names, in lower case, are stored and are published in the API."""

    row: _Row

    def __new__(cls, value: str, row: _Row = _Row("")) -> Self:  # noqa: B008
        verb = str.__new__(cls, value)
        verb._value_, verb.row = value, row
        return verb

    # fmt: off
    # Nothing to do yet.
    WATCH = auto(), _Row("None yet. If {detail}, this becomes a warning.")
    CAPTURE_AGAIN = auto(), _Row("None yet. Take another snapshot, to see if the errors go on.")
    IGNORE_IF_PLANNED = auto(), _Row("None, if this was planned.", then="Otherwise")
    IGNORE_IF_REBOOT = auto(), _Row(
        "None, if this was a reboot. If it goes down again, this becomes a warning.")
    INSPECT_LATER = auto(), _Row("None now. Inspect {place} at the next maintenance.")

    # Cables and modules.
    CHECK_CABLE = auto(), _Row("Check {cable} at {ends}.", then="If it was removed on purpose,")
    CHECK_FOR_BEND = auto(), _Row(
        "Look for a bend in {cable} between {place} and {far}.", then="If there is none,")
    CHECK_COOLING = auto(), _Row(
        "Check the fans and airflow at {place}.", then="If the modules beside it are cool,")
    CHECK_PEER_REBOOT = auto(), _Row("See whether its peer rebooted.", then="If not,")
    CHECK_INTENDED_SPEED = auto(), _Row("Check whether this speed is intended.", then="If not,")
    CHECK_LINE = auto(), _Row(
        "Have the optical line between {place} and {far} checked: its amplifiers, its filters and"
        " the loss of each span.", then="If the line is sound,")
    CLEAN_CONNECTORS = auto(), _Row(
        "Clean the connectors of {cable}, first at {place}, then at {far}.", _LINK)
    CLEAN_AND_CHECK_MODULE = auto(), _Row(
        "Clean the connectors and check the module at {place}.", _LINK)
    CLEAN_AND_RESEAT = auto(), _Row("Clean and reseat {cable}, starting at {place}.", _LINK)
    CLEAN_AND_RETEST = auto(), _Row("Clean and reseat {cable}, and test it again.", _LINK)
    RESEAT_CABLE = auto(), _Row("Reseat {cable} at {ends}.", _LINK)
    RESEAT_BREAKOUT = auto(), _Row("Reseat {cable}.", _LINK)
    RESEAT_MODULES = auto(), _Row("Reseat the module at {place}, then the one at {far}.", _LINK)
    RESEAT_TWIN_MODULE = auto(), _Row("Reseat {place}, and clean its connectors.", _LINK)
    REPLACE_TWIN_MODULE = auto(), _Row("Replace {place}.", _LINK, brief="Replace it.")
    REPLACE_CABLE = auto(), _Row(
        "Replace {cable} between {place} and {far}{detail}.", _LINK, brief="Replace the cable.")
    REPLACE_CABLE_AND_MODULES = auto(), _Row(
        "Replace {cable} and its modules, at {place} and {far}.", _LINK)
    REPLACE_MODULE = auto(), _Row(
        "Replace the module at {place}.", _LINK, then="If its optics are co-packaged,",
        brief="Replace the module.")
    REPLACE_MODULES = auto(), _Row(
        "Replace the module at {place}, then the one at {far}.", _LINK,
        brief="Replace the modules, in the same order.")
    MOVE_TO_SPARE_PORT = auto(), _Row(
        "Move the link to a spare port, first at {place}, then at {far}.", _LINK,
        brief="Move the cable to a spare port.")
    REPAIR_LINK = auto(), _Row("Repair this link.", _LINK)
    ENABLE_LINK = auto(), _Row("Enable the link, if its repair is done.")
    CLEAR_FLAP_PROTECTION = auto(), _Row(
        "After the repair, clear the flap protection that keeps {place} down.", then="First,")
    SILENCE = auto(), _Row("Silence this incident.")
    CALL_VENDOR = auto(), _Row(
        "Call the vendor: the fault is in none of the parts that were tried.",
        brief="Call the vendor.")

    # Circuit switches.
    CHECK_CIRCUIT = auto(), _Row(
        "Check the cross-connect and the insertion loss between {detail}.",
        then="If they are right,")
    SET_CROSS_CONNECTS = auto(), _Row(
        "Connect {detail}, and check their fibres. If the plan is wrong, correct that.", _LINK)
    CHECK_CIRCUIT_SWITCH = auto(), _Row(
        "Check the power, the alarms and the cross-connects of {place}. Leave the modules alone.")

    # Cabling.
    RECABLE_TO_PLAN = auto(), _Row("Connect {detail}. If the plan is wrong, correct that.", _LINK)
    RECABLE_TO_RAILS = auto(), _Row("At {name}, plug {detail}.", _LINK)
    TRACE_CABLE = auto(), _Row("Trace the cable from {place}. Move it, or correct the plan.", _LINK)
    CHECK_MODULE_PART = auto(), _Row("Check that the module at {place} is the right part.")
    CHECK_UPLINKS = auto(), _Row(
        "Look for a dead or missing cable in the empty uplink ports of {name}.")
    CHECK_MISSING_ADAPTER = auto(), _Row(
        "Check the missing adapter and its cable, unless it only has a factory name.")
    RESTORE_LEAF = auto(), _Row(
        "They share {detail}, so the leaf of their missing rail is probably off or cut off."
        " Find it and restore it.")
    FIND_NODES = auto(), _Row(
        "Check that they are on and cabled, and that their descriptions name them.")

    # Hosts, switches and racks.
    POWER_CYCLE = auto(), _Row("Power-cycle {node}.", _HOST)
    REPLACE_INSTANCE = auto(), _Row(
        "Replace the instance {node}, and report it to the cloud provider.", _HOST)
    RESET_GPU = auto(), _Row("Reset {device} of {node}.", _HOST)
    RESET_GPUS = auto(), _Row("Reset the GPUs of {node}, or restart it.", _HOST)
    CHECK_ADAPTER_COOLING = auto(), _Row(
        "Check the fans of {node}, and the airflow over {place}.", then="If they are sound,")
    CHECK_WHAT_HOSTS_SHARE = auto(), _Row(
        "Check what {place} share: a switch tray, power, or a change of driver or firmware.")
    CHECK_FABRIC_MANAGER = auto(), _Row(
        "Check the fabric manager of {detail}, and its log. It is `nvidia-fabricmanager` on the"
        " host, or NMX-C on an NVL72 rack's switches.")
    RESEAT_CARD = auto(), _Row("Reseat the card of {place}.", _HOST, brief="Reseat the card.")
    REPLACE_CARD = auto(), _Row("Replace the card of {place}, or its riser.", _HOST)
    RESEAT_TRAY = auto(), _Row(
        "Reseat the board or tray of {place}.", _HOST, brief="Reseat its board or tray.")
    RESEAT_BOARDS = auto(), _Row("Reseat board {node}, then board {detail}.", _LINK)
    CHECK_DEVICE = auto(), _Row(
        "Check `dmesg` and `lspci` on {node}.", then="If the device was removed on purpose,")
    EXCLUDE_DEVICE = auto(), _Row("Add it to the source's `exclude`.")
    CHECK_POWER = auto(), _Row("Check the power and the log of {place}.")
    CHECK_KERNEL_LOG = auto(), _Row("Check the kernel log of {place}, and its adapters.")
    CHECK_CONSOLE = auto(), _Row("Check the console and the log of {place}.")
    CHECK_SHARED_PARTS = auto(), _Row(
        "Check {name}'s log, fans and power, and any module or tray that these links share.")
    CHECK_RACK = auto(), _Row("Check {place}, and ask whether anyone has been working in it.")
    CHECK_BOARD = auto(), _Row("Check {place}: its seating, its power and its log.")
    CHECK_SWITCH_TRAY = auto(), _Row(
        "Check the log, the power and the seating of {place}. Leave the GPUs alone.")
    RESET_FAR_GPU = auto(), _Row(
        "Find the GPU at the far end of {place}, drain its host, and reset it.")
    RESEAT_TRAYS = auto(), _Row(
        "Reseat that GPU's tray, then {node}, and inspect the cable cartridge.")
    CHECK_ROOM_COOLING = auto(), _Row(
        "Check the cooling of {place}. Leave the modules and cables alone.")
    CHECK_SHARED_POWER = auto(), _Row(
        "Check the power that {detail} share, and ask whether anyone restarted them.")
    CHECK_FAR_ENDS = auto(), _Row(
        "Find where {detail} lead, and check what they share.", then="If it is one cable,")
    CHECK_FABRIC = auto(), _Row(
        "Check the power of the switches, and ask whether anyone is working on the whole fabric."
        " Leave the cables alone.")
    REPLACE_SHARED_PART = auto(), _Row(
        "Replace the part that these links share, in {place}.", _LINK)
    REPLACE_EACH_CABLE = auto(), _Row("Replace the cables of these links, one at a time.", _LINK)

    # Traffic.
    SPREAD_SENDERS = auto(), _Row("Find what is sending to {place}, and spread or throttle it.")
    REBALANCE_ROUTES = auto(), _Row("Turn on adaptive routing at {name}, or rebalance its routes.")
    PLACE_JOBS_CLOSER = auto(), _Row("Place the jobs behind {name} closer together, or add links.")
    CHECK_PCIE = auto(), _Row(
        "Check the PCIe width and speed of the adapter in {place}, and its memory load.")
    RESET_DRIVER = auto(), _Row(
        "Reset the port or driver of {place}, and turn on the pause watchdog at {detail}.", _HOST)
    CONFIRM_STALL = auto(), _Row("Check {detail}, and clear the counters of {name} to confirm it.")
    CHECK_LINK_SPEED = auto(), _Row("Check the speed and width of the link at {place}.")
    CHECK_BUFFERS = auto(), _Row("Check the ports and buffers of {place}.")
    CHECK_ROUTING = auto(), _Row(
        "None while nothing stalls. Check the hashing or routing of {name}.")

    CHECK_RECEIVER = auto(), _Row(
        "Check that {far} takes its traffic: its PCIe link, its driver and its flow control.")
    CHECK_FLOW_CONTROL = auto(), _Row(
        "Check that {place} and {far} agree on which priorities are lossless, and on the MTU.")
    CHECK_ADAPTER = auto(), _Row("Check the firmware, the settings and the kernel log of {place}.")
    CHECK_RAIL_MAP = auto(), _Row(
        "Check which adapter each GPU of {node} uses (`NCCL_IB_HCA`, and the PCIe topology).")
    CHECK_ROUTES = auto(), _Row("Check the routes of {node}, and whether they use {name}.")
    CHECK_PARTITIONS = auto(), _Row("Check the partition keys of {place} and {far}.")
    CHECK_JOB_TRAFFIC = auto(), _Row(
        "Leave the cables alone. Check how job {name} is placed, and its congestion control.")
    CHECK_FABRIC_LOAD = auto(), _Row(
        "Leave the cables alone. Check the fabric's load balancing and congestion control.")

    # Subnet managers.
    START_MANAGER = auto(), _Row(
        "Start the subnet manager{detail}. Until then, leave every cable and host alone.")
    START_MANAGER_IF_NONE = auto(), _Row(
        "Start the subnet manager if `sminfo` finds none. Leave the cables alone.")
    RESTART_MANAGER = auto(), _Row(
        "Restart the subnet manager on {detail}, and compare the managers' priorities and SM_Keys.")
    RECONNECT_MANAGER = auto(), _Row(
        "Bring {detail} back onto the fabric, or start a subnet manager elsewhere."
        " Until then, leave every other cable and host alone.")
    STOP_EXTRA_MANAGER = auto(), _Row(
        "Stop the manager that should not be there, or give them all one SM_Key.")
    READ_MANAGER_LOG = auto(), _Row("Read the log of the manager at {detail}.")
    CHECK_MANAGER = auto(), _Row(
        "Check with `sminfo` that a subnet manager runs, and look for this port in its log."
        " The cable is not the cause. `ibstat` shows a port's state.")

    # Forwarding tables.
    REROUTE = auto(), _Row(
        "Have the subnet manager compute the routes again, with SIGHUP for opensm.")
    RESTORE_PORT = auto(), _Row(
        "Enable or repair {place}, or unplug it so that the manager sees it go down.")
    REWRITE_TABLES = auto(), _Row(
        "Restart the manager, so that it writes the table of {node} anew, and check its root"
        " switches and any routes that it loads from a file.")
    CHANGE_ENGINE = auto(), _Row(
        "Use a routing engine that avoids credit loops, such as updn or ftree, unless virtual"
        " lanes already break this one.")
    RESTORE_ENGINE = auto(), _Row(
        "Read in the manager's log why {detail} gave up, and correct the cabling or the list of"
        " root switches.")
    READ_TABLES = auto(), _Row(
        "Check that `dump_fts` reads every switch. If the tables are from a file, save it again.")

    # Monitoring.
    CLEAR_COUNTERS = auto(), _Row(
        "Clear the counters with {detail}. The link stays up. Other tools see the reset too.")
    CLEAR_AND_WATCH = auto(), _Row("Clear the link's counters.", then="If they rise again,")
    RESTORE_SOURCE = auto(), _Row("Restore source {name}. Until then, what it reports goes unseen.")
    CHECK_SOURCE = auto(), _Row("Check source {name}, and that no other reports the same ports.")
    RESTORE_TARGETS = auto(), _Row(
        "Restore them, or take them out of `targets`. What they report goes unseen.")
    CHECK_NODES = auto(), _Row("Check that these nodes are running and can be reached.")
    CHECK_AGENTS = auto(), _Row(
        "Check that these nodes and their agents are running, and can reach the broker.")
    READ_AGENT_LOG = auto(), _Row(
        "Check the agent's log on these hosts. Until then, what they report goes unseen.")
    CAPTURE_NODES = auto(), _Row("Check that they are running, and save their output again.")
    CHECK_NTP = auto(), _Row("Check NTP on {detail}.")
    EXCLUDE_TRANSIENT_DEVICES = auto(), _Row(
        "Add the devices that come and go to the source's `exclude`, and reload.")
    FREE_DISK_SPACE = auto(), _Row(
        "Make room in fabwatch's state folder. Detection and alerts go on meanwhile.")
    REPORT_BUG = auto(), _Row(
        "Report it, with the traceback from the daemon's log. The failing part's last findings"
        " stay in force, and the other parts keep working.")

    # Actions from state of format 1, which stored only their text.
    STORED_TEXT = auto(), _Row("{detail}")
    STORED_LINK_WORK = auto(), _Row("{detail}", _LINK)
    STORED_HOST_WORK = auto(), _Row("{detail}", _HOST)
    # fmt: on


PartType = Literal[
    "module", "cable", "board", "node", "ports", "nodes", "rack", "room", "job", "fabric", "source",
    "switch_tray", "circuit_switch",
]  # fmt: skip
TargetType = Literal["port", PartType]


class Target(NamedTuple):
    """What a remedy acts on. It holds names and no indices, so it survives a restart."""

    type: TargetType
    name: str
    place: str = ""  # Where a technician finds it, if that says more than `name`.
    port: Port | None = None
    far: str = ""  # The place of the link's other end, if that is known.
    cable: str = ""


class Remedy(NamedTuple):
    verb: Verb
    target: Target | None = None  # None if it acts on no one thing, such as on many nodes.
    detail: str = ""  # Names or commands for the sentence, where the target is not enough.

    def to_json(self) -> dict[str, Any]:
        target = self.target and {"type": self.target.type, "name": self.target.name}
        return {"verb": self.verb, "target": target}


Remedies = tuple[Remedy, ...]


class Caution(NamedTuple):
    """What the remedies would do to running jobs, in words that go before and after them."""

    before: str = ""
    after: str = ""
    can_spare: bool | None = None  # Whether a trunk can go without cutting anything off.


def port_target(wiring: "Wiring", index: int) -> Target:
    port, peer = wiring.ports[index], wiring.peer.item(index)
    far = wiring.place(peer) if peer >= 0 else ""
    return Target("port", str(port), wiring.place(index), port, far, wiring.cable_name(index))


@memoized  # A lasting fault needs the same remedies in every step, until the wiring changes.
def at_port(wiring: "Wiring", index: int, *verbs: Verb) -> Remedies:
    """Return one remedy for each verb, all at the same end of a link."""
    target = port_target(wiring, index)
    return tuple(Remedy(verb, target) for verb in verbs)


def stopped_by(remedies: Sequence[Remedy]) -> Stops:
    most = _NOTHING
    for remedy in remedies:
        if remedy.verb.row.stops > most:
            most = remedy.verb.row.stops
    return most


@lru_cache(1 << 14)  # A lasting fault has the same remedies in every step.
def action_text(remedies: Remedies) -> str:
    """Join the remedies' sentences, each later one introduced by the one before it."""
    sentences, then = [], ""
    for remedy in remedies:
        row = remedy.verb.row
        text = _sentence(row.brief if then and row.brief else row.sentence, remedy)
        sentences.append(f"{then} {text[0].lower()}{text[1:]}" if then else text)
        then = row.then
    return " ".join(sentences)


def _sentence(template: str, remedy: Remedy) -> str:
    if not (target := remedy.target):
        return template.format(detail=remedy.detail)
    place = target.place or target.name
    return template.format(
        detail=remedy.detail,
        name=target.name,
        place=place,
        far=target.far or "the far end",
        ends=f"{place} and {target.far}" if target.far else place,
        cable=target.cable,
        node=target.port.node if target.port else target.name,
        device=target.port.port.rpartition("/")[0] if target.port else "",
    )


_STORED_VERBS = {
    Verb.STORED_HOST_WORK: "reboot|power-cycle|reload|reset the port or driver",
    Verb.STORED_LINK_WORK: "reseat|clean|replace|reset|connect|plug|move|repair this link",
}


def stored_remedy(text: str) -> Remedy:
    """Convert an action of format 1. Only its words tell what it takes down."""
    verbs = (x for x, words in _STORED_VERBS.items() if re.search(rf"(?i)\b({words})\b", text))
    return Remedy(next(verbs, Verb.STORED_TEXT), detail=text)
