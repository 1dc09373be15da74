"""`inspect` and `analyze` on logs, alone and beside traces and saved output."""

import gzip
import json
import os
import tarfile
import tracemalloc
from datetime import UTC, datetime

import pytest

from fabwatch.config.fabric import FabricConfig
from fabwatch.formats.logs.scanner import Scanner
from fabwatch.offline.inspection import UnknownFormatError, inspect
from fabwatch.offline.logs import reading
from fabwatch.offline.recording import load_recording
from fabwatch.runtime.files import read_log
from fabwatch.util.errors import InputError
from tests.support import ib_output as written
from tests.support.analysing import analyze, raised
from tests.support.processes import fabwatch

T0 = 1769860800  # 2026-01-31 12:00 UTC.
HUNG = (
    "mlx5_core 0000:18:00.0: poll_health:801:(pid 0): device's health compromised"
    " - reached miss count"
)
NOISE = "usb 1-1: new high-speed USB device number 2"
IBSTAT = (
    "CA 'mlx5_0'\n\tPort 1:\n\t\tState: Initializing\n\t\tPhysical state: LinkUp\n\t\tRate: 10\n"
)
TRAINING = "step 100 | loss 2.31 | transport ok | 512 ms\n"
CABLES = "node_a,port_a,node_b,port_b\ngpu01,mlx5_0,leaf1,swp1\ngpu02,mlx5_0,leaf1,swp2\n"


def retry(host="gpu01", peer="192.0.2.2", prefix=""):
    return (
        f"{prefix}{host}:71:93 [0] transport/net_ib.cc:2244 NCCL WARN NET/IB: Got completion from"
        f" peer {peer}<4000> with status=12 opcode=0 len=0 vendor err 129 (Recv) hca mlx5_0\n"
    )


def syslog(seconds, message, host="gpu01", stamp="%Y-%m-%dT%H:%M:%SZ"):
    return f"{datetime.fromtimestamp(T0 + seconds, UTC):{stamp}} {host} kernel: {message}\n"


def dmesg(uptime, message):
    return f"[{uptime:12.6f}] {message}\n"


def state(word):
    return f"mlx5_core 0000:18:00.0 mlx5_0: Port: 1 Link {word}"


def bounces(*times, line=syslog, **options):
    pairs = (
        line(x, state("DOWN"), **options) + line(x + 4, state("ACTIVE"), **options) for x in times
    )
    return line(times[0] - 100, state("ACTIVE"), **options) + "".join(pairs)


def trace(*downs, start=T0):
    ports = {"gpu01,mlx5_0": downs, "leaf1,swp1": downs, "gpu02,mlx5_0": (), "leaf1,swp2": ()}
    rows = (
        f"{start + time},{port},1,400,{sum(x < time for x in own)},0\n"
        for time in range(0, 1801, 30)
        for port, own in ports.items()
    )
    return "time,node,port,up,speed_gbps,link_downs,symbol_errors\n" + "".join(rows)


def downs_of(report):
    (incident,) = report["incidents"]
    return incident["findings"][0]["evidence"]["downs"]


@pytest.fixture
def save(tmp_path):
    def save(text, name="saved.log", modified=T0 + 7200):
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        os.utime(path, (modified, modified))
        return path

    return save


def events(path):
    return [(x["node"], x["type"]) for x in inspect(path, 0).to_json(1)["events"]]


@pytest.mark.parametrize(
    "start",
    [
        TRAINING * 30_000,
        "step,time,node,loss\n1,2,3,4\n",
        "time,job,step_seconds\n1769860800,7,1.5\n",
        '{"step": 1, "loss": 2.5}\n' * 3,
        "JobId=7 JobName=x\n   JobState=RUNNING Reason=None\n   NodeList=gpu[01-02]\n",
        "| NVIDIA-SMI 570.1   Driver Version: 570.1 |\n",
        IBSTAT,
        " 45%|####      | 9/20\r" * 3,
    ],
    ids=["text", "near a trace", "pace", "json", "scontrol", "nvidia-smi", "ibstat", "progress"],
)
def test_a_job_is_recognised_whatever_it_printed_first(save, start):
    report = analyze(save(start + retry()))
    assert report["job_log"]["verdict"] == "network"
    assert (report["incidents"], report["verdict"]) == ([], "insufficient_evidence")


