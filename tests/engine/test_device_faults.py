"""A fault that only a log shows pages once, takes in its effects, and ends only on evidence."""

from dataclasses import replace

import pytest

from fabwatch.model.address_table import host_addresses
from fabwatch.model.job import Outcome
from fabwatch.model.log_line import LineType, Origin
from fabwatch.web.fitness import check
from tests.engine.test_log_lines import LogsOnly, log, logged
from tests.support.rig import Rig, job

ADAPTER, GPU = "0000:41:00.0", "0000:91:00.0"


def kernel(rig, type, pci=ADAPTER, name="h1", after=1.0, **more):
    return log(rig, type, name, after, Origin.KERNEL, pci, **more)


def fabric(**more):
    rig = Rig(**more)
    rig.addresses = {"h1:mlx5_0": host_addresses(ADAPTER)}
    return rig.step(3)


def status(rig, host):
    return check(rig.snapshot, [host])["hosts"][0]["status"]


@pytest.mark.parametrize(
    ("type", "kind", "words"),
    [
        (LineType.MODULE_HOT, "optics", "Check the fans"),
        (LineType.ADAPTER_HOT, "device_fault", "Check the fans of h1"),
        (LineType.FIRMWARE_HUNG, "device_fault", "Power-cycle h1"),
        (LineType.GPU_LOST, "device_fault", "Power-cycle h1"),
        (LineType.NVLINK_FATAL, "device_fault", "Reset the GPUs of h1"),
    ],
)
@pytest.mark.parametrize("make", [fabric, Rig, lambda: LogsOnly(plan=False)])
def test_the_only_witness_pages_at_once(make, type, kind, words):
    rig = make().step()
    at = kernel(rig, type)
    incident = rig.step().incident
    assert (incident.kind, incident.severity, incident.began_at) == (kind, "warning", at)
    assert words in incident.lead.action
    assert incident.ports[0].node == "h1"
    assert logged(rig) == [(f"h1 {type}", at)]
    assert status(rig.restart().minutes(10), "h1") == "warning"
    assert rig.pages == [("opened", kind)]


def test_heat_then_hung_firmware_then_a_dead_link_are_one_incident():
    rig = fabric()
    kernel(rig, LineType.ADAPTER_HOT)
    kernel(rig, LineType.ADAPTER_HOT, "0000:41:00.1")
    kernel(rig.step(), LineType.FIRMWARE_HUNG)
    rig.down("h1:mlx5_0")
    incident = rig.minutes(60).incident
    assert rig.pages == [("opened", "device_fault")]
    assert incident.summary.startswith("Adapter mlx5_0 of h1")
    assert {"device_fault", "link_down"} <= {x.kind for x in incident.findings}
    assert status(rig, "h2") == "ok"


def test_a_link_that_drops_with_an_unknown_adapters_firmware_is_its_effect():
    rig = Rig().step(3)
    kernel(rig, LineType.FIRMWARE_HUNG)
    rig.down("h1:mlx5_2")
    assert rig.minutes(20).pages == [("opened", "device_fault")]
    rig.down("h1:mlx5_3")
    assert rig.minutes(10).pages[1:] == [("opened", "link_down")]


def test_another_link_of_the_host_keeps_its_own_incident():
    rig = fabric()
    kernel(rig, LineType.FIRMWARE_HUNG)
    rig.down("h1:mlx5_1")
    assert rig.minutes(10).pages == [("opened", "device_fault"), ("opened", "link_down")]


def test_a_lost_gpu_explains_its_switches_errors():
    rig = fabric()
    kernel(rig, LineType.GPU_LOST, GPU)
    for switch in range(3):
        kernel(rig, LineType.NVLINK_FATAL, f"0000:0{switch}:00.0", "h1:link48", 13)
    assert rig.step().incident.summary == "GPU 0000:91:00 of h1 has fallen off the bus"
    assert len(logged(rig)) == 4


def test_the_fatal_line_is_quoted_first_whatever_storm_is_around_it():
    rig = fabric()
    for step in range(3):
        for second in range(50):
            kernel(rig, LineType.NVLINK_ERROR, GPU, after=second)
        if step == 1:
            kernel(rig, LineType.NVLINK_FATAL, GPU, after=55)
        rig.step()
    assert rig.step().incident.lead.evidence["log"][0]["text"] == "h1 nvlink_fatal"
    assert "h1 nvlink_fatal" in dict(logged(rig))


def test_faults_of_a_hosts_other_parts_stay_apart():
    rig = fabric()
    kernel(rig, LineType.GPU_LOST, GPU)
    kernel(rig, LineType.FIRMWARE_HUNG)
    kernel(rig, LineType.PCIE_ERROR, "0000:e1:00.0")  # A disk.
    assert rig.step().open == [("device_fault", "warning")] * 2
    assert sorted(dict(logged(rig))) == ["h1 firmware_hung", "h1 gpu_lost"]


