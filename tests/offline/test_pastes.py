"""A pasted terminal: several tools, hosts and times in one file."""

from itertools import permutations

import pytest

from fabwatch.offline.inspection import inspect
from fabwatch.util.errors import InputError
from tests.support import ib_output as written
from tests.support.analysing import analyze, raised

NVLINK = "GPU 0: NVIDIA H100 (UUID: GPU-1)\n\t Link 0: 25 GB/s\n\t Link 1: <inactive>\n"
ETHTOOL = "Settings for eth0:\n\tSpeed: 100000Mb/s\n\tLink detected: yes\n"
SQUEUE = "JOBID|STATE|NODELIST|TRES_ALLOC\n7|RUNNING|gpu16[001-002]|gres/gpu=16\n"
IP_LINK = "2: eth0: <BROADCAST,UP> mtu 9000 qdisc mq state UP\n    link/ether 02:00:00:00:00:01\n"
FABRIC = written.switch(65, 0xD2F2, "leaf", dict.fromkeys(range(1, 4), "4xNDR"))


def ibstat(device="mlx5_1"):
    return (
        f"CA '{device}'\n\tPort 1:\n\t\tState: Active\n\t\tPhysical state: LinkUp\n\t\tRate: 400\n"
    )


def mlxlink(errors=0, state="Active"):
    return (
        f"\nOperational Info\n----------------\nState                : {state}\n"
        "Speed                : IB-NDR\nWidth                : 4x\n\n"
        f"Physical Counters and BER Info\n-----\nSymbol Errors        : {errors}\n\n"
    )


def perfquery(downs):
    return f"# Port counters: Lid 1 port 2 (CapMask: 0x1300)\nLinkDownedCounter:.....{downs}\n"


def pdsh(**outputs):
    return "".join(f"{host}: {x}\n" for host, text in outputs.items() for x in text.splitlines())


@pytest.fixture
def read(save):
    return lambda text: inspect(save(text), 0).to_json(1)


def values(found):
    return {f"{x['node']}:{x['port']}": x["values"] for x in found["ports"]}


def errors(found):
    return {name: x["symbol_errors"] for name, x in values(found).items() if "symbol_errors" in x}


OUTPUTS = {
    "ibstat": ibstat("mlx5_0"),
    "mlxlink -d mlx5_1": "== mlx5_1 ==\n" + mlxlink(5, "Polling"),
    "nvidia-smi nvlink -s": NVLINK,
    "ethtool eth0": ETHTOOL,
    "perfquery": perfquery(3),
    "squeue": SQUEUE,
}


@pytest.mark.parametrize("prompt", ["", "$ {}\n", "[root@gpu01 ~]# {}\n"])
def test_any_two_tools_read_as_they_do_alone(read, prompt):
    alone = {command: read(text) for command, text in OUTPUTS.items()}
    for pair in permutations(OUTPUTS, 2):
        found = read("".join(prompt.format(x) + OUTPUTS[x] for x in pair))
        assert values(found) == values(alone[pair[0]]) | values(alone[pair[1]]), pair
        assert found["jobs"] == alone[pair[0]]["jobs"] + alone[pair[1]]["jobs"]
        assert found["warnings"] == []


@pytest.mark.parametrize(
    "prompt", ["$", "#", "+", "me@gpu01:~/x$", "gpu01:~ #", "me@gpu01 ~ %", "bash-5.1#"]
)
def test_tools_are_merged_by_port(read, prompt):
    found = read(f"{prompt} ibstat\n{ibstat()}{prompt} mlxlink -d mlx5_1 -c\n{mlxlink(90_000)}")
    assert found["format"] == "ibstat+mlxlink"
    assert errors(found) == {"host:mlx5_1": 90_000}
    assert values(found)["host:mlx5_1"]["active"] == 1


def test_a_scan_names_the_ports_that_other_tools_know_by_lid_or_by_prompt(read):
    text = f"{FABRIC}{perfquery(3)}root@gpu16001:~# mlxlink -d mlx5_0\n{mlxlink(9)}"
    found = read(text)
    assert values(found)["leaf:2"]["link_downs"] == 3
    assert errors(found) == {"gpu16001:mlx5_0": 9}
    assert len(found["links"]) == 3