def test_a_table_that_quotes_a_log_stays_a_table(save):
    jobs = save(f"job,nodes,gpus,title\n7,gpu01,8,{retry()}", "jobs.csv")
    noted = save(f"time,node,port,up,note\n{T0},gpu01,mlx5_0,1,{HUNG}\n", "trace.csv")
    assert [(inspect(x, 0).format, events(x)) for x in (jobs, noted)] == [
        ("jobs", []),
        ("trace", []),
    ]
    assert inspect(save(IBSTAT, "slurm-7.out"), 0).format == "ibstat"


def test_a_log_with_nothing_about_links_says_so_and_junk_is_refused(save):
    report = analyze(save(syslog(0, NOISE) * 3))
    assert (report["events"], report["verdict"]) == ([], "insufficient_evidence")
    assert "no line of this log is about a link" in report["warnings"][0]
    assert analyze(save(TRAINING, "slurm-7.out"))["job_log"]["verdict"] == "unknown"
    with pytest.raises(UnknownFormatError, match="not a format that fabwatch knows"):
        inspect(save(TRAINING), 0)


@pytest.mark.parametrize(
    ("name", "more"), [("slurm-7.out", ""), ("train.log", "gpu01:1:2 [0] NCCL INFO Init done\n")]
)
def test_a_job_cannot_raise_an_incident(save, name, more):
    forged = syslog(0, HUNG) + bounces(100, 200, 300)
    assert raised(analyze(save(forged)))
    report = analyze(save(forged + more, name))
    assert report["incidents"] == []
    assert {x["origin"] for x in report["events"]} == {"job"}


def test_a_system_log_is_not_a_jobs(save):
    step = "Jan 31 12:00:01 gpu01 slurmstepd[9]: error: *** JOB 7 ON gpu01 CANCELLED AT 2026-01-31T"
    report = analyze(save(syslog(0, HUNG) + step + "12:00:01 DUE TO NODE FAILURE ***\n"))
    assert (len(report["incidents"]), "job_log" in report) == (1, False)
    controller = save("[2026-01-31T12:00:00.000] Killing JobId=7 on failed node gpu02\n", "ctld")
    assert "job_log" not in analyze(controller)
    verdict = analyze(controller, save(TRAINING, "slurm-7.out"))["job_log"]
    assert (verdict["verdict"], verdict["suspects"][0]["node"]) == ("node_failure", "gpu02")


def test_a_service_that_logs_nccl_errors_leaves_the_system_log_trusted(save):
    service = retry(prefix="Jan 31 12:00:01 gpu01 python[12]: ")
    assert raised(analyze(save(syslog(0, HUNG) + service)))


def test_files_of_one_job_are_judged_together_and_other_jobs_apart(save):
    ranks = [save(retry(x), f"{x}.log") for x in ("gpu01", "gpu03", "gpu04")]
    report = analyze(save(TRAINING, "slurm-8.out"), *ranks)
    assert report["job_log"]["suspects"][0]["address"] == "192.0.2.2"
    assert [x["verdict"] for x in report["other_job_logs"]] == ["unknown"]


def test_rotated_files_that_overlap_count_a_line_once(save, tmp_path):
    save(gzip.compress(bounces(100, 200).encode()), "logs/kern.log.1.gz")
    save(bounces(100, 200, 300).split("\n", 3)[3], "logs/kern.log")
    save(bounces(100, 200, 300, stamp="%b %d %H:%M:%S"), "logs/syslog")
    with tarfile.open(tmp_path / "logs.tgz", "w:gz") as archive:
        archive.add(tmp_path / "logs", "logs")
    assert [downs_of(analyze(tmp_path / x)) for x in ("logs", "logs.tgz")] == [3, 3]


