"""The page's list of silences, with what each one covers."""

from contextlib import suppress
from typing import Any

from fabwatch.formats.hostlist import parse_patterns
from fabwatch.model.controls import Silence
from fabwatch.model.names import find
from fabwatch.model.snapshot import Snapshot
from fabwatch.util.errors import InputError
from fabwatch.util.hostnames import NodeSelector
from fabwatch.web import answers
from fabwatch.web.requests import PageQuery
from fabwatch.web.views.incidents import title

_MAX_NODES = 500


def silences(snapshot: Snapshot, query: PageQuery) -> dict[str, Any]:
    """List silences, the ended ones last. Each names its incident, if that is still in memory."""
    by_key = {each.key: each for each in (*reversed(snapshot.resolved), *snapshot.incidents)}
    by_id = {each.id: each for each in snapshot.incidents}

    def row(silence: Silence) -> dict[str, Any]:
        fields, about = (
            answers.silence(snapshot, silence, snapshot.time),
            by_key.get(silence.key or ""),
        )
        return {
            **fields,
            "incident": about and {"id": about.id, "title": title(about)},
            "incidents": [
                {"id": x.id, "kind": x.kind, "title": title(x), "silenced_by": x.silenced_by}
                for x in (by_id[number] for number in fields["incidents"])
            ],
            "targets": [_target(snapshot, name) for name in silence.nodes],
        }

    ordered = sorted(snapshot.silences, key=lambda x: (x.ends <= snapshot.time, -x.id))
    return {"silences": [row(each) for each in ordered[query.rows]], "total": len(ordered)}


def _target(snapshot: Snapshot, name: str) -> dict[str, Any]:
    """Find the pages of the one link, or of the nodes, that a name stands for."""
    wiring, link, nodes = snapshot.wiring, None, list[str]()
    with suppress(InputError):  # The name may have come to mean two things.
        if not (found := find(snapshot, name)):
            selector = NodeSelector(
                (x.partition(":")[0] for x in parse_patterns([name])), ignore_case=True
            )
            nodes = [x for x in wiring.node_index if selector.matches(x)]
        elif not found.nodes and len(found.links(wiring)) == 1:
            link = str(wiring.ports[found.ports[0]])
        else:
            nodes = list(dict.fromkeys(wiring.ports[x].node for x in found.ports))
    return {"name": name, "link": link, "nodes": nodes[:_MAX_NODES], "nodes_total": len(nodes)}
