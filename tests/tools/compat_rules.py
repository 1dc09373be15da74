"""Writes rules/prometheus/compat/, which gives fabwatch's series two other exporters' names."""

from pathlib import Path
from textwrap import indent

FOLDER = Path(__file__).parents[2] / "rules/prometheus/compat"

# fabwatch's counter, then its name in infiniband_exporter and in node_exporter. Units are the same.
_COUNTERS = """
tx_bytes              transmit_data_bytes              port_data_transmitted_bytes
rx_bytes              receive_data_bytes               port_data_received_bytes
tx_packets            transmit_packets                 port_packets_transmitted
rx_packets            receive_packets                  port_packets_received
link_downs            link_downed                      link_downed
link_recoveries       link_error_recovery              link_error_recovery
symbol_errors         symbol_error                     symbol_error
rx_errors             receive_errors                   port_errors_received
relay_errors          receive_switch_relay_errors      port_receive_switch_relay_errors
tx_discards           transmit_discards                port_discards_transmitted
tx_constraint_errors  transmit_constraint_errors       port_constraint_errors_transmitted
rx_constraint_errors  receive_constraint_errors        port_constraint_errors_received
integrity_errors      local_link_integrity_errors      local_link_integrity_errors
buffer_overruns       excessive_buffer_overrun_errors  excessive_buffer_overrun_errors
vl15_dropped          vl15_dropped                     vl15_dropped
tx_wait_ticks         transmit_wait                    port_transmit_wait
rx_discards           -                                port_discards_received
transport_retries     -                                packet_sequence_errors
transport_timeouts    -                                local_ack_timeout_errors
ecn_marks             -                                np_ecn_marked_roce_packets_received
cnp_sent              -                                np_cnp_packets_sent
cnp_handled           -                                rp_cnp_packets_handled
"""
_ROWS = [line.split() for line in _COUNTERS.strip().splitlines()]
_SPEED = "fabwatch_port_speed_bytes_per_second"
_HEAD = """\
# Gives fabwatch's series the names of {name}. See "Moving in" in docs/grafana.md.
# Each series has the label `from_fabwatch`, which is the daemon that it came from.
# `make generated` writes this file.
groups:
  - name: fabwatch-as-{group}
    rules:
"""


def _rule(name, expression, comment=""):
    text = f"# {comment}\n" * bool(comment) + f"- record: {name}\n  expr: |\n"
    return indent(text + indent(expression.strip(), "    ") + "\n", "      ")


def _relabelled(expression, *changes):
    """Each change is a label and the one to copy, or a label, a text, a source and a pattern."""
    for change in changes:
        label, *rest = change if len(change) == 4 else (change[0], "$1", change[1], "(.*)")
        arguments = ", ".join(f'"{each}"' for each in (label, *rest))
        expression = f"label_replace(\n{indent(expression, '  ')},\n  {arguments}\n)"
    return expression


def _with_id(series, end=""):
    """`id` ties a port's series to its new labels, which may replace any of the old ones."""
    return f'label_join({series}, "id", "|", "job", "instance", "{end}node", "{end}port")'


def _ports(name, selector):
    oldest = (
        f"bottomk by (guid, number) (1,\n  {_with_id(f'fabwatch_port_info{{{selector}}}')}\n"
        "  * on (job, instance) group_left () process_start_time_seconds\n) ^ 0"
    )
    comment = "Of two daemons that read a port, take the one that has run longer."
    return _rule(name, _relabelled(oldest, ("from_fabwatch", "instance")), comment)


def _without(labels, expression):
    return f"max without ({labels}) (\n{indent(expression, '  ')}\n)"


def _value(name, series, labels, dropped="id"):
    return _rule(name, _without(dropped, f"{_with_id(series)}\n* on (id) group_right () {labels}"))