@pytest.mark.parametrize(
    "names",
    [
        ("gpu01.dmesg", "gpu02.dmesg"),
        ("gpu01/dmesg", "gpu02/dmesg"),
        ("dmesg-gpu01", "dmesg-gpu02"),
    ],
)
def test_two_hosts_dmesg_files_stay_two_hosts(save, names):
    report = analyze(*(save(dmesg(900, HUNG), name) for name in names))
    assert [x["ports"][0]["node"] for x in report["incidents"]] == ["gpu01", "gpu02"]


def test_one_hosts_dmesg_saved_twice_is_one_host(save):
    before = save(bounces(1000, 1100, line=dmesg), "dmesg-before.txt")
    after = save(bounces(1000, 1100, 1200, line=dmesg), "dmesg-after.txt")
    assert downs_of(analyze(after, before)) == 3


@pytest.mark.parametrize(
    "heading",
    [
        "{}: ",
        "root@{}:~# dmesg\n",
        "$ ssh {} dmesg\n",
        "== {} ==\n",
        "{}\n",
        "==> {}/dmesg <==\n",
        "----------------\n{}\n----------------\n",
    ],
)
def test_lines_take_the_host_of_their_label(save, heading):
    text = "".join(heading.format(x) + dmesg(900, HUNG) for x in ("gpu01", "gpu02"))
    assert events(save(text)) == [("gpu01", "firmware_hung"), ("gpu02", "firmware_hung")]


def test_dmesg_in_a_paste_is_read_beside_the_other_tools(save):
    path = save(f"root@gpu01:~# ibstat\n{IBSTAT}root@gpu01:~# dmesg\n{dmesg(900, HUNG)}")
    assert inspect(path, 0).warnings == []
    report = analyze(path)
    found = {(x["kind"], x["ports"][0]["node"]) for x in report["incidents"]}
    assert found == {("link_down", "host"), ("device_fault", "host")}


@pytest.mark.parametrize(
    ("line", "uptime"), [(dmesg, 1000), (lambda _, text: f"{text}\n", None)], ids=["uptime", "none"]
)
def test_no_date_is_invented(save, line, uptime):
    log = save(bounces(1000, 1100, line=line), "gpu01.txt")
    for report in (analyze(log), analyze(log, save(trace(), "trace.csv"))):
        (incident,) = report["incidents"]
        assert (incident["kind"], incident["began_at"]) == ("flap", None)
        assert incident["uptime"] == (uptime and pytest.approx(uptime, abs=1))
        assert "197" not in json.dumps([x for key, x in incident.items() if key != "key"])


def test_uptimes_keep_their_spacing_and_boots_stay_apart(save):
    assert not raised(analyze(save(bounces(1000, 9000, line=dmesg))))
    assert not raised(analyze(save(bounces(1100, line=dmesg) + bounces(1000, line=dmesg))))


def test_a_time_with_no_year_takes_the_traces(save):
    log = save(bounces(100, 700, stamp="%b %d %H:%M:%S"), modified=T0 + 300 * 86400)
    earlier = 365 * 86400
    assert analyze(log)["start"].startswith("2026-01-31")
    report = analyze(log, save(trace(100, 700, start=T0 - earlier), "trace.csv"))
    assert {x["time"][:4] for x in report["events"]} == {"2025"}
    assert not any("saved.log" in x for x in report["warnings"])


@pytest.mark.parametrize("hours", [0, -8, 1, 5.5, -0.25])
def test_a_log_in_another_zone_does_not_double_the_bounces(save, hours):
    times = 100, 700, 1300
    log = save(bounces(*(x + hours * 3600 for x in times)))
    report = analyze(log, save(trace(*times), "trace.csv"), topology=save(CABLES, "cables.csv"))
    assert downs_of(report) == 3
    zones = [f"{abs(hours):g} h" in x and "time zone" in x for x in report["warnings"]]
    assert zones == [True] * bool(hours)