@pytest.mark.parametrize(("failures", "zero"), [("", 0), ("##  1 PMA query failures\n", None)])
def test_a_scans_ports_have_no_errors_if_ibqueryerrors_omits_them(read, failures, zero):
    listed = 'Errors for 0x10 "leaf"\n   GUID 0x10 port 3: [SymbolErrorCounter == 9]\n'
    summary = f"## Summary: 4 nodes checked, 1 bad nodes found\n{failures}## Suppressed:\n"
    found = errors(read(listed + summary + FABRIC))
    assert (found["leaf:3"], found.get("gpu16001:mlx5_0")) == (9, zero)


def test_what_is_not_read_is_named(read):
    log = "[  12.000001] mlx5_core 0000:18:00.0: Port module event\n"
    text = ibstat().replace("\t\tRate", f"{log}\t\tRate") + IP_LINK
    found = read(f"{text}$ cd /tmp\n$ df -h\nFilesystem Size\n$ ethtool eth9\nNo such device\n$ ")
    assert values(found)["host:mlx5_1"]["speed_gbps"] == 400
    assert [x[:62] for x in found["warnings"]] == [
        "line 7: skipped some output: it is ip's list of interfaces; sa",
        "line 11: skipped the output of 'df -h': it begins 'Filesystem ",
        "line 13: skipped the output of 'ethtool eth9': the tool failed",
    ]


@pytest.mark.parametrize("command", list(OUTPUTS)[:5])
def test_an_unknown_tool_with_no_prompt_is_named_too(read, command):
    disks = "Filesystem  Size  Used% on\n/dev/sda1  9G  3% /\n"
    for text in (OUTPUTS[command] + disks, disks + OUTPUTS[command]):
        found = read(text)
        assert values(found) == values(read(OUTPUTS[command]))
        assert "skipped some output: it begins 'Filesystem" in found["warnings"][0]


def test_a_broken_part_leaves_the_rest_and_bars_a_pass(save):
    report = analyze(save(ibstat() + NVLINK.replace("25 GB/s", "fast")))
    assert report["ports"] == 1
    assert any("line 7: expected a speed" in reason for reason in report["reasons"])


@pytest.mark.parametrize(
    "heading",
    ["root@{}:~# ibstat\n", "me@login:~$ ssh -q {} ibstat\n", "=== {} ===\n", "{}.example\n"],
)
def test_prompts_and_headings_name_several_hosts(read, heading):
    found = read("".join(heading.format(host) + ibstat() for host in ("gpu01", "gpu02")))
    assert list(values(found)) == ["gpu01:mlx5_1", "gpu02:mlx5_1"]


def test_several_tools_under_a_parallel_shell(save, read):
    def paste(bad):
        both = pdsh(n1=ibstat() + mlxlink(0), n2=ibstat() + mlxlink(bad) + IP_LINK)
        return f"{FABRIC}$ pdsh -w n[1-2] 'ibstat; mlxlink -d mlx5_1 -c; ip link'\n{both}"

    found = read(paste(7))
    assert errors(found) == {"n1:mlx5_1": 0, "n2:mlx5_1": 7}
    assert len(found["links"]) == 3
    (warning,) = found["warnings"]
    assert "n2: skipped the output of" in warning
    alone = "$ pdsh -a mlxlink -d mlx5_1\n" + pdsh(n1=mlxlink(0), n2=mlxlink(7))
    report = analyze(save(alone, "a.txt"), save(paste(90_000), "b.txt", 10))
    assert raised(report) == {("link_errors", "n2:mlx5_1")}


def test_each_tool_is_compared_with_itself_whatever_else_a_file_holds(save):
    before = save(f"$ mlxlink -d mlx5_1\n{mlxlink()}{NVLINK.replace('<inactive>', '25 GB/s')}", "a")
    after = save(f"{ibstat()}$ mlxlink -d mlx5_1 -c\n{mlxlink(90_000)}", "b", 10)
    assert raised(analyze(before, after)) == {("link_errors", "host:mlx5_1")}


