"""Writes inputs for `fabwatch audit`, runs it, and reads its report."""

from collections import Counter

import pytest

from fabwatch.config.schema import load_config
from fabwatch.offline.audit import report
from fabwatch.offline.audit.gather import gather


def audit(path, topology=None, since=None, nodes=None, warn=pytest.fail, routes=None):
    config = load_config(None)
    survey = gather(config, path, topology, since, warn, routes)
    return report.audit(config.rules, survey, report.select_nodes(nodes))


def kinds(found):
    return Counter(finding["kind"] for finding in found["findings"])


def verdicts(found):
    return {"{node}:{port}".format(**x["a"]): x["verdict"] for x in found["cables"]}


def discovery(path, without=(), slow=()):
    """Six hosts with two rails, and four leaves with four uplinks each."""
    ends = [
        ((f"gpu{h} mlx5_{r}", 1), (f"leaf{h // 3 * 2 + r}", h + 1))
        for h in range(6)
        for r in (0, 1)
    ]
    ends += [
        ((f"leaf{leaf}", 10 + up), ("spine", leaf * 4 + up + 1))
        for leaf in range(4)
        for up in range(4)
    ]
    guids = {
        name: n + 1 for n, name in enumerate(dict.fromkeys(x[0] for pair in ends for x in pair))
    }

    def identity(name):
        return f'"{"H" if " " in name else "S"}-{guids[name]:016x}"'

    lines = []
    for (name, port), (far, far_port) in ends:
        if (name, port) not in without:
            speed = "1xNDR" if (name, port) in slow else "4xNDR"
            lines.append(f'{"Ca" if " " in name else "Switch"} 1 {identity(name)} # "{name}"')
            lines.append(f'[{port}] {identity(far)}[{far_port}] # "{far}" lid 1 {speed}')
    path.write_text("\n".join(lines))
    return path


def burn_in(path):
    """Two hours of four ports: good, idle, erring in the first hour, and bouncing once."""
    rows = ["time,node,port,rx_bytes,symbol_errors,link_downs,speed_gbps"]
    for minute in range(0, 150, 5):
        busy, early = minute * 60 * 20 * 10**9, 1000 * min(minute, 50)
        ports = {"good": (busy, 7, 3), "idle": (0, 0, 3), "early": (busy, early, 3)}
        ports["bounce"] = busy, 0, 3 + (minute > 100)
        rows += [f"{1.7e9 + minute * 60},n,{x},{a},{b},{c},400" for x, (a, b, c) in ports.items()]
    path.write_text("\n".join(rows))
    return path


def failed(found):
    return {name for name, verdict in verdicts(found).items() if verdict == "fail"}