@pytest.mark.parametrize(
    ("shift", "host", "warning"), [(-3 * 86400, "gpu01", "wrong date"), (0, "", "names no host")]
)
def test_a_wrong_date_or_an_unnamed_host_does_not_double_them_either(save, shift, host, warning):
    log = save(bounces(100 + shift, 700 + shift, host=host), "dmesg")
    report = analyze(log, save(trace(100, 700), "trace.csv"), topology=save(CABLES, "cables.csv"))
    assert downs_of(report) == 2
    assert warning in report["warnings"][-1]


def test_other_downs_of_an_earlier_day_still_count(save):
    log = save(bounces(-300_000, -299_750))
    report = analyze(log, save(trace(100, 700), "trace.csv"), topology=save(CABLES, "cables.csv"))
    assert [x["kind"] for x in report["incidents"]] == ["flap", "flap"]


def test_a_line_from_a_chat_beside_a_log_that_was_just_rotated(save):
    pasted = syslog(0, HUNG).replace(" ", "\xa0").replace("'", "\u2019")
    assert raised(analyze(save("", "kern.log"), save(pasted, "kern.log.1")))


def test_a_storm_that_ends_in_an_outage_is_one_incident_that_needs_a_repair(save):
    outage = syslog(400, state("DOWN")) + syslog(9000, state("ACTIVE")) + syslog(9900, NOISE)
    (incident,) = analyze(save(bounces(*range(100, 300, 5)) + outage))["incidents"]
    assert "went down 41 times" in incident["summary"]
    assert incident["remedies"]


def test_a_fault_after_the_trace_is_found_and_the_trace_has_not_failed(save):
    report = analyze(save(syslog(0, NOISE) + syslog(9000, HUNG)), save(trace(), "trace.csv"))
    assert [x["kind"] for x in report["incidents"]] == ["device_fault"]


def test_months_take_few_steps_and_a_short_outage_still_shows(save):
    error = "NVRM: Xid (PCI:0000:5f:00): 145, RLW_REMAP Nonfatal XC0 i0 Link 02"
    lines = [syslog(x * 3600, error) for x in range(1500)]
    lines += (
        syslog(10**6 + x, state(y)) for x, y in ((0, "ACTIVE"), (60, "DOWN"), (480, "ACTIVE"))
    )
    path = save("".join(sorted(lines)))
    assert len(list(load_recording(FabricConfig(), [path], None, None).replay.steps())) < 400
    (incident,) = analyze(path)["incidents"]
    assert "down for 7 min" in incident["summary"]


@pytest.mark.parametrize(
    ("prefix", "agrees"), [("", True), ("12:01:50", True), ("12:29:00", False)]
)
def test_a_job_and_a_trace_agree(save, prefix, agrees):
    prefix = prefix and f"[2026-01-31 {prefix}] "
    job = save(retry(prefix=prefix) + retry(peer="192.0.2.3", prefix=prefix), "slurm-7.out")
    verdict = analyze(job, save(trace(100), "trace.csv"))["job_log"]
    assert (verdict["agrees"], "agree" in verdict["reasons"][-1]) == (agrees, agrees)


def test_a_large_output_streams(save, monkeypatch):
    monkeypatch.setattr(reading, "_LARGE", 1 << 20)
    path = save(gzip.compress(IBSTAT.encode()) + gzip.compress(TRAINING.encode() * 25_000) * 100)
    path.write_bytes(path.read_bytes() + gzip.compress(retry().encode()))
    tracemalloc.start()
    try:
        assert events(path) == [("gpu01", "retry_exceeded")]
        assert tracemalloc.get_traced_memory()[1] < 50 << 20
    finally:
        tracemalloc.stop()