@pytest.mark.parametrize(
    ("first", "second", "span"),
    [
        ("Sat Jan 31 09:00:00 UTC 2026\n", "Sat Jan 31 09:20:00 AM UTC 2026\n", "09:20"),
        ("Sat Jan 31 10:00:00 CET 2026\n", "Sat Jan 31 01:20:00 AM PST 2026\n", "09:20"),
        ("$ perfquery 1 2\n", "$ sleep 60\n$ perfquery 1 2\n", "13:00"),
        ("", "", "13:00"),
    ],
)
def test_two_runs_in_one_file_are_compared(save, read, first, second, span):
    text = first + perfquery(1) + second + perfquery(6)
    report = analyze(save(text))
    assert raised(report) == {("flap", "lid-1:2")}
    assert report["end"][11:16] == span
    assert not any("only analyze" in x for x in report["warnings"])
    assert "several readings of lid-1:2" in read(text)["warnings"][0]


def test_a_second_look_at_one_port_does_not_lose_the_others(save):
    text = f"$ ibstat\n{ibstat('mlx5_0')}{ibstat()}$ ibstat mlx5_1\n{ibstat()}"
    assert analyze(save(text))["incidents"] == []


def test_a_paste_gives_the_jobs_and_the_plan(save):
    plan = save(SQUEUE + FABRIC + ibstat(), "plan.txt")
    now = save(FABRIC.replace("4xNDR", "1xNDR", 1) + SQUEUE, "now.txt")
    (incident,) = analyze(now, topology=plan)["incidents"]
    assert incident["impact"]["jobs"] == ["7"]


def test_a_job_whose_gpus_are_unknown_does_not_make_a_fault_free(save):
    text = FABRIC.replace("4xNDR", "1xNDR", 1) + SQUEUE.replace("gres/gpu=16", "cpu=8,")
    (incident,) = analyze(save(text))["incidents"]
    assert not incident["impact"]["priced"]


@pytest.mark.parametrize(
    ("headings", "names"),
    [
        (("== 0000:18:00.0", "== 0000:4B:00.1"), "host:0000:18:00.0 host:0000:4b:00.1"),
        (("$ mlxlink -d 18:00.0", "Device: 4b:00.1"), "host:0000:18:00.0 host:0000:4b:00.1"),
        (
            ("/dev/mst/mt4129_pciconf0", "--- /dev/mst/mt4129_pciconf0.1 ---"),
            "host:mt4129_pciconf0 host:mt4129_pciconf0.1",
        ),
        (("mlx5_0 port 1", "# mlx5_0/2 (0000:18:00.0)"), "host:mlx5_0 host:mlx5_0/2"),
        (("== gpu01 mlx5_0 ==", "== gpu02 mlx5_0 =="), "gpu01:mlx5_0 gpu02:mlx5_0"),
        (("== ib0 ==", "== ens1f0np0 =="), "host:ib0 host:ens1f0np0"),
        (
            ("$ mlxlink -d lid-0x5,mlx5_0 -p 3", "$ mlxlink -p 4 -d /dev/mst/SW_MT1_x_lid-0x0005"),
            "lid-5:3 lid-5:4",
        ),
        (("LID 5 port 3", "lid-6 -p 3"), "lid-5:3 lid-6:3"),
        (("$ for i in {2..3}; do mlxlink -d mlx5_$i; done", ""), "host:mlx5_2 host:mlx5_3"),
        (("$ mlxlink -d mlx5_4 -c; mlxlink -d mlx5_7 -c", ""), "host:mlx5_4 host:mlx5_7"),
        (
            ("$ for d in a mlx5_1 mlx5_2; do mlxlink -d $d; done\n-E- Failed to open a", ""),
            "host:mlx5_1 host:mlx5_2",
        ),
        (
            ("$ for p in $PORTS; do echo Port $p; mlxlink -d lid-5 -p $p; done\nPort 3", "Port 9"),
            "lid-5:3 lid-5:9",
        ),
        (("gpu01 0000:18:00.0", "gpu02 0000:18:00.0"), "gpu01:0000:18:00.0 gpu02:0000:18:00.0"),
        (("switch lid 5\nport 1", "port 2"), "lid-5:1 lid-5:2"),
        (
            ("$ for l in 5 6\n> do for p in 7\n> do mlxlink -d lid-$l -p $p; done\n> done", ""),
            "lid-5:7 lid-6:7",
        ),
        (
            ("$ for h in a b; do ssh $h mlxlink -d mlx5_0; done", ""),
            "host:mlx5_0 host:mlx5_0/run2",
        ),
        (("", ""), "host:links-1 host:links-2"),
    ],
)
def test_a_loop_of_mlxlink_is_compared_by_what_names_its_ports(save, headings, names):
    def loop(bad):
        return f"{headings[0]}\n{mlxlink(0)}{headings[1]}\n{mlxlink(bad)}"

    before, after = save(loop(0), "links-before.txt"), save(loop(90_000), "links-after.txt", 10)
    report = analyze(before, after)
    assert raised(report) == {("link_errors", names.split()[1])}
    assert report["ports"] == 2
    if any(headings):
        assert list(values(inspect(after, 0).to_json(1))) == names.split()


