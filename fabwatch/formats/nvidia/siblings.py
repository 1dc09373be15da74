"""Infers each NVLink's expected state from the host's other GPUs, since boards differ."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from statistics import median_high

from fabwatch.formats.nvidia.nvlink import GpuLinks, link_port
from fabwatch.model.batch import Row

# Cards are joined by bridges, which are optional.
_CARD = re.compile(r"PCIe|NVL\b|RTX|GeForce|Quadro|TITAN|\bA[34]0\b", re.IGNORECASE)
_LINKS_PER_BRIDGE = 4


def add_expectations(gpus: Mapping[int, GpuLinks], host: str) -> None:
    """Give `expected_speed_gbps` to the links that are up, and to those that should be."""
    for model in {gpu.model for gpu in gpus.values()}:
        up = {i: _up(gpu) for i, gpu in gpus.items() if gpu.model == model and gpu.has_state}
        speeds = [
            speed
            for index, links in up.items()
            for link in links
            if (speed := gpus[index].links[link].gauges.get("speed_gbps"))
        ]
        if not speeds:
            continue
        usual_speed = median_high(speeds)
        # A direct link fails at both ends, so a few dead links leave most GPUs short.
        counts = Counter(map(len, up.values()))
        popular = Counter(link for links in up.values() for link in sorted(links))
        for index, links in up.items():
            # Boards leave different links unused on each GPU, so it is the count that must agree.
            short = max(counts) - len(links)
            if _CARD.search(model) and _has_whole_bridges(len(links), counts):
                short = 0
            missing = [link for link, _ in popular.most_common() if link not in links][:short]
            add_inactive(gpus[index], host, index, missing)
            for link in (*links, *missing):
                gpus[index].links[link].gauges["expected_speed_gbps"] = usual_speed


def all_links_inactive(gpus: Mapping[int, GpuLinks]) -> bool:
    """Tell whether a board of several GPUs has no link up, which leaves nothing to compare with."""
    on_board = [gpu for gpu in gpus.values() if gpu.has_state and not _CARD.search(gpu.model)]
    return len(on_board) > 1 and not any(map(_up, on_board))


def add_inactive(gpu: GpuLinks, host: str, index: int, links: Iterable[int]) -> None:
    """Add rows for inactive links, which some drivers leave out of their list."""
    for link in links:
        if link not in gpu.links:
            gpu.links[link] = Row(link_port(host, index, link), gauges={"up": 0})


def _has_whole_bridges(links: int, counts: Counter[int]) -> bool:
    """Tell whether a card has no bridge, or has whole bridges and a partner with as many."""
    return links == 0 or (links % _LINKS_PER_BRIDGE == 0 and counts[links] > 1)


def _up(gpu: GpuLinks) -> set[int]:
    return {link for link, row in gpu.links.items() if row.gauges.get("up")}