def test_a_host_that_crashes_with_its_gpu_pages_once():
    rig = fabric(jobs=(job(),))
    kernel(rig, LineType.GPU_LOST, GPU)
    rig.step().power_off("h1")
    assert {x.kind for x in rig.minutes(20).incident.findings} >= {"device_fault", "node_down"}
    assert [x for x in rig.pages if x[0] == "opened"] == [("opened", "device_fault")]


def test_hosts_that_fail_together_are_one_incident():
    rig = fabric()
    for host in range(1, 5):
        kernel(rig, LineType.NVLINK_FATAL, GPU, f"h{host}:link3", host)
    assert "3 other hosts" in rig.step().incident.summary
    assert rig.minutes(10).pages == [("opened", "device_fault")]
    (host,) = check(rig.snapshot, ["h4"])["hosts"]
    assert (host["status"], host["widespread"]) == ("warning", False)


def test_a_restart_of_the_host_ends_it():
    rig = fabric()
    kernel(rig, LineType.GPU_LOST, GPU)
    assert rig.minutes(180).open == [("device_fault", "warning")]
    rig.power_off("h1")
    rig.minutes(4).power_on("h1")
    assert rig.minutes(7).pages == [("opened", "device_fault"), ("resolved", "device_fault")]
    assert not rig.snapshot.resolved[0].unverified
    assert status(rig.minutes(20), "h1") == "ok"


@pytest.mark.parametrize(("type", "uptime"), [(LineType.PCIE_POWER, 12), (LineType.BOOTED, None)])
def test_a_line_of_a_new_boot_ends_it(type, uptime):
    rig = LogsOnly(plan=False).step()
    kernel(rig, LineType.GPU_LOST, GPU, uptime=90_000)
    kernel(rig.minutes(10), LineType.PCIE_ERROR, uptime=90_600)
    kernel(rig.minutes(10), type, uptime=uptime)
    assert rig.step().incident.cleared_at


def test_hung_firmware_lasts_until_the_adapter_carries_traffic():
    rig = fabric()
    rig.rate("h1:mlx5_0", rx_bytes=0)
    kernel(rig, LineType.FIRMWARE_HUNG)
    assert not rig.minutes(60).incident.cleared_at
    rig.rate("h1:mlx5_0", rx_bytes=1e9)
    assert rig.minutes(3).snapshot.incidents[0].cleared_at


def test_an_old_line_about_a_device_that_works_pages_no_one():
    rig = fabric()
    rig.rate("h1:mlx5_0", rx_bytes=1e9)
    kernel(rig, LineType.FIRMWARE_HUNG, after=-3600)
    assert not rig.minutes(10).events
    kernel(rig, LineType.GPU_LOST, GPU, after=-3 * 86400)
    assert rig.minutes(10).pages == [("opened", "device_fault")]


def test_a_repair_ends_it_and_the_same_line_brings_it_back():
    rig = fabric()
    kernel(rig, LineType.GPU_LOST, GPU)
    assert not rig.step().tell("repaired").minutes(10).open
    kernel(rig, LineType.GPU_LOST, GPU)
    assert rig.step().incident.repair.state == "failed"


def test_with_no_news_for_a_day_it_ends_as_unverified():
    rig = LogsOnly(plan=False, interval=600).step()
    kernel(rig, LineType.GPU_LOST, GPU)
    (incident,) = rig.minutes(25 * 60).snapshot.resolved
    assert "not seen to recover" in incident.summary


@pytest.mark.parametrize("pci", [ADAPTER, GPU])
def test_the_job_that_it_kills_is_charged_to_it(pci):
    rig = fabric(jobs=(job(),))
    rig.load(0.5)
    kernel(rig.minutes(30), LineType.GPU_LOST if pci == GPU else LineType.FIRMWARE_HUNG, pci)
    rig.step().jobs = (replace(job(), end=rig.now, outcome=Outcome.FAILED),)
    rig.load(0)
    impact = rig.minutes(5).incident.impact
    assert impact.jobs == ("train",)
    assert impact.gpu_hours_lost.expected > 50
    (run,) = rig.snapshot.jobs
    assert run.timeline_json()["incident"] == rig.incident.id
    assert run.verdict.summary.startswith("A failed device probably killed it")


def test_a_job_that_goes_on_loses_nothing_and_is_not_cleared():
    rig = fabric(jobs=(job(),))
    rig.load(0.5)
    kernel(rig.minutes(30), LineType.GPU_LOST, GPU)
    impact = rig.minutes(60).incident.impact
    assert (impact.gpus_at_risk, impact.gpu_hours_lost.high) == (512, 0)
    assert rig.snapshot.jobs[0].timeline_json()["verdict"] == "blind"