def test_a_loop_over_one_port_is_a_series(save):
    text = f"$ while true; do mlxlink -d mlx5_0 -c; sleep 60; done\n{mlxlink(0)}{mlxlink(90_000)}"
    assert raised(analyze(save(text))) == {("link_errors", "host:mlx5_0")}


@pytest.mark.parametrize(
    ("first", "second"), [("$ mlxlink -d mlx5_0 -c", "$ mlxlink -d mlx5_0 -m"), ("mlx5_0:", "")]
)
def test_runs_of_mlxlink_with_other_options_are_one_port(read, first, second):
    module = mlxlink().partition("Physical")[0] + "Module Info\n-----\nTemperature [C]   : 51\n"
    found = read(f"{first}\n{mlxlink(4)}{second}\n{module}")
    assert len(found["ports"]) == 1
    assert errors(found) == {"host:mlx5_0": 4}
    assert values(found)["host:mlx5_0"]["temperature_celsius"] == 51


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (IP_LINK, "save ethtool IFACE"),
        (pdsh(n1=IP_LINK, n2=IP_LINK), "save ethtool IFACE"),
        ("Sat Jan 31 09:00:00 2026\n| NVIDIA-SMI 570.1   Driver Version: 570.1 |\n", "-q -x"),
        ("==============NVSMI LOG==============\nGPU 00000000:18:00.0\n", "add -x"),
        ("PARTITION AVAIL  TIMELIMIT  NODES  STATE NODELIST\n", "Save squeue --json"),
        ("hca_id:\tmlx5_0\n\ttransport:\tInfiniBand (0)\n", "save ibstat"),
        ("JobID    JobName  Partition   State ExitCode\n", "sacct -P"),
        ("18:00.0 Infiniband controller: Mellanox Technologies\n", "only with -vv"),
        ("$ ibstat\nbash: ibstat: command not found\n", "the tool failed with .*command not found"),
        ("\nhello\n", "it begins 'hello'. `fabwatch inspect --formats`"),
        ("\n", "it is empty"),
    ],
)
def test_a_refusal_gives_its_own_cause(read, text, cause):
    with pytest.raises(InputError, match=cause) as refusal:
        read(text)
    assert len(str(refusal.value).partition(": ")[2]) < 200


