"""Two real lldpd on a veth pair, in namespaces of their own."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.processes import PATIENCE, need

UNSHARE = ["unshare", "--net", "--mount", "--pid", "--fork", "--kill-child"]
SCRIPT = """
set -e
mount -t sysfs sysfs /sys; mount -t tmpfs tmpfs /run
ip link add a0 type veth peer name b0; ip link set a0 up; ip link set b0 up
printf 'configure %s\\n' 'system hostname leaf01.example.org' 'lldp tx-interval 1' > /run/leaf.conf
chmod a+r /run/leaf.conf  # lldpcli reads it as lldpd's own user.
lldpd -d -I a0 &
lldpd -d -I b0 -u /run/switch.socket -p /run/switch.pid -O /run/leaf.conf &
until lldpctl | grep -q leaf01; do sleep 0.05; done
exec "$@"
"""
READER = """
import asyncio, itertools, json, subprocess
from fabwatch.collectors.base import CollectorContext
from fabwatch.collectors.ethernet.ethtool import EthtoolSettings
from fabwatch.formats.ethernet.lldp import parse_lldp, parse_plain_lldp

def heard(form):
    return parse_lldp(subprocess.check_output(["lldpctl", "-f", form], text=True))

def printed(command):
    return parse_plain_lldp(subprocess.check_output(command.split(), text=True))

async def main():
    hours = CollectorContext(itertools.count(step=3600).__next__, 10)
    settings = EthtoolSettings(host="gpu01", interfaces=["a0"], modules=False)
    collector = settings.build("ethtool", hours)
    first = (await collector.collect()).topology
    whole = heard("json0"), printed("lldpctl"), printed("lldpcli show neighbors")
    brief = printed("lldpcli show neighbors summary")["a0"]  # It does not say what is a switch.
    forms_agree = all(x == heard("json") for x in whole) and brief[:2] == ("leaf01", "b0")
    subprocess.run(["ip", "link", "set", "b0", "down"], check=True)
    while heard("json"):
        await asyncio.sleep(0.05)
    kept = (await collector.collect()).topology is first
    print(json.dumps([[[str(x.a), str(x.b)] for x in first.links], forms_agree, kept]))

asyncio.run(main())
"""


def test_a_real_neighbour_is_found_and_outlives_its_link():
    for program, package in (("lldpd", "lldpd"), ("ethtool", "ethtool"), ("ip", "iproute2")):
        need(program, package)
    if subprocess.run([*UNSHARE, "true"], capture_output=True).returncode:
        pytest.skip("lldpd needs root, and namespaces")
    done = subprocess.run(
        [*UNSHARE, "sh", "-c", SCRIPT, "sh", sys.executable, "-c", READER],
        env=os.environ | {"PATH": f"{os.environ['PATH']}:/usr/sbin"},
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == [[["gpu01:a0", "leaf01:b0"]], True, True]