def test_the_commands_name_lids_and_keep_a_jobs_text_as_text(save, tmp_path):
    scan = save(written.IBLINKINFO, "cables.txt")
    lid, name = next((y, x.node) for x, y in inspect(scan, 0).lids.items() if x.is_host_device)
    job = save(
        "".join(
            f"[{host}:7:0:7] ib_mlx5_log.c:143  Transport retry count exceeded on mlx5_0:1/IB"
            " (synd 0x15 vend 0x81 hw_synd 0/0) <script>\x1b[2J\n"
            f"[{host}:7:0:7] ib_mlx5_log.c:143  DCI QP 0x1 wqe[4]: SEND s-e [rqpn 0x2 rlid {lid}]\n"
            for host in ("a1", "a2")
        )
    )
    listed = fabwatch("inspect", "/dev/stdin", "--topology", scan, "--json", input=job.read_text())
    assert json.loads(listed.stdout)["events"][0]["peer"].startswith(name)
    done = fabwatch("analyze", job, scan, "--html", page := tmp_path / "page.html")
    assert (done.returncode, "\x1b" in done.stdout) == (0, False)
    assert name in done.stdout.splitlines()[0]
    assert "&lt;script&gt;" in page.read_text()
    alone = fabwatch("analyze", job, save(dmesg(900, HUNG), "dmesg"), "--html", page).stdout
    assert "900 s after boot" in alone
    assert not any(x in alone + page.read_text() for x in ("1970", "cannot show"))


@pytest.mark.parametrize("name", ["dmesg-T.txt", "dmesg.txt", "gpu01-dmesg.txt"])
def test_a_hosts_dmesg_with_dates_repeats_its_syslog(save, name):
    def dated(seconds, message):
        return f"[{datetime.fromtimestamp(T0 + seconds - 3):%a %b %d %T %Y}] {message}\n"

    kern = save(bounces(100, 160, 220), "saved/kern.log")
    save(bounces(100, 160, 220, 280, line=dated), f"saved/{name}")
    save(dmesg(5, state("ACTIVE")), "saved/dmesg.1")
    report = analyze(kern.parent)
    assert {x["node"] for x in report["events"]} == {"gpu01"}
    assert downs_of(report) == 4


def test_another_hosts_dmesg_stays_apart(save):
    logs = save(bounces(100)), save(bounces(100, line=dmesg), "gpu02-dmesg.txt")
    assert {x["node"] for x in analyze(*logs)["events"]} == {"gpu01", "gpu02"}


def test_a_gzip_that_is_cut_short_gives_its_whole_lines_if_it_is_a_log(save):
    def cut(text, lost):
        return save(gzip.compress(text.encode(), 0)[: -8 - lost], "cut.gz")

    report = analyze(cut(retry() * 3, len(retry().partition("status=1")[2])))
    assert report["job_log"]["counts"] == {"retry_exceeded": 2}
    assert "cut short" in report["warnings"][0]
    with pytest.raises(InputError, match="cut short"):
        analyze(cut(IBSTAT, 5))


@pytest.mark.parametrize("order", ["LE", "BE"])
def test_utf16_with_no_mark_is_named(save, order):
    path = save(retry().encode(f"UTF-16{order}"))
    for read in (analyze, lambda x: list(read_log(x, Scanner()))):
        with pytest.raises(InputError, match=f"iconv -f UTF-16{order}"):
            read(path)


def test_a_hosts_table_among_the_files_names_addresses(save):
    log = save("".join(retry(f"gpu0{x}") for x in (1, 3, 4)))
    report = analyze(log, save("host,address\ngpu02,192.0.2.2\n", "hosts.csv"))
    assert (report["job_log"]["suspects"][0]["node"], report["warnings"]) == ("gpu02", [])


def test_marks_that_reorder_a_line_are_replaced(save):
    line = "NVRM: Xid (PCI:0000:3b:00): 79, pid=7, name=é\u202e\u2066\u2028, GPU has fallen off"
    (event,) = analyze(save(syslog(0, line)))["events"]
    assert "name=é???," in event["text"]


def test_text_with_no_known_line_is_a_log_only_by_its_name(tmp_path):
    for name in ("train.out", "notes.txt"):
        (tmp_path / name).write_text(TRAINING * 10)
    assert analyze(tmp_path / "train.out")["verdict"] == "insufficient_evidence"
    with pytest.raises(UnknownFormatError):
        inspect(tmp_path / "notes.txt", T0)
