"""The detector in the architecture page works as it is printed."""

import re
from pathlib import Path

from fabwatch.engine.engine import Engine
from fabwatch.model.snapshot import Inputs
from tests.support.field import Field
from tests.support.rig import rules

PAGE = Path(__file__).parents[2] / "docs/architecture.md"


def test_the_example_finds_a_port_with_a_low_mtu():
    code = re.search(r"## Adding a detector.*?```python\n(.*?)```", PAGE.read_text(), re.S)[1]
    example = {}
    exec(code.replace("Kind.SMALL_PACKETS", "Kind.OUTLIER"), example)  # The reader adds the kind.
    engine = Engine(rules(), 60, small=example["SmallPacketsDetector"](rules()))
    field = Field(hosts=4, hours=0.2)
    field.totals["tx_packets"][:, field.port("h1:mlx5_0")] *= 4
    for time, batch in zip(field.times.tolist(), field.batches(), strict=True):
        snapshot, _ = engine.step(time, [batch], Inputs())
    assert [each.summary for each in snapshot.incidents] == ["h1:mlx5_0 sends only small packets"]
