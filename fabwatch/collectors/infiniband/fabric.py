"""Settings that the InfiniBand collectors share, so that they all name ports alike."""

import re

from pydantic import Field

from fabwatch.collectors.base import CollectorContext, CollectorSettings
from fabwatch.collectors.infiniband.diags import Tools
from fabwatch.collectors.infiniband.discovery import Discoverer
from fabwatch.collectors.infiniband.inventory import Inventory
from fabwatch.formats.infiniband.ib_names import Namer
from fabwatch.model.secret_settings import SecretFile, SecretVariable
from fabwatch.model.settings import ConfigPath, Period
from fabwatch.model.topology import Topology
from fabwatch.runtime.files import load_node_name_map
from fabwatch.util.errors import InputError
from fabwatch.util.units import DAY, MINUTE


class NamingSettings(CollectorSettings):
    node_name_map: ConfigPath | None = None  # A node name map, in the format of infiniband-diags.

    def namer(self, context: CollectorContext) -> Namer:
        names = load_node_name_map(self.node_name_map) if self.node_name_map else {}
        return Namer(names, context.hosts, context.host_pattern)


class FabricSettings(NamingSettings):
    # The adapter that connects to the fabric. By default the library chooses one.
    device: str | None = Field(default=None, pattern=r"^\w[\w.-]*$")
    port: int | None = Field(default=None, ge=1, le=254)  # The port of that adapter.
    exclude: tuple[str, ...] = ()  # Names or patterns of nodes, ports or GUIDs to leave out.
    m_key_file: SecretFile | None = None  # A file that holds the M_Key, as `0x` and hex digits.
    m_key_env: SecretVariable | None = None  # Or an environment variable that holds it.
    discover_every: Period = 5 * MINUTE  # The time between full scans.
    # The time between scans while the cabling is changing.
    discover_at_most_every: Period = 0.5 * MINUTE
    forget_after: Period = 7 * DAY  # How long to remember a cable that scans no longer see.

    def m_key(self) -> int:
        """Read the M_Key, which is 0 if none is configured."""
        secret = self.secret("m_key")
        text = secret.read() or "0"
        if not re.fullmatch(r"0[xX][0-9a-fA-F]{1,16}|0", text):
            raise InputError(
                f"{secret.origin}: expected 0x and up to 16 hex digits, as in opensm.conf"
            )
        return int(text, 16)

    def discoverer(
        self, tools: Tools, context: CollectorContext, plan: Topology | None = None
    ) -> Discoverer:
        return Discoverer(
            tools,
            Inventory(self.namer(context), self.forget_after, plan),
            context.clock,
            self.device,
            self.discover_every,
            self.discover_at_most_every,
            self.exclude,
        )
