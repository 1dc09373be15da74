"""Every real log gives the events that its SOURCES.md describes, and one incident for a cause."""

import json
from collections import Counter

import pytest

from tests.support.processes import fabwatch

# By file: its events, the kinds of its incidents above `info`, and the verdict on a job.
EXPECTED = {
    "logs/cumulus-flap-protection": ("flap_protection", "flap", None),
    "logs/kernel-aer-correctable": ("pcie_error*2", "", None),
    "logs/kernel-aer-older-wording": ("pcie_error", "", None),
    "logs/kernel-mlx5-firmware-error": ("firmware_hung", "device_fault", None),
    "logs/kernel-mlx5-ib-port-state": ("link_init link_up", "", None),
    "logs/kernel-mlx5-overheat": ("adapter_hot*2 firmware_hung*2", "device_fault", None),
    "logs/kernel-mlx5-switch-reboot": ("link_down*3", "", None),
    "logs/kernel-mlx5-up-without-down": ("link_up*3", "", None),
    "logs/kernel-xid145-xid149": ("nvlink_error*9 nvlink_fatal", "device_fault", None),
    "logs/nccl-not-a-link-fault": ("memory_error*3", "", "software"),
    "logs/nccl-roce-retry-exceeded": ("retry_exceeded*2", "", "network"),
    "logs/nccl-with-hca": ("flush_error retry_exceeded", "", "network"),
    "logs/opensm-blackhole-subnet-up": ("no_answer*2 routes_configured", "", None),
    "logs/opensm-standby-takes-over": ("manager_state*4 no_answer*3 routes_configured", "", None),
    "logs/slurm-node-fail": ("node_failed job_cancelled", "", "node_failure"),
    "logs/sonic-admin-shutdown": ("admin_down link_down", "", None),
    "logs/switches-on-the-wire": ("link_down*3 link_up*3 admin_down", "link_down*3", None),
    "logs/ucx-async-event": ("reregistration*2", "", "unknown"),
    "logs/ucx-retry-exceeded": ("retry_exceeded*2", "", "network"),
    "nvlink/fabricmanager": ("nvlink_error", "", None),
    "nvlink/kernel-xid149": ("nvlink_fatal*5 gpu_recovery*2", "device_fault", None),
    "nvlink/kernel-xid74-xid145": ("nvlink_fatal nvlink_error", "device_fault", None),
    "nvlink/kernel-xid79-sxid20034": ("gpu_lost nvlink_fatal*4", "device_fault", None),
    "infiniband/kernel/mlx5-cable-unplugged": ("module_unplugged", "", None),
    "infiniband/kernel/mlx5-gpud-lines": ("module_hot pcie_power", "optics", None),
    "infiniband/opensm/state-change-port-label": ("link_down", "", None),
    "infiniband/opensm/trap128-heavy-sweep": (
        "link_changed link_down port_removed*2 routes_configured",
        "",
        None,
    ),
    "infiniband/opensm/trap131": ("link_error", "", None),
}


def counted(text):
    pairs = (word.partition("*") for word in text.split())
    return Counter({name: int(count or 1) for name, _, count in pairs})


def run(*arguments):
    done = fabwatch(*arguments, "--json")
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)


@pytest.mark.parametrize("name", EXPECTED)
def test_a_sample_log(samples, name):
    events, kinds, job = EXPECTED[name]
    listed = run("inspect", samples / f"{name}.log")["events"]
    assert Counter(x["type"] for x in listed) == counted(events)
    report = run("analyze", samples / f"{name}.log")
    assert Counter(x["kind"] for x in report["incidents"] if x["severity"] != "info") == counted(
        kinds
    )
    assert report["verdict"] == ("fail" if kinds else "insufficient_evidence")
    assert report.get("job_log", {}).get("verdict") == job
    assert report["incidents"] == [] or "link_down" in events or kinds


def test_a_flap_storm_is_one_incident_and_a_link_logged_at_both_ends_is_another(samples):
    report = run("analyze", *(samples / "traces/cisco-flap-syslog").glob("*.log"))
    by_ports = {
        " ".join(sorted(x["node"] + x["port"][-3:] for x in each["ports"])): each
        for each in report["incidents"]
    }
    assert (len(report["incidents"]), set(by_ports)) == (2, {"leaf3/30", "leaf30/8 spine20/8"})
    findings = {x["kind"]: x["evidence"] for x in by_ports["leaf3/30"]["findings"]}
    assert findings["flap"]["downs"] > 250
    assert "stayed down for 103 min" in by_ports["leaf3/30"]["summary"]
