import os
import shlex
import shutil
import signal
import socket
import sys
from collections import defaultdict
from pathlib import Path

import pytest

from tests.support.deployment import DEPLOY, output
from tests.support.processes import FABWATCH, PATIENCE, Daemon, need

UNITS = sorted(DEPLOY.glob("systemd/*.service"))
DROP_INS = [each.stem for each in DEPLOY.glob("systemd/drop-ins/*.conf")]

each_unit = pytest.mark.parametrize("unit", UNITS, ids=lambda unit: unit.name)


def settings(unit):
    return dict(line.split("=", 1) for line in unit.read_text().splitlines() if "=" in line)


def loaded(unit, drop_ins, folder):
    """systemd's own dump of a unit that it accepts: each setting's lines, by name."""
    installed = folder / unit.name
    here = str(Path(sys.executable).parent)
    installed.write_text(unit.read_text().replace("/opt/fabwatch/bin", here))
    (folder / f"{unit.name}.d").mkdir()
    for each in drop_ins:
        shutil.copy(DEPLOY / f"systemd/drop-ins/{each}.conf", folder / f"{unit.name}.d")
    verify = need("systemd-analyze", "systemd"), "verify", "--recursive-errors=no", installed
    found = defaultdict(list)
    for line in output(*verify, env=os.environ | {"SYSTEMD_LOG_LEVEL": "debug"}).splitlines():
        name, _, value = line.strip().partition(":")
        found[name].append(value.strip())
    return found


@each_unit
def test_alone_it_has_no_capability_and_may_open_only_adapters_and_gpus(unit, tmp_path):
    dump = loaded(unit, [], tmp_path)
    assert dump["CapabilityBoundingSet"] == [""]
    devices = {each.split()[0] for each in dump["DeviceAllow"]} - {"char-rtc"}
    assert devices == {"char-infiniband_mad", "char-nvidia*", "char-kfd", "char-drm"}


@each_unit
def test_reading_modules_adds_one_capability(unit, tmp_path):
    dump = loaded(unit, ["modules"], tmp_path)
    assert dump["CapabilityBoundingSet"] == dump["AmbientCapabilities"] == ["cap_net_admin"]


@each_unit
@pytest.mark.parametrize("drop_ins", [["mlxlink"], DROP_INS], ids=["alone", "with the others"])
def test_mlxlink_can_read_pci_config_space(unit, drop_ins, tmp_path):
    dump = loaded(unit, drop_ins, tmp_path)
    (capabilities,) = dump["CapabilityBoundingSet"]
    assert {"cap_sys_admin", "cap_sys_rawio", "cap_net_admin"} <= set(capabilities.split())
    assert dump["User"] == ["root"]
    assert not dump["DeviceAllow"]


@each_unit
def test_it_is_unprivileged_and_sandboxed(unit):
    assert settings(unit)["User"] == "fabwatch"
    output(need("systemd-analyze", "systemd"), "security", "--offline=true", "--threshold=25", unit)


@each_unit
def test_it_runs_a_config_that_ships(unit):
    *_, flag, config = shlex.split(settings(unit)["ExecStart"])
    assert flag == "--config"
    assert (DEPLOY / Path(config).name).is_file()


def test_the_user_can_be_made(tmp_path):
    (tmp_path / "etc").mkdir()
    sysusers = need("systemd-sysusers", "systemd")
    output(sysusers, "--dry-run", f"--root={tmp_path}", DEPLOY / "systemd/fabwatch.sysusers")


def test_the_daemon_speaks_as_its_unit_expects(tmp_path):
    address = f"@fabwatch-test-{os.getpid()}"
    given = {"NOTIFY_SOCKET": address, "STATE_DIRECTORY": str(tmp_path / "state")}
    config = '[[collector]]\ntype = "emulator"\nfabric = "small"\n'
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(address.replace("@", "\0"))
        systemd.settimeout(PATIENCE)

        def hears(*messages):
            awaited = set(messages)
            while awaited:
                awaited.discard(systemd.recv(100).decode())

        environment = os.environ | given | {"XDG_STATE_HOME": ""}
        with Daemon(tmp_path, config=config, env=environment, program=FABWATCH) as daemon:
            hears("READY=1", "WATCHDOG=1")
            assert (tmp_path / "state/token").is_file()
            daemon.process.send_signal(signal.SIGHUP)
            daemon.until(lambda: "Reloaded" in daemon.log, "the reload")
            assert daemon.stop() == 0
            hears("STOPPING=1")
