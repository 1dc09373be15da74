"""Links that are decaying, before they fail."""

from grafana_foundation_sdk.models.dashboard import Dashboard

from .frame import Row, frame
from .panels import LEVEL, TableColumn, chart, incidents, worst_ports
from .promql import UNCORRECTED, once, rate, worst_lines

_BER, _USUAL_BER = "fabwatch_port_raw_ber_ratio", "fabwatch_port_raw_ber_baseline_ratio"
_LIGHT, _USUAL_LIGHT = "fabwatch_port_rx_power_dbm", "fabwatch_port_rx_power_baseline_dbm"


def board() -> Dashboard:
    suspects = incidents(
        "Decaying links, and the watch list",
        "An outlier differs from its peers on several measures. It raises no alert.",
        '{kind=~"ber_drift|link_errors|optics|retraining|replays|packet_loss|outlier"}',
    )
    rows = {"Incidents": [suspects], "Bit errors": _errors(), "Modules": _modules()}
    about = "Raw BER and light. They need a source that reads them, such as mlxlink or ethtool."
    return frame("optics", about, rows)


def _errors() -> Row:
    ber = f"{worst_lines('fabwatch_switch_max_raw_ber_ratio', 'node')} > 0"
    uncorrected = {
        f"{LEVEL} {name}": once(rate(f"fabwatch_tier_{counter}_total"), "tier, level")
        for name, counter in UNCORRECTED.items()
    }
    now, usual = (
        TableColumn("Raw BER", _BER, "sci", 1),
        TableColumn("Baseline", _USUAL_BER, "sci", 1),
    )
    rise = TableColumn("Decades over", f"log10(({_BER} > 0) / {_USUAL_BER})", decimals=1)
    return [
        chart(
            "Switches with the worst raw BER",
            "The bit error ratio before FEC of each switch's worst port.",
            "sci",
            {"{{node}}": ber},
        ),
        chart(
            "Uncorrected errors",
            "Errors that FEC did not correct, by tier. Level 1-2 is leaf to spine.",
            "cps",
            uncorrected,
        ),
        worst_ports(
            "Furthest over their baseline",
            "A decade is a factor of ten. A lasting rise of one decade is a drift.",
            [rise, now, usual],
        ),
        worst_ports("Highest raw BER", "A high but steady link may be healthy.", [now, usual]),
    ]


def _modules() -> Row:
    light = worst_lines("fabwatch_switch_min_rx_power_dbm", "node", "min")
    heat = worst_lines("fabwatch_switch_max_temperature_celsius", "node")
    fade = [
        TableColumn("Change", f"{_LIGHT} - {_USUAL_LIGHT}", "dB", 1),
        TableColumn("Received", _LIGHT, "dBm", 1),
        TableColumn("Baseline", _USUAL_LIGHT, "dBm", 1),
    ]
    hottest = [
        TableColumn("Temperature", "fabwatch_port_temperature_celsius", "celsius", 1),
        TableColumn("Laser bias", "fabwatch_port_bias_amperes", "amp", 1),
    ]
    return [
        chart(
            "Switches with the weakest light",
            "The received power on each switch's worst lane.",
            "dBm",
            {"{{node}}": light},
        ),
        chart(
            "Switches with the hottest modules",
            "If all rise together, check the room.",
            "celsius",
            {"{{node}}": heat},
        ),
        worst_ports("Most faded light", "A fade of 3 dB is an incident.", fade, descending=False),
        worst_ports("Hottest modules", "Most modules are rated to 70 °C.", hottest),
    ]
