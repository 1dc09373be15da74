"""Chooses collectors for this host when the config names none."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from fabwatch.collectors import commands, sysfs
from fabwatch.collectors.base import read_files
from fabwatch.collectors.ethernet import ethtool
from fabwatch.collectors.infiniband.collector import InfinibandSettings
from fabwatch.collectors.nvlink.collector import NvlinkSettings
from fabwatch.collectors.nvlink.smi import count_gpus
from fabwatch.util.errors import SetupError
from fabwatch.util.units import plural

DetectedSettings = (
    InfinibandSettings | sysfs.SysfsSettings | ethtool.EthtoolSettings | NvlinkSettings
)


def detect(
    rdma_root: Path = sysfs.ROOT, net_root: Path = ethtool.ROOT, *, whole_fabric: bool = True
) -> tuple[list[DetectedSettings], list[str]]:
    """Return the collectors that suit this host, and a sentence that explains each choice."""
    missing: list[str] = []
    found, notes = _network(rdma_root, net_root, whole_fabric, missing)
    with ThreadPoolExecutor(1) as thread:  # The caller may be inside an event loop.
        gpus = thread.submit(asyncio.run, count_gpus()).result()
    if gpus:
        found.append(NvlinkSettings(root=rdma_root))
        notes.append(f"Found {plural(gpus, 'GPU')}: watching NVLink and PCIe.")
    if not found:
        reason = missing[0] if missing else "found no InfiniBand, RoCE or Ethernet port to watch"
        raise SetupError(f"{reason}. To try fabwatch with no hardware, run `fabwatch demo`")
    return found, notes + [f"Not watching everything: {each}." for each in missing]


def _network(
    rdma_root: Path, net_root: Path, whole_fabric: bool, missing: list[str]
) -> tuple[list[DetectedSettings], list[str]]:
    try:
        folders = list(sysfs.port_folders(rdma_root))
    except OSError:
        folders = []
    ports = {
        (device, number): read_files(folder, ("link_layer", "state"))
        for device, number, folder in folders
    }
    states = {port: files.get("state", "ACTIVE") for port, files in ports.items()}
    active = [port for port, state in states.items() if "ACTIVE" in state]
    # After a power cut, this host may be up before the subnet manager is.
    waiting = [port for port, state in states.items() if "INIT" in state or "ARMED" in state]
    fabric_ports = [
        port for port in active or waiting if "Ethernet" not in ports[port].get("link_layer", "")
    ]
    found: list[DetectedSettings] = []
    notes: list[str] = []
    if whole_fabric and fabric_ports and _has("ibnetdiscover", "infiniband-diags", missing):
        device, number = fabric_ports[0]
        notes.append(f"Found InfiniBand: watching the whole fabric through {device} port {number}.")
        if len(fabric_ports) > 1:
            notes.append("If its other adapters are on other fabrics, add a collector for each.")
        return [InfinibandSettings(device=device, port=number)], notes
    if any(ports.values()):
        found.append(sysfs.SysfsSettings(root=rdma_root))
        notes.append(f"Found RDMA devices: watching this host's own ports in {rdma_root}.")
    interfaces = ethtool.find_interfaces(net_root)
    if interfaces and (found or not fabric_ports) and _has("ethtool", "ethtool", missing):
        found.append(ethtool.EthtoolSettings(root=net_root))
        notes.append(f"Found Ethernet: watching {', '.join(each.name for each in interfaces)}.")
    return found, notes


def _has(tool: str, package: str, missing: list[str]) -> bool:
    try:
        return bool(commands.find_tool(tool, package))
    except SetupError as error:
        missing.append(str(error))
        return False
