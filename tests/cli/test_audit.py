import json
import time

import pytest

from fabwatch.runtime.files import load_topology
from tests.support.auditing import audit, burn_in, discovery, failed, kinds, verdicts
from tests.support.nvidia import LOST, Gpu, query_xml
from tests.support.processes import fabwatch


def test_a_whole_fabric_has_no_findings_but_proves_no_cable(tmp_path):
    found = audit(discovery(tmp_path / "f"))
    assert found["findings"] == []
    assert set(verdicts(found).values()) == {"insufficient_evidence"}


def test_what_is_missing_or_slow_shows_beside_its_peers_ranked(tmp_path):
    path = discovery(
        tmp_path / "f", without=[("gpu4 mlx5_1", 1), ("leaf1", 12)], slow=[("leaf2", 10)]
    )
    assert [(x["kind"], x["nodes"]) for x in audit(path)["findings"]] == [
        ("short_of_rails", ["gpu4"]),
        ("slow_link", ["leaf2", "spine"]),
        ("short_of_uplinks", ["leaf1"]),
    ]
    assert kinds(audit(path, nodes="gpu[3-4],leaf1*")) == {
        "short_of_rails": 1,
        "short_of_uplinks": 1,
    }


@pytest.mark.slow
def test_saved_cabling_becomes_the_plan_and_is_never_overwritten(tmp_path):
    plan, whole = tmp_path / "plan.csv", discovery(tmp_path / "whole")
    whole.write_text(whole.read_text().replace("spine", "=spine"))
    assert fabwatch("audit", whole, "--save-topology", plan).returncode == 0
    assert ",=" not in plan.read_text()
    assert "=spine" in {node.name for node in load_topology(plan).nodes}
    assert audit(whole, plan)["findings"] == []
    assert "already exists" in fabwatch("audit", whole, "--save-topology", plan).stderr

    found = audit(discovery(whole, without=[("gpu4 mlx5_1", 1)]), discovery(tmp_path / "as built"))
    assert kinds(found) == {"link_down": 1}
    assert verdicts(found)["gpu4:mlx5_1"] == "fail"


def test_a_dead_cable_is_listed_once_and_hides_no_other_that_is_missing(tmp_path):
    dead, unplanned = [("leaf1", 12), ("gpu4 mlx5_1", 1)], [("leaf1", 13)]
    found = audit(discovery(tmp_path / "now", without=dead), discovery(tmp_path / "plan"))
    assert kinds(found) == {"link_down": 2}
    now = discovery(tmp_path / "now", without=dead + unplanned)
    found = audit(now, discovery(tmp_path / "plan", without=unplanned))
    assert kinds(found) == {"link_down": 2, "short_of_uplinks": 1}
    assert found["findings"][-1]["summary"] == "leaf1 has 2 uplinks, where its peers have 4"


def test_a_full_counter_with_no_other_finding_is_still_listed(tmp_path):
    (tmp_path / "t.csv").write_text("time,node,port,link_downs\n1,n,1,255\n1,n,2,255\n")
    assert kinds(audit(tmp_path / "t.csv")) == {"saturated": 1}


def test_each_cable_passes_fails_or_has_too_little_evidence(tmp_path):
    path = burn_in(tmp_path / "trace.csv")
    expected = {
        "n:good": "pass",
        "n:idle": "insufficient_evidence",
        "n:early": "fail",
        "n:bounce": "fail",
    }
    assert verdicts(audit(path)) == expected
    assert verdicts(audit(path, since=1.7e9 + 3600)) == expected | {"n:early": "pass"}
    assert verdicts(audit(path, since=1.7e9 + 7200))["n:good"] == "insufficient_evidence"


def test_a_cable_passes_only_if_the_errors_of_both_its_ends_were_read(tmp_path):
    plan = tmp_path / "plan.csv"
    for far, verdict, reasons in (
        ("n,idle", "pass", []),
        ("leaf,1", "insufficient_evidence", ["no error counter was read at leaf:1"]),
    ):
        plan.write_text(f"node_a,port_a,node_b,port_b\nn,good,{far}\n")
        found = audit(burn_in(tmp_path / "trace.csv"), plan, warn=print)
        (cable,) = (x for x in found["cables"] if x["b"])
        assert cable["verdict"] == verdict
        assert cable["reasons"] == reasons


def test_a_list_of_cables_cannot_show_init_or_without_a_plan_a_dead_cable(tmp_path):
    def unshown(*paths):
        return {x["kind"]: x["links"] for x in audit(*paths)["cannot_show"]}

    whole = discovery(tmp_path / "whole")
    short = discovery(tmp_path / "short", without=[("leaf1", 12)])
    counters = ("subnet_manager", "raw_ber", "lifetime_errors", "lifetime_downs")
    assert unshown(short) == dict.fromkeys(counters, 27) | {"dead_cable": 0, "routing": 27}
    assert unshown(short, whole) == dict.fromkeys(counters, 27) | {"routing": 28}


