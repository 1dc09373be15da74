"""The output of `nvidia-smi topo -m`: how near each GPU and adapter is to each other."""

import re

from fabwatch.util.errors import ParseError

_NEAREST_FIRST = ("PIX", "PXB", "PHB", "NODE")
_CELL = re.compile(r"X|NV[0-9]{1,3}|PIX|PXB|PHB|NODE|SYS|SOC|C2C|N/A")
_GPU = re.compile(r"GPU[0-9]{1,3}")
# The header is underlined, and a copy from a terminal may keep the codes without their escapes.
_CODES = re.compile(r"\x1b?\[[0-9]{1,2}m")
_MARK = re.compile(r"^GPU[0-9]{1,3}[ \t]+(X|NV[0-9]+|PIX|PXB|PHB|NODE|SYS)\b")
_LEGEND = re.compile(r"(NIC[0-9]{1,3}): +(\S+)")

Matrix = dict[str, dict[str, str]]


def recognise(text: str) -> bool:
    return any(_MARK.match(line.strip()) for line in text.split("\n"))


def parse_matrix(text: str) -> Matrix:
    """Return each GPU's cells by column. GPUs are named like `gpu0`, and adapters `mlx5_0`."""
    lines = [line.strip() for line in _CODES.sub("", text).split("\n")]
    names = {found[1]: found[2] for found in map(_LEGEND.fullmatch, lines) if found}
    columns: list[str] = []
    matrix: Matrix = {}
    for number, line in enumerate(lines, 1):
        if not _MARK.match(line):
            if line.startswith("GPU0") and not matrix:
                words = re.split(r"CPU Affinity|NUMA Affinity", line)[0].split()
                columns = [x.lower() if _GPU.fullmatch(x) else names.get(x, x) for x in words]
            continue
        gpu, *cells = line.split()
        cells = cells[: len(columns)]
        if gpu.lower() not in columns or gpu.lower() in matrix:
            raise ParseError(f"{gpu} is not in a header line above it, or repeats", number)
        if len(cells) < len(columns) or not all(map(_CELL.fullmatch, cells)):
            raise ParseError(f"expected {len(columns)} cells such as NV18 or PIX", number)
        matrix[gpu.lower()] = dict(zip(columns, cells, strict=True))
    # With a row missing, an adapter would be given to a GPU that is not its nearest.
    if not matrix or any(_GPU.fullmatch(x.upper()) and x not in matrix for x in columns):
        raise ParseError("the matrix lacks a GPU's row", len(lines))
    return matrix


def served_gpus(matrix: Matrix) -> dict[str, str | None]:
    """Map each adapter to its nearest GPUs, joined by commas, or to None if all tie."""
    adapters = [name for name in next(iter(matrix.values())) if name not in matrix]
    served: dict[str, str | None] = {}
    for adapter in adapters:
        by_distance = ([x for x in matrix if matrix[x][adapter] == at] for at in _NEAREST_FIRST)
        nearest = next(filter(None, by_distance), [])
        all_tie = len(nearest) == len(matrix) > 1
        served[adapter] = ",".join(nearest) if nearest and not all_tie else None
    return served
