"""`analyze` and `audit` answer yes, no or "cannot tell", and notice what has gone."""

import json
import os

import pytest

from tests.support.analysing import analyze, raised
from tests.support.auditing import audit, burn_in, failed
from tests.support.ethtool import module
from tests.support.ibstat import ibstat, prefixed
from tests.support.nvidia import Gpu
from tests.support.processes import fabwatch

WHOLE = {"up": 1, "speed_gbps": 400, "link_downs": 0, "symbol_errors": 0}


def trace(path, values, minutes=10, more=""):
    cells = ",".join(map(str, values.values()))
    rows = "".join(f"{60 * x},n,{port},{cells}\n" for x in range(minutes) for port in (1, 2))
    path.write_text(f"time,node,port,{','.join(values)}\n{rows}{more}")
    return path


def unshown(report):
    return {each["kind"]: each["links"] for each in report["cannot_show"]}


def snapshots(tmp_path, *texts, hours=1):
    paths = [tmp_path / f"snapshot{at}" for at in range(len(texts))]
    for at, (path, text) in enumerate(zip(paths, texts, strict=True)):
        path.write_text(text)
        os.utime(path, (1769860800 + at * hours * 3600,) * 2)
    return paths


def test_a_quiet_trace_passes_and_names_what_it_cannot_show(tmp_path):
    report = analyze(trace(tmp_path / "t", WHOLE))
    assert report["verdict"] == "pass"
    assert report["reasons"] == []
    kinds = ["optics", "ber_drift", "congestion", "subnet_manager", "miswired"]
    kinds += ["retraining", "replays", "packet_loss", "discards", "retransmits", "idle_rail"]
    kinds += ["routing", "partition"]
    assert unshown(report) == dict.fromkeys(kinds, 2)


@pytest.mark.parametrize(
    ("column", "kind"),
    [
        ("up", "link_down"),
        ("speed_gbps", "degraded"),
        ("link_downs", "flap"),
        ("symbol_errors", "link_errors"),
    ],
)
def test_without_a_basic_value_analyze_cannot_tell(tmp_path, column, kind):
    report = analyze(trace(tmp_path / "t", WHOLE | {column: ""}))
    assert report["verdict"] == "insufficient_evidence"
    assert unshown(report)[kind] == 2
    assert report["reasons"] == [f"the input cannot show {kind}"]


@pytest.mark.parametrize(("minutes", "shown"), [(2, set()), (15, {"optics", "congestion"})])
def test_a_value_counts_only_if_it_is_sampled_for_long_enough(tmp_path, minutes, shown):
    values = WHOLE | {"rx_power_dbm_lane1": 1, "tx_wait_ticks": 0, "raw_ber": 1e-9}
    report = analyze(trace(tmp_path / "t", values, minutes))
    assert {"optics", "congestion", "ber_drift"} - unshown(report).keys() == shown
    assert ("link_errors" in unshown(report)) == (minutes == 2)


def test_a_planned_link_that_the_trace_lacks_is_not_healthy(tmp_path):
    rows = "".join(f"n,{port},leaf,{port}\n" for port in (1, 2, 3))
    (tmp_path / "plan").write_text(f"node_a,port_a,node_b,port_b\n{rows}")
    report = analyze(trace(tmp_path / "t", WHOLE), topology=tmp_path / "plan")
    assert report["verdict"] == "insufficient_evidence"
    assert unshown(report)["link_down"] == 1


def test_a_trace_that_ends_just_after_a_link_went_down_does_not_pass(tmp_path):
    report = analyze(trace(tmp_path / "t", WHOLE, more="600,n,1,1,400,0,0\n600,n,2,0,400,0,0\n"))
    assert report["verdict"] == "insufficient_evidence"
    assert report["reasons"] == ["it ends with n:2 down or not Active"]


def test_a_full_counter_leaves_analyze_unable_to_tell(tmp_path):
    report = analyze(trace(tmp_path / "t", WHOLE | {"symbol_errors": 65535}))
    assert report["verdict"] == "insufficient_evidence"
    assert "full counter" in report["reasons"][-1]


@pytest.mark.slow
def test_cannot_tell_is_in_the_text_and_the_page_and_exits_0(tmp_path):
    path = trace(tmp_path / "t", {"tx_bytes": 0})
    done = fabwatch("analyze", path, "--html", tmp_path / "page.html")
    assert done.returncode == 0
    assert "no GPU-hours lost" not in done.stdout
    for text in (done.stdout, (tmp_path / "page.html").read_text()):
        assert "Cannot tell whether all is well: the input cannot show link_down, flap" in text
        assert "This input cannot show optics: it needs optical power" in text


def test_active_ports_do_not_show_that_a_manager_runs(tmp_path):
    path = trace(tmp_path / "t", WHOLE | {"port_state": "Active"})
    for report in (analyze(path), audit(path)):
        (entry,) = (x for x in report["cannot_show"] if x["kind"] == "subnet_manager")
        assert entry["links"] == 2
        assert "stay Active" in entry["reason"]


def test_an_audit_gives_one_verdict(tmp_path):
    path = burn_in(tmp_path / "trace.csv")
    lines = path.read_text().split("\n")
    assert audit(path)["verdict"] == "fail"
    assert ("takes links down" in audit(path)["caution"]) == 1
    for ports, verdict, reasons in (
        (("good",), "pass", []),
        (("good", "idle"), "insufficient_evidence", ["too little evidence on 1 cable"]),
    ):
        path.write_text("\n".join(x for x in lines if x.split(",")[2] in ("port", *ports)))
        found = audit(path)
        assert found["verdict"] == verdict
        assert found["reasons"] == reasons
        assert found["caution"] is None
        assert unshown(found).keys() == {"link_down", "raw_ber"}