def two_rails(tmp_path, first, second):
    """Audit one reading of a planned host, given `up,enabled` at each of its switch ports."""
    plan, reading = tmp_path / "plan.csv", tmp_path / "reading.csv"
    plan.write_text("node_a,port_a,node_b,port_b\ngpu1,mlx5_0,leaf,1\ngpu1,mlx5_1,leaf,2\n")
    reading.write_text(f"time,node,port,up,enabled\n1,leaf,1,{first}\n1,leaf,2,{second}\n")
    return audit(reading, plan)


def test_a_cable_that_is_shut_down_fails_although_it_is_no_incident(tmp_path):
    (finding,) = two_rails(tmp_path, "1,1", "0,0")["findings"]
    assert finding["kind"] == "link_down"
    assert finding["summary"] == "gpu1:mlx5_1 ↔ leaf:2 is shut down"


def test_every_cable_of_a_host_that_is_off_fails(tmp_path):
    found = two_rails(tmp_path, "0,1", "0,1")
    assert set(kinds(found)) == {"link_down"}
    assert failed(found) == {"gpu1:mlx5_0", "gpu1:mlx5_1"}


def test_planned_cables_fail_if_discovery_finds_neither_of_their_nodes(tmp_path):
    lost = [(f"gpu{host} mlx5_0", 1) for host in range(3)] + [("leaf0", x) for x in range(10, 14)]
    found = audit(discovery(tmp_path / "now", without=lost), discovery(tmp_path / "plan"))
    assert len(failed(found)) == len(lost)


@pytest.mark.slow
def test_strict_exits_1_unless_every_cable_passes(tmp_path):
    path = burn_in(tmp_path / "trace.csv")
    assert fabwatch("audit", path).returncode == 0
    done = fabwatch("audit", path, "--strict", "--json")
    assert done.returncode == 1
    assert json.loads(done.stdout)["verdicts"]["fail"] == 2
    path.write_text(
        "\n".join(x for x in path.read_text().split("\n") if "good" in x or "time" in x)
    )
    assert fabwatch("audit", path, "--strict").returncode == 0
    assert "matches no node" in fabwatch("audit", path, "--strict", "--nodes", "typo").stderr


def test_one_look_at_counters_finds_lifetime_errors_downs_and_saturation(tmp_path):
    rows = ["1,0,4", "2,9000,4", "3,0,40", "4,65535,4", "5,30,5"]
    text = "".join(f"1,n,{row},{2 * 10**14},400\n" for row in rows)
    (tmp_path / "t.csv").write_text(
        f"time,node,port,symbol_errors,link_downs,rx_bytes,speed_gbps\n{text}"
    )
    found = audit(tmp_path / "t.csv")
    assert [(x["kind"], x["ports"][0]["port"]) for x in found["findings"]] == [
        ("lifetime_errors", "4"),
        ("lifetime_errors", "2"),
        ("lifetime_downs", "3"),
    ]
    full = found["findings"][0]
    assert full["summary"].endswith("; a counter of n:4 is stuck at its maximum")
    assert "perfquery -R" in full["action"]
    assert [verdicts(found)[port] for port in ("n:1", "n:5")] == ["pass", "pass"]


def test_one_look_fails_a_raw_ber_over_the_limit(tmp_path):
    rows = "".join(f"1,n,{port},{10**16},{10**bad},0,{10**15}\n" for port, bad in ((1, 8), (2, 12)))
    header = "time,node,port,rx_bits,corrected_bits,symbol_errors,rx_bytes"
    (tmp_path / "t.csv").write_text(f"{header}\n{rows}")
    assert verdicts(audit(tmp_path / "t.csv")) == {"n:1": "pass", "n:2": "fail"}


@pytest.mark.slow
def test_a_host_that_never_came_up_or_fell_silent_is_not_accepted(tmp_path):
    rows = ["time,node,port,rx_bytes,symbol_errors"]
    for minute in range(0, 180, 2):
        alive = ("a", "b") if minute < 100 else ("a",)
        rows += [f"{minute * 60},{node},1,{minute * 10**12},0" for node in alive]
    (tmp_path / "t.csv").write_text("\n".join(rows))
    found = audit(tmp_path / "t.csv", nodes="a,b,c")
    assert verdicts(found) == {"a:1": "pass", "b:1": "insufficient_evidence"}
    assert [(each["kind"], each["nodes"]) for each in found["findings"]] == [("absent", ["c"])]
    assert fabwatch("audit", tmp_path / "t.csv", "--nodes", "a,c", "--strict").returncode == 1


def test_since_a_clear_one_down_fails_a_cable(tmp_path):
    for device, downs in enumerate((0, 0, 1)):
        folder = tmp_path / f"sys/mlx5_{device}/ports/1/counters"
        folder.mkdir(parents=True)
        for name, value in (("link_downed", downs), ("symbol_error", 0), ("port_rcv_data", 10**14)):
            (folder / name).write_text(str(value))
    assert list(verdicts(audit(tmp_path / "sys")).values()) == ["pass"] * 3
    since = time.time() - 4 * 3600
    assert list(verdicts(audit(tmp_path / "sys", since=since)).values()) == ["pass", "pass", "fail"]


