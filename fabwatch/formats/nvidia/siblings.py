"""What each NVLink should be, from the host's other GPUs. Counts and speeds differ by board."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from statistics import median_high

from fabwatch.formats.nvidia.nvlink import GpuLinks, link_port
from fabwatch.model.batch import Row

# A bridge between cards is optional, so one with no link at all is no fault.
_CARD = re.compile(r"PCIe|NVL\b|RTX|GeForce|Quadro|TITAN|\bA[34]0\b", re.IGNORECASE)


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
        linked = [links for links in up.values() if links]
        usual_count = median_high(map(len, linked))
        popular = Counter(link for links in linked for link in sorted(links))
        for index, links in up.items():
            # Boards leave different links unused on each GPU, so it is the count that must agree.
            short = max(usual_count - len(links), 0) if links or not _CARD.search(model) else 0
            missing = [link for link, _ in popular.most_common() if link not in links][:short]
            add_inactive(gpus[index], host, index, missing)
            for link in (*links, *missing):
                gpus[index].links[link].gauges["expected_speed_gbps"] = usual_speed


def add_inactive(gpu: GpuLinks, host: str, index: int, links: Iterable[int]) -> None:
    """Some drivers leave an inactive link out of the list."""
    for link in links:
        if link not in gpu.links:
            gpu.links[link] = Row(link_port(host, index, link), gauges={"up": 0})


def _up(gpu: GpuLinks) -> set[int]:
    return {link for link, row in gpu.links.items() if row.gauges.get("up")}
