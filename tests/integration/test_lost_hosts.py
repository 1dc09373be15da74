"""A maintenance window whose hosts never return, through the commands and a real daemon."""

import json
import signal

from tests.support.adapters import notify
from tests.support.processes import Daemon, Webhook, fabwatch

HOSTS = "node003", "node004"
CONFIG = """
interval = "0.2s"
state_dir = "state"
[rules]
link_down.after = "1s"
[[collector]]
type = "emulator"
fabric = "small"
scenario = "{}"
"""


def test_the_report_names_the_hosts_and_they_alert_afterwards(tmp_path):
    (tmp_path / "healthy.toml").write_text("")
    faults = (f'[[fault]]\nkind = "node_down"\nnode = "{x}"\nstart = "0s"\n' for x in HOSTS)
    (tmp_path / "dead.toml").write_text("".join(faults))
    with (
        Webhook() as hook,
        Daemon(tmp_path, config=CONFIG.format("healthy.toml") + notify(hook)) as daemon,
    ):

        def run(*arguments):
            done = fabwatch(
                *arguments, "--url", daemon.url, "--token-file", tmp_path / "state/token"
            )
            return done.stdout + done.stderr

        def told(event):
            return json.dumps([each for each in hook.bodies if each["event"] == event])

        daemon.sweeps(2)
        assert "Maintenance 1, active" in run("silence", "node[003-004]", "--maintenance")
        (tmp_path / "fabwatch.toml").write_text(CONFIG.format("dead.toml") + notify(hook))
        daemon.process.send_signal(signal.SIGHUP)
        daemon.until(lambda: [x["up"] for x in daemon.api("links")].count(False) == 8, "downs")
        daemon.sweeps(6)  # Longer than a link may be down before it alerts.
        assert daemon.api("incidents") == []
        assert hook.bodies == []

        run("silence", "--end", 1)
        daemon.until(lambda: daemon.api("silences")[0]["verdict"], "the report")
        listed = run("silence")
        assert "Result: 8 links did not come back." in listed
        assert [listed.count(f"{host}:mlx5_") for host in HOSTS] == [4, 4]
        for event in ("report", "opened"):
            daemon.until(lambda x=event: all(host in told(x) for host in HOSTS), event)
        assert "CRITICAL link_down" in run("status")
