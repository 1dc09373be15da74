"""The LIDs and port GUIDs that a real opensm hands out."""

import json
import re
import sys
from pathlib import Path

_RECORD = re.compile(
    r"\blid\.+(\d+).*?port_guid\.+(\w+).*?NodeDescription\.+([^\n]+)", re.DOTALL | re.IGNORECASE
)


def test_every_address_in_the_managers_records_resolves(lab):
    # The simulator carries only one record in an answer.
    answers = (lab.run(["saquery", "NR", str(lid)]).stdout for lid in range(1, 13))
    records = _RECORD.findall("".join(answers))
    assert len(records) == 12
    asked, expected = [], []
    for lid, guid, description in records:
        switch = re.match(r"MF0;(\w+)", description)
        port = {"port": "1"} if switch else {}
        clues = {"lid": int(lid)}, {"guid": int(guid, 16)}, {"node": description}
        asked += [clue | port for clue in clues]
        expected += [[switch[1], "1"] if switch else description.split()] * len(clues)
    script = Path(__file__).parents[1] / "support" / "read_addresses.py"
    done = lab.run([sys.executable, str(script), json.dumps(asked)])
    assert json.loads(done.stdout) == expected, done.stderr
