"""The field names of UFM Telemetry and NMX-T, which differ between counter sets."""

import csv
import re
from collections.abc import Sequence
from functools import lru_cache

from fabwatch.formats.text import json_opener
from fabwatch.model.catalogue import FEC_BINS, CounterAlias, lookup, normalize_name

_REQUIRED = frozenset({"time", "guid", "number"})
_HEADER_WITHIN = 50  # Lines.
_FORWARDED = re.compile(r'"values"\s*:\s*\[?\s*\{[^{}]{0,20000}?"node_guid"', re.IGNORECASE)
NVLINK_SET = "nvlink_domain_telemetry"  # The counter set of NMX-T.
SERIES_MARK = re.compile(
    r'^\w++\{(?=[^\n]*\bnode_guid=")(?=[^\n]*\bport_num(?:ber)?=")', re.IGNORECASE | re.MULTILINE
)

# fabwatch's name for each field, and UFM's names in order of preference.
_OTHERS = {
    "time": "timestamp",
    "guid": "node_guid",
    "number": "port_num Port_Number",
    "port_guid": "port_guid",
    "lid": "lid",
    "port_type": "port_type",
    "description": "node_description",
    "device": "Device_ID",
    "system": "sys_image_guid",
    "chassis": "chassis_id",
    "slot": "chassis_slot_index",
    "on_tray": "device_num_on_tray",
    "label": "port_label",
    "far_guid": "link_partner_node_guid",
    "far_number": "link_partner_port_num",
    "far_description": "link_partner_description",
    "vendor": "cable_vendor",
    "part": "Cable_PN",
    "serial": "Cable_SN",
    "cable": "cable_type",
    "length": "cable_length",
    "cable_firmware": "cable_fw_version",
    "firmware": "fw_version Device_FW_Version",
    "down_reason": "local_reason_opcode",
    "state": "phy_state",
    "logical_state": "logical_state",
    "speed": "Link_speed_active",
    "width": "Link_width_active",
    "temperature_celsius": "Module_Temperature Temperature",
    "raw_ber": "Total_Raw_BER raw_ber",
    "effective_ber": "Effective_BER",
}
_COUNTERS = {
    "symbol_errors": "SymbolErrorCounterExtended phy_symbol_errors SymbolErrors SymbolErrorCounter",
    "link_recoveries": "LinkErrorRecoveryCounterExtended LinkErrorRecoveryCounter LinkRecovers",
    "link_downs": "LinkDownedCounterExtended Link_Down_IB Link_Down LinkDownedCounter LinkDowned",
    "rx_errors": "PortRcvErrorsExtended PortRcvErrors RcvErrors",
    "tx_discards": "PortXmitDiscardsExtended PortXmitDiscards XmtDiscards",
    "relay_errors": "PortRcvSwitchRelayErrorsExtended PortRcvSwitchRelayErrors RcvSwRelayErrors",
    "tx_constraint_errors": (
        "PortXmitConstraintErrorsExtended PortXmitConstraintErrors XmtConstraintErrors"
    ),
    "rx_constraint_errors": (
        "PortRcvConstraintErrorsExtended PortRcvConstraintErrors RcvConstraintErrors"
    ),
    "integrity_errors": (
        "LocalLinkIntegrityErrorsExtended LocalLinkIntegrityErrors LinkIntegrityErrors"
    ),
    "buffer_overruns": (
        "ExcessiveBufferOverrunErrorsExtended ExcessiveBufferOverrunErrors ExcBufOverrunErrors"
    ),
    "vl15_dropped": "VL15DroppedExtended VL15Dropped",
    "link_replays": "PlrXmitRetryCodes",
    "tx_wait_ticks": "PortXmitWaitExtended PortXmitWait XmitWait",
    # Whatever their names say, MBOut and MBIn count bytes: 288 for each management datagram.
    "tx_bytes": "PortXmitDataExtended PortXmitData MBOut",
    "rx_bytes": "PortRcvDataExtended PortRcvData MBIn",
    "tx_packets": "PortXmitPktsExtended PortXmitPkts PckOut",
    "rx_packets": "PortRcvPktsExtended PortRcvPkts PckIn",
    "uncorrected_codewords": "Effective_Errors",
    **{f"corrected_bits_lane{n}": f"Raw_Errors_Lane_{n} phy_raw_errors_lane{n}" for n in range(8)},
    **{name: f"hist{wrong}" for wrong, name in enumerate(FEC_BINS)},
}
_OWN_BITS = {"SymbolErrors": 64, "Link_Down": 8, "Link_Down_IB": 8}  # Bits.
_NAMES = {normalize_name(x) for names in (_OTHERS | _COUNTERS).values() for x in names.split()}


@lru_cache(4096)
def is_read(name: str) -> bool:
    return normalize_name(name) in _NAMES


class UfmHeader:
    """The position in a header of each field that fabwatch reads."""

    def __init__(self, header: Sequence[str]) -> None:
        self.header = header
        # The forwarder's names are like Infiniband_LinkDowned_u_Errors.
        bare = (name.strip().removeprefix("Infiniband_").partition("_u_")[0] for name in header)
        places = {normalize_name(name): place for place, name in enumerate(bare)}
        if "hist15" not in places:  # With fewer bins, one may pool several symbol counts.
            places = {name: place for name, place in places.items() if not name.startswith("hist")}
        self.places: dict[str, int] = {}
        self.aliases: dict[str, CounterAlias] = {}
        for ours, theirs in (_OTHERS | _COUNTERS).items():
            if name := next(
                (each for each in theirs.split() if normalize_name(each) in places), None
            ):
                self.places[ours] = places[normalize_name(name)]
                if ours in _COUNTERS:
                    known = None if name in _OWN_BITS else lookup(name)
                    self.aliases[ours] = known or CounterAlias(ours, 1, _OWN_BITS.get(name, 64))

    @property
    def is_complete(self) -> bool:
        return self.places.keys() >= _REQUIRED


def find_header(text: str) -> tuple[UfmHeader, int] | None:
    """Find the CSV's header and its line number. A prompt or curl's progress may precede it."""
    for number, line in enumerate(text.split("\n", _HEADER_WITHIN)[:_HEADER_WITHIN], 1):
        if "guid" in line.lower():
            try:
                layout = UfmHeader(next(csv.reader([line.strip()])))
            except csv.Error:
                continue
            if layout.is_complete:
                return layout, number
    return None


def is_forwarded(text: str) -> bool:
    return json_opener(text) == "{" and bool(_FORWARDED.search(text))