@pytest.mark.parametrize(("dbm", "verdict"), [(-12, "fail"), (1, "insufficient_evidence")])
def test_one_look_finds_light_below_the_module_s_limit(tmp_path, dbm, verdict):
    paths = snapshots(tmp_path, module(1, dbm))
    assert audit(*paths)["verdict"] == analyze(*paths)["verdict"] == verdict


def test_a_cable_that_an_exporter_lists_is_not_missing(tmp_path):
    labels = 'guid="0x20",hca="n1 mlx5_0",port="1",uplink="leaf",uplink_guid="0x10",uplink_port="3"'
    text = f'infiniband_hca_uplink_info{{{labels},uplink_type="SW"}} 1\n'
    text += 'infiniband_hca_port_symbol_error_total{guid="0x20",port="1"} 0\n'
    found = audit(*snapshots(tmp_path, text))
    assert found["findings"] == []
    assert [x["b"]["node"] for x in found["cables"]] == ["leaf"]


def test_output_with_no_link_is_no_all_clear(tmp_path):
    own_port = "# Port counters: Lid 1 port 0 (CapMask: 0x1300)\nLinkDownedCounter:....0\n"
    assert analyze(*snapshots(tmp_path, own_port, own_port))["reasons"] == ["no link is up"]


def test_strict_fails_if_a_host_did_not_answer(tmp_path):
    counters = f"NIC statistics:\n  rx_bytes_phy: {10**15}\n  rx_crc_errors_phy: 0\n"
    text = prefixed(n1=counters, n2=counters)
    for more, status in (("", 0), ("pdsh@login: n3: ssh exited with exit code 255\n", 1)):
        (tmp_path / "eth0").write_text(text + more)
        done = fabwatch("audit", tmp_path / "eth0", "--strict", "--json")
        found = json.loads(done.stdout)
        assert done.returncode == status
        assert found["verdicts"]["pass"] == 2
        assert ["hosts may be missing" in each for each in found["reasons"]] == [True] * status


def test_strict_fails_if_a_live_source_cannot_be_read(tmp_path):
    folder = tmp_path / "ib/mlx5_0/ports/1/counters"
    folder.mkdir(parents=True)
    (folder / "symbol_error").write_text("0")
    (folder / "port_rcv_data").write_text(str(10**14))
    source = '[[collector]]\ntype = "sysfs"\nname = "{0}"\nroot = "{0}"\n'
    for roots, status in ((["ib"], 0), (["ib", "gone"], 1)):
        (tmp_path / "c.toml").write_text("".join(map(source.format, roots)))
        done = fabwatch("audit", "--config", tmp_path / "c.toml", "--strict")
        assert done.returncode == status
        assert ("Cannot tell" in done.stdout) == bool(status)


@pytest.mark.parametrize("hours", [1, 24 * 7])
def test_an_adapter_that_a_later_snapshot_lacks_is_a_fault(tmp_path, hours):
    before, after = ibstat(*["Active"] * 3), ibstat(*["Active"] * 2)
    report = analyze(*snapshots(tmp_path, before, after, after, hours=hours))
    assert report["verdict"] == "fail"
    assert raised(report) == {("link_down", "host:mlx5_2")}
    assert report["incidents"][0]["resolved_at"] is None
    assert analyze(*snapshots(tmp_path, after, before, hours=hours))["incidents"] == []


@pytest.mark.parametrize("query", ["-s", "-e"])
def test_a_gpu_that_a_later_snapshot_lacks_is_one_fault(tmp_path, query):
    gpus = [Gpu().nvlink(index, query) for index in range(3)]
    (incident,) = analyze(*snapshots(tmp_path, "".join(gpus), "".join(gpus[:2])))["incidents"]
    assert incident["summary"].startswith("4 links of host:gpu2 went missing")


def test_a_host_that_a_later_snapshot_lacks_is_named_but_not_blamed(tmp_path):
    one = ibstat("Active", "Active")
    report = analyze(*snapshots(tmp_path, prefixed(n1=one, n2=one), prefixed(n1=one)))
    assert [(x["severity"], x["kind"]) for x in report["incidents"]] == [("info", "source_down")]
    assert report["verdict"] == "insufficient_evidence"
    assert "A later snapshot lacks 1 node: n2" in report["reasons"]


def test_an_unused_adapter_may_go(tmp_path):
    assert (
        analyze(*snapshots(tmp_path, ibstat("Active", "Down"), ibstat("Active")))["incidents"] == []
    )


@pytest.mark.parametrize(("adapters", "gone"), [(2, ["n1:mlx5_2"]), (1, [])])
def test_a_planned_adapter_that_its_host_does_not_list_is_down(tmp_path, adapters, gone):
    rows = "".join(f"n1,{x},leaf,{at}\n" for at, x in enumerate(("eth0", "mlx5_0", "mlx5_2"), 1))
    (tmp_path / "plan").write_text(f"node_a,port_a,node_b,port_b\n{rows}")
    (path,) = snapshots(tmp_path, prefixed(n1=ibstat(*["Active"] * adapters)))
    assert failed(audit(path, tmp_path / "plan")) == set(gone)
    assert [x[-1] for x in raised(analyze(path, topology=tmp_path / "plan"))] == gone
