"""Says where an incident is, as labels that alerts can be routed and inhibited by."""

from fabwatch.model.incident import Incident
from fabwatch.model.wiring import Wiring

PLACE_LABELS = ("subject", "node", "port", "rack", "peer_node", "peer_port", "peer_rack", "source")


def place_labels(incident: Incident, wiring: Wiring) -> dict[str, str]:
    """Return the labels that are known.

    They come from the subject alone, so they stay the same while a group's members come and go.
    """
    subject, name = incident.lead.subject.type, str(incident.lead.subject.name)
    racks = {port.node: x.rack for port, x in zip(incident.ports, incident.details, strict=False)}
    labels: dict[str, str | None] = {"subject": subject}
    if subject == "link":
        for end, port in zip(("", "peer_"), incident.ports, strict=False):
            labels |= {f"{end}node": port.node, f"{end}port": port.port}
            labels[f"{end}rack"] = racks.get(port.node)
    elif subject in ("rack", "source"):
        labels[subject] = name
    elif subject in ("node", "module", "board"):
        # The name may be that of a part, as in "h1 GPUs" or "slot 2 of core1".
        own = max((x for x in racks if f" {x} " in f" {name} "), key=len, default=None)
        whole = name if name in wiring.node_index else name.rpartition(" ")[0] or name
        node = labels["node"] = own or (whole if subject == "node" else None)
        index = wiring.node_index.get(node or "")
        labels["rack"] = racks.get(node or "") if index is None or own else wiring.nodes[index].rack
    return {label: value for label, value in labels.items() if value}
