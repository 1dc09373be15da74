"""Generates the dashboards. Run from the project's root: python -m deploy.grafana.generator"""

import json
from pathlib import Path

from grafana_foundation_sdk.cog.encoder import JSONEncoder

from . import congestion, health, link, optics, overview

FOLDER = Path(__file__).parents[1] / "dashboards"


def files() -> dict[Path, str]:
    boards = (each.board() for each in (overview, link, congestion, optics, health))
    return {
        FOLDER / f"{board.uid}.json": json.dumps(board, cls=JSONEncoder, indent=1) + "\n"
        for board in boards
    }