def infiniband_exporter():
    ports = "port:fabwatch_as_infiniband_exporter:info"
    peers = "peer:fabwatch_as_infiniband_exporter:info"
    # An adapter is named "HOST DEVICE". Without a LID it is not on InfiniBand.
    switches = _relabelled(
        f'{ports}{{role="switch"}}', ("name", "node"), ("type", "SW", "role", ".*")
    )
    adapters = _relabelled(
        f'label_join({ports}{{role="host", lid!=""}}, "name", " ", "node", "port")',
        ("name", "$1", "name", "(.*)/[0-9]+"),
        ("type", "CA", "role", ".*"),
    )
    named = "named:fabwatch_as_infiniband_exporter:info"
    far = ("uplink", "name"), *((f"uplink_{x}", x) for x in ("guid", "type", "lid"))
    far += (("uplink_port", "number"),)
    uplink = ", ".join(label for label, _ in far)
    rules = [
        _ports(ports, 'guid!="", number!=""'),
        _rule(
            named,
            _without("node, role", _relabelled(f"{switches}\nor {adapters}", ("port", "number"))),
        ),
        _rule(peers, f"max by (id, {uplink}) (\n{indent(_relabelled(named, *far), '  ')}\n)"),
    ]
    own = "number, lid, name, type, peer_node, peer_port"
    for device, kind in (("switch", "SW"), ("hca", "CA")):
        labels, prefix = f"{device}:fabwatch_as_infiniband_exporter:info", f"infiniband_{device}"
        left = f'{named}{{type="{kind}"}}\nunless on (guid) {prefix}_info{{from_fabwatch=""}}'
        rules.append(
            _rule(labels, _without(own, left), "Leave out what the exporter itself reports.")
        )
        full = _relabelled(f"{named} and on (id) {labels}", (device, "name"))
        rules.append(
            _rule(f"{prefix}_info", _without("id, port, " + own.replace(" lid,", ""), full))
        )
        linked = f"{_with_id(full, 'peer_')}\n* on (id) group_left ({uplink}) {peers}"
        rules.append(_rule(f"{prefix}_uplink_info", _without(f"id, {own}", linked)))
        if device == "switch":
            rules.append(_value(f"{prefix}_port_rate_bytes_per_second", _SPEED, labels))
        else:
            rules.append(_value(f"{prefix}_rate_bytes_per_second", _SPEED, labels, "id, port"))
        rules += (
            _value(f"{prefix}_port_{name}_total", f"fabwatch_port_{ours}_total", labels)
            for ours, name, _ in _ROWS
            if name != "-"
        )
    return _HEAD.format(name="infiniband_exporter", group="infiniband-exporter") + "\n".join(rules)


def node_exporter():
    ports, hosts, labels = (
        f"{x}:fabwatch_as_node_exporter:info" for x in ("port", "host", "device")
    )
    short = "$1", "([^.]*).*"
    known = _relabelled(
        "node_uname_info",
        ("host", short[0], "nodename", short[1]),
        ("host_job", "job"),
        ("host_instance", "instance"),
    )
    known = indent(known, "  ")
    own = _relabelled(ports, ("host", short[0], "node", short[1]))
    placed = _relabelled(
        f"{own}\n* on (host) group_left (host_job, host_instance) {hosts}\nor on (id) {ports}",
        ("instance", "node"),
        ("instance", "$1", "host_instance", "(.+)"),
        ("job", "$1", "host_job", "(.+)"),
        ("device", "$1", "port", "(.*?)(/[0-9]+)?"),
        ("port", "number"),
    )
    dropped = "node, role, guid, number, lid, peer_node, peer_port, host, host_job, host_instance"
    up, active, enabled = (f"fabwatch_port_{x}" for x in ("up", "active", "enabled"))
    rules = [
        _ports(ports, 'role="host", guid!="", number!=""'),
        _rule(
            hosts,
            f"topk by (host) (1, max by (host, host_job, host_instance) (\n{known}\n))",
            "A host's series keep the job and instance of its node_exporter, if it has one.",
        ),
        _rule(
            labels,
            _without(dropped, placed)
            + '\nunless on (instance) node_infiniband_state_id{from_fabwatch=""}',
            "Leave out the hosts whose node_exporter still reports InfiniBand.",
        ),
        _value("node_infiniband_state_id", f"({up} == 0) + 1 or 2 + 2 * {active}", labels),
        _value(
            "node_infiniband_physical_state_id",
            f"({up} == 1) * 5 or ({enabled} == 0) + 3 or {up} + 2",
            labels,
        ),
        _value("node_infiniband_rate_bytes_per_second", _SPEED, labels),
        *(
            _value(f"node_infiniband_{name}_total", f"fabwatch_port_{ours}_total", labels)
            for ours, _, name in _ROWS
        ),
    ]
    return _HEAD.format(name="node_exporter", group="node-exporter") + "\n".join(rules)


def files():
    return {FOLDER / f"{x.__name__}.yml": x() for x in (infiniband_exporter, node_exporter)}


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for path, text in files().items():
        path.write_text(text)
