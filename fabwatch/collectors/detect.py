"""What to watch when the config names no collector."""

from pathlib import Path

from fabwatch.collectors import commands, ethtool, sysfs
from fabwatch.collectors.base import read_files
from fabwatch.collectors.infiniband.collector import InfinibandSettings
from fabwatch.model.errors import SetupError

Found = InfinibandSettings | sysfs.SysfsSettings | ethtool.EthtoolSettings


def detect(
    rdma_root: Path = sysfs.ROOT, net_root: Path = ethtool.ROOT
) -> tuple[list[Found], list[str]]:
    """The collectors that suit this host, and a sentence on each choice."""
    try:
        folders = list(sysfs.port_folders(rdma_root))
    except OSError:
        folders = []
    ports = {
        (device, number): read_files(folder, ("link_layer", "state"))
        for device, number, folder in folders
    }
    fabric_ports = [
        port
        for port, files in ports.items()
        if "Ethernet" not in files.get("link_layer", "")
        and "ACTIVE" in files.get("state", "ACTIVE")
    ]
    found: list[Found] = []
    said: list[str] = []
    lacking: list[str] = []
    if fabric_ports and _has("ibnetdiscover", "infiniband-diags", lacking):
        device, number = fabric_ports[0]
        said.append(f"Found InfiniBand: watching the whole fabric through {device} port {number}.")
        if len(fabric_ports) > 1:
            said.append("If its other adapters are on other fabrics, add a collector for each.")
        return [InfinibandSettings(device=device, port=number)], said
    if any(ports.values()):
        found.append(sysfs.SysfsSettings(root=rdma_root))
        said.append(f"Found RDMA devices: watching this host's own ports in {rdma_root}.")
    interfaces = ethtool.find_interfaces(net_root)
    if interfaces and (found or not fabric_ports) and _has("ethtool", "ethtool", lacking):
        found.append(ethtool.EthtoolSettings(root=net_root))
        said.append(f"Found Ethernet: watching {', '.join(each.name for each in interfaces)}.")
    if not found:
        reason = lacking[0] if lacking else "found no InfiniBand, RoCE or Ethernet port to watch"
        raise SetupError(f"{reason}. To try fabwatch with no hardware, run `fabwatch demo`")
    return found, said + [f"Not watching everything: {each}." for each in lacking]


def _has(tool: str, package: str, lacking: list[str]) -> bool:
    try:
        return bool(commands.find_tool(tool, package))
    except SetupError as error:
        lacking.append(str(error))
        return False
