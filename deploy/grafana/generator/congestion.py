"""Where traffic waits, from tiers down to ports."""

from grafana_foundation_sdk.models.dashboard import Dashboard

from .frame import Row, frame
from .panels import LEVEL, TableColumn, chart, incidents, worst_ports
from .promql import once, rate, worst_lines

_TICK = (
    " On InfiniBand this assumes a tick length, so use it to compare ports, not as an exact figure."
)


def board() -> Dashboard:
    about = "Act on the root: the ports that stall most are often only its victims."
    kinds = '{kind=~"congestion|discards|retransmits|idle_rail|routing|imbalance"}'
    roots = incidents("Congestion, drops and uneven load", about, kinds)
    rows = {"Roots": [roots], "Tiers": _tiers(), "Switches": _switches(), "Ports": _ports()}
    return frame("congestion", "Where traffic waits, and which link is the root.", rows)


def _tiers() -> Row:
    def tiers(expression: str) -> dict[str, str]:
        return {LEVEL: once(expression, "tier, level")}

    return [
        chart(
            "Traffic",
            "Both directions together. Level 1-2 is leaf to spine.",
            "bps",
            tiers(f"8 * {rate('fabwatch_tier_tx_bytes_total')}"),
            8,
        ),
        chart(
            "Busiest port",
            "The share of its line rate that each tier's busiest port sends.",
            "percentunit",
            tiers("fabwatch_tier_max_load_ratio"),
            8,
        ).max(1),
        chart(
            "Total stall",
            "The sum of every port's share of time stalled." + _TICK,
            "none",
            tiers(rate("fabwatch_tier_tx_stall_seconds_total")),
            8,
        ),
    ]


def _switches() -> Row:
    def worst(metric: str) -> dict[str, str]:
        return {"{{node}}": worst_lines(f"fabwatch_switch_{metric}", "node")}

    return [
        chart(
            "Most stalled switches",
            "The share of time that each switch's worst port cannot send." + _TICK,
            "percentunit",
            worst("max_stall_ratio"),
        ),
        chart(
            "Switches with the busiest ports",
            "A full port beside stalled ones is a bottleneck.",
            "percentunit",
            worst("max_load_ratio"),
        ).max(1),
    ]


def _ports() -> Row:
    sent = rate("fabwatch_port_tx_bytes_total")
    load = TableColumn("Load", f"{sent} / fabwatch_port_speed_bytes_per_second", "percentunit", 0)
    stall = TableColumn("Stalled", rate("fabwatch_port_tx_stall_seconds_total"), "percentunit", 1)
    return [
        worst_ports(
            "Most stalled ports", "The ports that are stalled the most now." + _TICK, [stall, load]
        ),
        worst_ports(
            "Busiest ports",
            "The ports with the highest load now.",
            [load, stall, TableColumn("Sent", f"8 * {sent}", "bps")],
        ),
    ]
