"""Output of ibnetdiscover for a small fabric."""

from pathlib import Path

WHOLE = (Path(__file__).parents[1] / "fixtures" / "ibnetdiscover.txt").read_text()
