"""A real veth pair, in a network namespace of its own."""

import json
import os
import subprocess
import sys
from functools import partial

import pytest

from tests.support.processes import FABWATCH, PATIENCE, need, until

UNSHARE = ["unshare", *([] if os.geteuid() == 0 else ["--map-root-user"]), "--net", "--mount"]
SETUP = """
mount -t sysfs sysfs /sys && ip link set lo up && ip link add a0 type veth peer name b0 &&
ip link set a0 up && ip link set b0 up && exec "$@"
"""
GET = """
import http.client, sys
connection = http.client.HTTPConnection("127.0.0.1", 10490)
connection.request("GET", "/api/v1/" + sys.argv[1])
print(connection.getresponse().read().decode())
"""


@pytest.mark.parametrize("keys", ['interfaces = ["a0"]', ""], ids=["named", "found"])
def test_a_bouncing_veth_pair_flaps(tmp_path, keys):
    need("ethtool", "ethtool")
    need("ip", "iproute2")
    environment = os.environ | {"PATH": f"{os.environ['PATH']}:/usr/sbin"}
    if subprocess.run([*UNSHARE, "sh", "-c", SETUP, "sh", "true"], env=environment).returncode:
        pytest.skip("this user may not create network namespaces")
    config, log = tmp_path / "fabwatch.toml", tmp_path / "log"
    config.write_text(f'interval = "0.2s"\n[[collector]]\ntype = "ethtool"\nhost = "gpu01"\n{keys}')
    argv = [*UNSHARE, "sh", "-c", SETUP, "sh", *FABWATCH, "run", "--config", config]
    with log.open("w") as out, subprocess.Popen(argv, env=environment, stderr=out) as daemon:

        def inside(*command):
            user = [] if os.geteuid() == 0 else ["--user", "--preserve-credentials"]
            enter = ["nsenter", "--target", str(daemon.pid), *user, "--net", *command]
            return subprocess.run(enter, env=environment, capture_output=True, timeout=PATIENCE)

        def ask(name):
            return json.loads(inside(sys.executable, "-S", "-c", GET, name).stdout)[name]

        def sees(up):
            return any(x["a"]["port"] == "a0" and x["up"] == up for x in ask("links"))

        def flaps():
            incidents = ask("incidents")
            return [
                x for x in incidents if x["severity"] != "info" and x["ports"][0]["port"] == "a0"
            ]

        try:
            until(lambda: "Listening" in log.read_text(), "the daemon", log.read_text)
            until(lambda: sees(True), "the first sweep", log.read_text)
            assert ask("incidents") == []
            for _ in range(3):
                for state in ("down", "up"):
                    assert inside("ip", "link", "set", "b0", state).returncode == 0
                    until(partial(sees, state == "up"), f"the link to be {state}")
            (incident,) = until(flaps, "a flap", log.read_text)
        finally:
            daemon.terminate()
    assert incident["kind"] == "flap"
    assert incident["ports"] == [{"node": "gpu01", "port": "a0"}]