@pytest.mark.parametrize(
    "prompt",
    [
        *("\x1b]0;root@gpu01: ~\aroot@gpu01:~#", "➜  ~", "➜  src git:(main) ✗", "\u276f", "└─$"),
        *("me@gpu01 ~/x>", "[14:00] me@gpu01 ~ $", "gpu01#", "λ"),
    ],
)
def test_any_prompt_names_the_port(read, prompt):
    runs = (f"{prompt} mlxlink -d mlx5_{x} -c\n{mlxlink(x)}" for x in (0, 1))
    found = read(f"{prompt} ibstat\n{ibstat()}{''.join(runs)}")
    assert errors(found) == {"host:mlx5_0": 0, "host:mlx5_1": 1}
    assert found["warnings"] == []


@pytest.mark.parametrize(
    "above",
    [
        "me@login:~$ srun -N1 -w {} mlxlink -d mlx5_0",
        "$ kubectl -n net exec -it pod/{} -- mlxlink -d mlx5_0",
        "$ exit\n$ ssh root@{}\nLast login: Tue\n$ mlxlink -d mlx5_0",
        "$ exit\n$ srun --nodelist={} --pty bash\n$ mlxlink -d mlx5_0",
        "{} | CHANGED | rc=0 >>\n== mlx5_0 ==",
    ],
)
def test_output_belongs_to_the_host_that_it_ran_on(read, above):
    found = read("".join(f"{above.format(f'gpu0{x}')}\n{mlxlink(x)}" for x in (1, 2)))
    assert errors(found) == {"gpu01:mlx5_0": 1, "gpu02:mlx5_0": 2}
    assert found["warnings"] == []


def test_output_outside_an_ssh_session_is_local(read):
    run = "$ mlxlink -d mlx5_{}\n".format
    found = read(
        f"{run(0)}{mlxlink(1)}$ ssh gpu02\n{run(0)}{mlxlink(2)}$ exit\n{run(1)}{mlxlink(3)}"
    )
    assert errors(found) == {"host:mlx5_0": 1, "gpu02:mlx5_0": 2, "host:mlx5_1": 3}


@pytest.mark.parametrize("prompt", ["", "$ on-next-host ibstat\n"])
def test_two_guids_are_two_ports(save, read, prompt):
    adapter = ibstat().replace("\tPort", "\tNode GUID: {0}\n\tPort") + "\t\tPort GUID: {0}\n"
    text = "".join(prompt + adapter.format(f"0x020000000000000{x}") for x in (1, 2))
    assert list(values(read(text))) == ["host-run1:mlx5_1", "host-run2:mlx5_1"]
    assert "several GUIDs" in str(analyze(save(text))["reasons"])


def test_outputs_that_cannot_be_matched_with_ports_are_not_compared(save):
    loop = "$ for i in 0 1 2; do mlxlink -d mlx5_$i -c 2>/dev/null; done\n"
    counts = [(0, 0, 90_000), (0, 90_000), (90_000, 900_000)]
    report = analyze(
        *(save(loop + "".join(map(mlxlink, x)), f"{at}.txt", at) for at, x in enumerate(counts))
    )
    assert not raised(report)
    assert "cannot be matched" in str(report["reasons"])


@pytest.mark.parametrize("stamp", ["[2026-01-13 14:00:01.123]", "Jan 13 14:00:01", "14:00:01"])
@pytest.mark.parametrize("more", ["", f"$ mlxlink -d mlx5_0\n{mlxlink(5)}"], ids=["one", "two"])
def test_timestamps_on_each_line_change_nothing(read, stamp, more):
    text = f"$ ibstat\n{ibstat()}{more}"
    assert read("".join(f"{stamp} {x}\n" for x in text.splitlines())) == read(text)


def test_sruns_tasks_are_kept_apart(save, read):
    def tasks(*counts):
        rows = zip(*(mlxlink(x).splitlines() for x in counts), strict=True)
        return "".join(f"{task}: {x}\n" for row in rows for task, x in enumerate(row))

    assert errors(read(tasks(0, 7))) == {"srun-task0:saved": 0, "srun-task1:saved": 7}
    report = analyze(save(tasks(0, 90_000), "before.txt"), save(tasks(90_000, 0), "after.txt", 10))
    assert not raised(report)
    assert "numbers tasks" in str(report["reasons"])