def nvlink_status(path, model, links, inactive):
    gpus = [
        Gpu(model, {x: "<inactive>" if x in dead else "25 GB/s" for x in range(links)})
        for dead in inactive
    ]
    path.write_text("".join(gpu.nvlink(index, "-s") for index, gpu in enumerate(gpus)))
    return path


def test_every_dead_nvlink_is_found_when_most_gpus_have_one(tmp_path):
    inactive = [(), (0, 4), (2,), (5,), (1, 3)]
    found = audit(nvlink_status(tmp_path / "s", "Tesla V100-SXM2-16GB", 6, inactive))
    assert failed(found) == {f"host:gpu{i}/link{x}" for i, xs in enumerate(inactive) for x in xs}
    assert len(found["cables"]) == 30


@pytest.mark.parametrize(
    ("inactive", "expected"),
    [
        pytest.param([(), (), range(12)], 0, id="a card with no bridge"),
        pytest.param([(), (), range(4), range(4)], 0, id="a pair with two bridges of three"),
        pytest.param([(), (), (7,), (7,)], 2, id="one link of a bridge"),
    ],
)
def test_cards_may_lack_whole_bridges_but_not_one_link(tmp_path, inactive, expected):
    found = audit(nvlink_status(tmp_path / "s", "NVIDIA A100 80GB PCIe", 12, inactive))
    assert len(failed(found)) == expected


def test_a_board_with_no_nvlink_up_is_warned_of(tmp_path):
    warnings = []
    audit(nvlink_status(tmp_path / "s", "NVIDIA H100", 2, [(0, 1)] * 4), warn=warnings.append)
    assert ["no GPU has an NVLink up" in each for each in warnings] == [True]


LOST_BY_NUMBER = "Unable to determine the device handle for GPU1: 0000:91:00.0: Unknown Error\n"
LOST_GPUS = {
    "in its values": (query_xml({0: Gpu(), 1: Gpu(health="GPU is lost")}, 2), "host:gpu1"),
    "above the XML": (LOST_BY_NUMBER + query_xml({0: Gpu(), 2: Gpu()}, 3), "host:gpu1"),
    "among links": (f"{Gpu().nvlink(0, '-s')}{LOST}\n{Gpu().nvlink(2, '-s')}", "host:gpu1"),
    "and no more": (LOST_BY_NUMBER, "host:gpu1"),
    "on one host of two": (
        "".join(f"n1: {line}\n" for line in Gpu().nvlink(0, "-s").splitlines())
        + f"n2: {LOST_BY_NUMBER}",
        "n2:gpu1",
    ),
}


@pytest.mark.parametrize("name", LOST_GPUS)
def test_a_lost_gpu_fails_however_nvidia_smi_says_it(tmp_path, name):
    (text, gpu), warnings = LOST_GPUS[name], []
    (tmp_path / "smi").write_text(text)
    found = audit(tmp_path / "smi", warn=warnings.append)
    assert [x["summary"] for x in found["findings"]] == [f"{gpu} is lost: its PCIe link is down"]
    assert failed(found) == {f"{gpu}/pcie"}
    assert ["gpu1: it is lost" in each for each in warnings] == [True]


def test_the_dgx_fabric_s_missing_leaf_and_swapped_pair(samples):
    rails, swap, *rest = audit(samples / "infiniband/ibnetdiscover/ndr-dgx.txt")["findings"]
    assert rails["kind"] == "short_of_rails"
    assert len(rails["nodes"]) == 10
    assert "the leaf of their missing rail" in rails["action"]
    assert swap["kind"] == "miswired"
    adapters = {x["port"] for x in swap["ports"] if x["node"] == "b08-p1-dgx-08-c01"}
    assert adapters == {"HCA-5", "HCA-6"}
    assert {each["kind"] for each in rest} == {"short_of_uplinks"}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("ibnetdiscover/hdr-selene-compute.txt.gz", {"short_of_uplinks": 13}),
        (
            "ibnetdiscover/hdr-director-putty-log.txt.gz",
            {"short_of_rails": 3, "short_of_uplinks": 5},
        ),
        ("ibnetdiscover/edr-cs7500-director.txt", {"short_of_uplinks": 1}),
        ("ibdiagnet/hdr-cs8500.ibnetdiscover", {"short_of_rails": 1, "short_of_uplinks": 2}),
        ("ibnetdiscover/hdr-lab-loopback-lid0.txt", {"slow_link": 2}),
    ],
)
def test_other_real_fabrics_show_what_they_lack_and_no_miswiring(samples, name, expected):
    assert kinds(audit(samples / "infiniband" / name)) == expected


def test_one_long_outage_in_a_trace_is_listed_once(tmp_path):
    rows = (f"{1790000000 + 60 * t},n,1,{int(not 10 <= t < 18)},{int(t >= 10)}" for t in range(40))
    (path := tmp_path / "trace.csv").write_text("\n".join(["time,node,port,up,link_downs", *rows]))
    (finding,) = json.loads(fabwatch("audit", path, "--json").stdout)["findings"]
    assert "stayed down" in finding["summary"]
