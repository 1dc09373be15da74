"""`isolate` and `restore` through a real daemon, on stand-ins for UFM and for gNMI switches."""

import asyncio
import json
from contextlib import AsyncExitStack
from pathlib import Path

from fabwatch.util.tasks import cancel
from tests.support.gnmi import Switch, interface, managed_at, neighbour
from tests.support.processes import Daemon, fabwatch
from tests.support.ufm import Ufm, port_name

START = 'interval = 0.2\nstate_dir = "state"\n'
FORCE = "--yes", "--force"  # With no job source, one is assumed, and a healthy trunk has a cost.


def run(daemon, *arguments, status=0):
    token = Path(daemon.log.partition("the token in ")[2].splitlines()[0])
    done = fabwatch(*arguments, "--json", "--url", daemon.url, "--token-file", token)
    assert done.returncode == status, done.stderr + daemon.log
    return json.loads(done.stdout)


def node(guid, description):
    return {"Node_GUID": f"{guid:#018x}", "node_description": description}


async def test_ufm_isolates_a_link_that_stays_trained(tmp_path):
    spine = node(0x30, "MF0;spine01:MQM9700/U1")
    leaves = [node(0x10 + x, f"MF0;leaf0{x}:MQM9700/U1") for x in (1, 2)]
    cables = [(leaf, 1, node(0x20 + x, f"gpu0{x + 1} mlx5_0"), 1) for x, leaf in enumerate(leaves)]
    cables += [(leaf, y, spine, 10 * x + y) for x, leaf in enumerate(leaves) for y in (3, 4)]
    (tmp_path / "token").write_text("hush\n")

    def operate(ufm):
        config = f"""{START}
            collector = [{{type = "ufm", url = "{ufm.url}/csv", every = 0.1}}]
            actuator = [{{type = "ufm", url = "{ufm.url}", token_file = "token"}}]
        """
        ours, beside = port_name(spine, 3), port_name(leaves[0], 4)
        with Daemon(tmp_path, config=config) as daemon:
            daemon.sweeps(3)
            assert not run(daemon, "what-if", "leaf01:4")["jobs"][0]["aborted"]
            assert run(daemon, "isolate", "leaf01:3", *FORCE)["action"]["state"] == "done"
            assert ufm.marks == {ours: ["MANUAL"]}
            daemon.sweeps(5)
            assert not daemon.api("incidents")
            assert run(daemon, "what-if", "leaf01:4")["jobs"][0]["aborted"]
            assert run(daemon, "restore", "leaf01:3", "--yes")["ok"]
            assert not ufm.marks

            ufm.marks[beside] = ["MANUAL"]  # By a person.
            daemon.sweeps(3)
            assert "unhealthy" in run(daemon, "isolate", "leaf01:4", "--yes", status=1)["error"]
            assert "own work" in run(daemon, "restore", "leaf01:4", "--yes", status=1)["error"]
            assert "last path" in run(daemon, "isolate", "leaf01:3", *FORCE, status=1)["error"]
            host_link = run(daemon, "isolate", "gpu02:mlx5_0", "--dry-run", status=1)
            assert host_link["target"] == "leaf02:1"
            assert len(ufm.puts) == 2

    async with Ufm(*cables) as ufm:
        ufm.cells = {name: {"PortXmitDataExtended": 0, "Link_Down_IB": 0} for name in ufm.peers}
        await asyncio.to_thread(operate, ufm)


async def test_gnmi_disables_a_link_and_enables_it_again(tmp_path):
    cables = [(f"leaf{x}", "Ethernet1", f"gpu0{x}", "eth2") for x in (1, 2)]
    cables += [
        (f"leaf{x}", f"swp{y}", f"spine{y}", f"et-0/0/1:{x}") for x in (1, 2) for y in (1, 2)
    ]
    switches = {name: Switch(name, {}) for name in ("leaf1", "leaf2", "spine1", "spine2")}
    for name, port, *far in (*cables, *((*x[2:], *x[:2]) for x in cables)):
        if name in switches:
            switches[name].leaves |= interface(port) | neighbour(port, *far)
    switches["spine1"].leaves |= managed_at("Management1", "127.0.0.1")
    switches["spine2"].leaves |= managed_at("Loopback0", "127.0.0.1")
    status = "/interfaces/interface[name=et-0/0/1:1]/state/admin-status"

    async def sample():
        while True:
            for switch in switches.values():
                switch.send({"/system/state/hostname": switch.leaves["/system/state/hostname"]})
            await asyncio.sleep(0.1)

    def operate():
        targets = json.dumps([switch.address for switch in switches.values()])
        config = f"""{START}
            collector = [{{type = "gnmi", targets = {targets}, tls = false}}]
            actuator = [{{type = "gnmi"}}]
        """
        with Daemon(tmp_path, config=config) as daemon:
            daemon.sweeps(3)
            refused = run(daemon, "isolate", "leaf2:swp2", *FORCE, status=1)
            assert "managed in band" in refused["error"]
            assert run(daemon, "isolate", "leaf1:swp1", "--yes")["action"]["state"] == "done"
            assert switches["spine1"].leaves[status] == "DOWN"
        with Daemon(tmp_path, config=config) as daemon:
            assert run(daemon, "restore", "leaf1:swp1", "--yes")["ok"]
            assert switches["spine1"].leaves[status] == "UP"
        assert [len(switch.sets) for switch in switches.values()] == [0, 0, 2, 0]

    async with AsyncExitStack() as stack:
        for switch in switches.values():
            stack.push_async_callback((await switch.start()).stop)
        stack.push_async_callback(cancel, asyncio.create_task(sample()))
        await asyncio.to_thread(operate)
