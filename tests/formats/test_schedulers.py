import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fabwatch.collectors.schedulers.base import RunHistory
from fabwatch.formats.schedulers import kubernetes, slurm_json, slurm_text, slurm_topology
from fabwatch.formats.schedulers.slurm_fields import gpus_in
from fabwatch.model.job import Outcome
from fabwatch.offline.inspection import inspect
from fabwatch.runtime import files
from fabwatch.util.errors import InputError, ParseError
from tests.support.kubernetes import pod
from tests.support.processes import fabwatch


def wrapped(number):
    return {"set": number is not None, "infinite": False, "number": number or 0}


def slurm(state="RUNNING", wrap=lambda number: number, **more):
    numbers = {"start_time": 100, "end_time": 900, "array_job_id": 5, "array_task_id": 0}
    job = {"job_id": 7, "job_state": state, "nodes": "n[08-09]", "name": "train"}
    job |= {"user_name": "vision"}
    job |= {"gres_detail": ["gpu:h100:4(IDX:0-3)"] * 2, "tres_per_node": "gres/gpu:3"}
    job |= {key: wrap(number) for key, number in numbers.items()} | more
    return json.dumps({"meta": {"slurm": {}}, "errors": [], "jobs": [job]})


def pods(*items):
    return json.dumps({"kind": "PodList", "metadata": {}, "items": items})


SCONTROL = """JobId=7 JobName=my JobState=PENDING run
   UserId=vision(1000) GroupId=staff(50)
   JobState=RUNNING Reason=None
   StartTime=2026-01-01T00:00:00 EndTime=2026-01-02T00:00:00
   Partition=gpu AllocNode:Sid=login:1
   ReqNodeList=(null) ExcNodeList=x1
   NodeList=n[08-09]
     Nodes=n08 CPU_IDs=0-3 Mem=0 GRES=gpu:h100:5(IDX:0,2-5)
     Nodes=n09 CPU_IDs=0-3 Mem=0 GRES=gpu:h100:3(IDX:0-2)
   MinCPUsNode=1
   Comment=profile=moe please
"""
_CELLS = {2: "7", 3: "7", 9: "RUNNING", 10: "vision", 15: "n[08-09]", 28: "cpu=2,gres/gpu=8"}
JOBS = {
    "slurm-json": slurm(["RUNNING"], wrapped),
    "scontrol-jobs": SCONTROL,
    "squeue": "|#".join(_CELLS.get(index, "N/A") for index in range(34)) + "|#\n",
    "kubernetes-pods": pods(*(pod(x, x, limits={"amd.com/gpu": "4"}) for x in ("n08", "n09"))),
}
TREE = """switchname=top Switches=s[1-2] # The core.
SwitchName=s1 Nodes=a[1-2],\\
b
SwitchName=s2 Nodes=b LinkSpeed=400
"""


@pytest.fixture
def saved(tmp_path):
    def save(text):
        (tmp_path / "saved").write_text(text)
        return tmp_path / "saved"

    return save


@pytest.mark.parametrize("name", JOBS)
def test_each_format_is_recognised_by_inspect_and_by_analyze(saved, name):
    contents = inspect(saved(JOBS[name]), 0)
    (job,) = contents.jobs
    assert contents.format == name
    assert job.nodes == ("n08", "n09")
    assert job.gpus == 8
    assert job.end is None
    assert files.load_jobs(saved(JOBS[name])) == (job,)


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("gpu:h100:4(IDX:0-3)", 4),
        ("gpu:a100:3(IDX:0,2-3),shard:8(2/8,6/8),gpu:1g.5gb:1(IDX:4)", 4),
        ("gpu:(null):2(IDX:0-1)", 2),
        ("gpu:2(IDX:N/A)", 2),
        ("gpu:2080ti:2(IDX:0-1),gpu:3090:1(IDX:2)", 3),
        ("gpu(IDX:0-7)", 8),
        ("gpu:tesla(CNT:2)", 2),
        ("cpu=8,gres/gpu=8,gres/gpu:h100=8,gres/gpumem=80G,gres/gpuutil=9", 8),
        ("gres/gpu:a=2,gres/gpu:b=3", 5),
        ("gres:gpu:8", 8),
        ("gres/gpu:h100", 1),
        ("gres/gpu:0", 0),
        ("mps:100(IDX:0),nic:2", 0),
    ],
)
def test_gpus_are_counted_once(text, count):
    assert gpus_in(text) == count


@pytest.mark.parametrize(
    ("state", "runs"),
    [
        ("RUNNING", [(None, None)]),
        (["RUNNING", "SOME_NEW_FLAG"], [(None, None)]),
        (["RUNNING", "CONFIGURING"], []),
        (["PENDING", "COMPLETING"], []),
        ("SUSPENDED", []),
        ("COMPLETING", []),
        (["NODE_FAIL", "COMPLETING"], [(900, Outcome.FAILED)]),
        ("TIMEOUT", [(900, Outcome.STOPPED)]),
        ("COMPLETED", [(900, Outcome.COMPLETED)]),
    ],
)
def test_the_state_says_whether_a_job_runs(state, runs):
    assert [(x.end, x.outcome) for x in slurm_json.parse_jobs(slurm(state)).runs()] == runs


def test_plain_and_wrapped_numbers_mean_the_same():
    assert slurm_json.parse_jobs(slurm()) == slurm_json.parse_jobs(slurm(wrap=wrapped))
    assert slurm_json.parse_jobs(slurm()).running()[0].alias == "5_0"
    assert slurm_json.parse_jobs(slurm(array_task_id=wrapped(None))).running()[0].alias is None


@pytest.mark.parametrize(
    ("readings", "runs"),
    [
        pytest.param(
            [slurm("COMPLETING", nodes="n09"), slurm("FAILED", gres_detail=[])],
            [(100, 900, Outcome.FAILED)],
            id="it ends host by host",
        ),
        pytest.param([slurm("COMPLETING")], [(100, 1000, None)], id="its outcome is not told yet"),
        pytest.param([slurm("SUSPENDED")], [], id="it is suspended"),
        pytest.param([slurm("SUSPENDED"), slurm()], [(100, None, None)], id="it is resumed"),
        pytest.param(
            [slurm(start_time=500)],
            [(100, 500, Outcome.REQUEUED), (500, None, None)],
            id="it is requeued between two readings",
        ),
    ],
)
def test_a_slurm_run_keeps_its_hosts_and_gpus_to_the_end(readings, runs):
    history = RunHistory()
    for text in [slurm(), *readings]:
        jobs = history.update(slurm_json.parse_jobs(text).entries, 1000)
    assert [(job.start, job.end, job.outcome) for job in jobs] == runs
    assert all((len(job.nodes), job.gpus) == (2, 8) for job in jobs)


def test_hosts_out_of_service():
    states = {"a": ["IDLE", "DRAIN"], "b": "down", "c": ["MIXED", "PLANNED"]}
    nodes = [{"name": name, "state": state} for name, state in states.items()]
    assert slurm_json.parse_unschedulable(json.dumps({"nodes": nodes})) == {"a", "b"}
    sinfo = "a[1-2] draining\nb down*\nc idle~\n n/a\n"
    assert slurm_text.parse_unschedulable(sinfo) == {"a1", "a2", "b"}


def test_scontrol_keeps_free_text_apart_from_its_fields():
    (job,) = slurm_text.parse_scontrol(SCONTROL).running()
    assert job.title == "my JobState=PENDING run"
    assert job.comment == "profile=moe please"


def test_plain_squeue_says_that_it_has_no_gpus(saved):
    text = "JOBID NAME ST NODELIST(REASON)\n 7 a R n[1-2]\n 8_[1-3] b PD (Nodes are DOWN)\n"
    contents = inspect(saved(text), 0)
    assert [(job.name, job.nodes) for job in contents.jobs] == [("7", ("n1", "n2"))]
    assert "no column for GPUs" in contents.warnings[-1]


def _group(index):
    return {
        "leaderworkerset.sigs.k8s.io/name": "x",
        "leaderworkerset.sigs.k8s.io/group-index": index,
    }


@pytest.mark.parametrize(
    ("owners", "labels", "names"),
    [
        ([("StatefulSet", "x")] * 2, [None] * 2, ["x"]),
        ([("PyTorchJob", "x")] * 2, [None] * 2, ["x"]),
        ([("ReplicaSet", "x-5d")] * 2, [None] * 2, ["p0", "p1"]),
        ([None] * 2, [None] * 2, ["p0", "p1"]),
        ([None] * 2, [{"job-name": "x"}] * 2, ["x"]),
        ([("Job", "x-0"), ("Job", "x-1")], [{"jobset.sigs.k8s.io/jobset-name": "x"}] * 2, ["x"]),
        ([("StatefulSet", x) for x in ("x", "x-0", "x")], list(map(_group, "001")), ["x-0", "x-1"]),
    ],
)
def test_pods_that_work_together_are_one_job(owners, labels, names):
    items = [pod(f"p{at}", owner=x, labels=labels[at]) for at, x in enumerate(owners)]
    assert [x.name for x in kubernetes.parse_jobs(pods(*items)).runs()] == [
        f"ml/{x}" for x in names
    ]


def test_a_job_has_the_labels_that_its_pods_share():
    items = [pod(name, labels={"env": "prod", "rank": name}) for name in "ab"]
    (job,) = kubernetes.parse_jobs(pods(*items)).runs()
    assert job.labels == (("env", "prod"),)
    assert job.partition == "ml"
    assert job.title == "train"


@pytest.mark.parametrize(
    ("limits", "gpus"),
    [
        ({"nvidia.com/mig-1g.10gb": "1"}, [1]),
        ({"nvidia.com/mig-3g.40gb": "7"}, [3]),
        ({"nvidia.com/gpu": "0", "nvidia.com/gpumem": "3k", "cpu": "500m"}, []),
    ],
)
def test_a_slice_counts_as_its_part_of_a_gpu(limits, gpus):
    assert [x.gpus for x in kubernetes.parse_jobs(pods(pod("a", limits=limits))).runs()] == gpus


@pytest.mark.parametrize(
    ("last", "outcome"),
    [
        ({"phase": "Succeeded"}, Outcome.COMPLETED),
        ({"phase": "Failed"}, Outcome.FAILED),
        ({"phase": "Failed", "disruption": "PreemptionByScheduler"}, Outcome.STOPPED),
    ],
)
def test_the_last_attempt_gives_the_outcome(last, outcome):
    attempts = pod("a", phase="Failed", end=200), pod("b", start=200, end=300, **last)
    (job,) = kubernetes.parse_jobs(pods(*attempts)).runs()
    assert job.start == 200
    assert job.end == 300
    assert job.gpus == 8
    assert job.outcome == outcome


def test_topology_conf(saved):
    contents = inspect(saved(TREE), 0)
    assert [x.name for x in contents.nodes if x.role == "host"] == ["a1", "a2", "b"]
    pairs = " ".join(f"{link.a.node}-{link.b.node}" for link in contents.links)
    assert pairs == "top-s1 top-s2 s1-a1 s1-a2 s1-b s2-b"
    assert "no port numbers" in contents.warnings[0]


@pytest.mark.parametrize(
    ("text", "user"),
    [
        *((JOBS[name], "vision") for name in ("slurm-json", "scontrol-jobs", "squeue")),
        (SCONTROL.replace("vision", "nobody"), None),
        ("JobID|User|State|NodeList|AllocTRES\n7|vision|RUNNING|n1|gres/gpu=8\n", "vision"),
        ("  JOBID     USER ST NODELIST\n      7   vision  R n1\n", "vision"),
        ("  JOBID     USER ST NODELIST\n      7 vision-t  R n1\n", None),
        ("job,nodes,gpus,user\n7,n1,8,vision\n", "vision"),
        ("job,nodes,gpus,Owner\n7,n1,8,vision\n", "vision"),
        ("job,nodes,gpus,user\n7,n1,8,#REF!\n", None),
        (pods(pod("a", "n1", labels={"skypilot-user": "vision"})), "vision"),
        (pods(*(pod(x, x, labels={"job-name": "j", "user": x}) for x in "ab")), None),
    ],
)
def test_a_job_has_its_owner_where_that_is_certain(saved, text, user):
    assert [job.user for job in files.load_jobs(saved(text), [].append)] == [user]


def test_a_table_with_states(saved):
    path = saved(
        "job,nodes,gpus,end,state,name,profile,partition,comment\n"
        "1,n1,8,5,RUNNING,llm,any text,gpu,hi\n2,,,,PD\n3,n1,8,50,CANCELLED by 0\n"
        "4,n1,8,50,requeued\n5,n1,8,,FAILED\n"
    )
    warnings = []
    first, *rest = files.load_jobs(path, warnings.append)
    assert first.end is None
    assert first.partition == "gpu"
    assert first.comment == "hi"
    assert [job.outcome for job in rest] == [Outcome.STOPPED, Outcome.REQUEUED]
    assert warnings == [f"{path}: line 6: skipped, since job 5 is over but has no end"]
    assert inspect(path, 10).to_json(1)["jobs"] == [
        {"job": "1", "nodes": ["n1"], "gpus": 8, "title": "llm", "profile": "any text"}
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"meta": {"Slurm": {}}, "errors": [{"error": "no"}], "jobs": []}', "is slurmctld up"),
        (slurm()[:-9], "line 1: broken or cut-off JSON"),
        (slurm("ASLEEP"), "job 7: expected a job state"),
        (slurm(start_time="noon"), "jobs.0.start_time: "),
        (SCONTROL + SCONTROL[:291], "line 12: job 7 has no MinCPUsNode"),
        (JOBS["squeue"] + JOBS["squeue"][:70], "line 2: expected 35 fields, got 14"),
        (pods(pod("a", limits={"nvidia.com/gpu": "many"})), "pod a: nvidia.com/gpu is not"),
        ("SwitchName=top Switches=s1", "line 1: the switch s1 has no line"),
        ("job,nodes,gpus,state\n1,n1,8,asleep", "line 2: expected a job state"),
    ],
)
def test_bad_input_is_named(saved, text, message):
    with pytest.raises(InputError, match=message):
        inspect(saved(text), 0)


JUNK = [
    "",
    "\n",
    '"',
    "[",
    "]",
    "{}",
    "null",
    "-",
    "9" * 30,
    "e999",
    "=",
    "|#",
    ",",
    " ",
    "\0",
    "²",
]


@pytest.mark.parametrize(
    ("parse", "text"),
    [
        (slurm_json.parse_jobs, JOBS["slurm-json"]),
        (slurm_text.parse_scontrol, SCONTROL),
        (slurm_text.parse_jobs, JOBS["squeue"]),
        (kubernetes.parse_jobs, JOBS["kubernetes-pods"]),
        (slurm_topology.parse_topology_conf, TREE),
    ],
    ids=[*JOBS, "topology"],
)
@given(at=st.integers(0, 9999), length=st.sampled_from([0, 1, 5, 9999]), junk=st.sampled_from(JUNK))
def test_garbled_input_raises_nothing_but_a_parse_error(parse, text, at, length, junk):
    at %= len(text)
    try:
        parse(text[:at] + junk + text[at + length :])
    except ParseError as error:
        # JSON that is whole has its fault named by key.
        place = r"line \d+: " + ("|.*(: |expected)" if text.startswith("{") else "")
        assert re.match(place, str(error))  # noqa: PT017


@pytest.mark.parametrize(
    ("name", "jobs"),
    [
        ("squeue-json-21.08.json", {"208": (1, 0)}),
        ("squeue-json-mixed.json", {"26515966": (1, 0)}),
        ("rest-job-23.11.json", {"760": (1, 0)}),
        ("rest-job-24.05-gpus.json", {"11": (2, 8)}),
        ("rest-job-25.05-gpus.json", {"4746": (2, 8)}),
        ("rest-job-25.11-gpus.json", {"5679": (2, 8)}),
        ("rest-jobs-25.11.json", {str(job): (1, 0) for job in range(5745, 5749)}),
        (
            "squeue-delimited.txt",
            {"45704744": (1, 2), "42953390_320": (1, 1), "42956774_3": (32, 256)},
        ),
        ("scontrol-job-multi-node.txt", {"8401413": (8, 64)}),
        ("scontrol-job-array.txt", {"30214": (1, 4), "31214": (1, 3)}),
        ("k8s-pods-handwritten.json", {"ns1/pod11": (0, 2), "default/pod21": (0, 2)}),
    ],
)
def test_real_jobs(samples, name, jobs):
    found = inspect(samples / "scheduler" / name, 0).jobs
    assert {job.name: (len(job.nodes), job.gpus) for job in found} == jobs


@pytest.mark.parametrize(("name", "switches", "links"), [("tree", 19, 114), ("block", 12, 96)])
def test_real_topologies(samples, name, switches, links):
    contents = inspect(samples / f"scheduler/topology-{name}.conf", 0)
    assert [node.role for node in contents.nodes] == ["switch"] * switches + ["host"] * 96
    assert len(contents.links) == links


@pytest.mark.slow
def test_inspect_shows_a_job_with_its_title(saved):
    assert "7  train  8 GPUs on 2 hosts" in fabwatch("inspect", saved(slurm())).stdout


@pytest.mark.parametrize("name", ["slurm-json", "scontrol-jobs", "kubernetes-pods"])
def test_prompts_around_the_output_change_nothing(saved, name):
    jobs = files.load_jobs(saved(JOBS[name]))
    assert files.load_jobs(saved(f"[me@login ~]$ tool\n{JOBS[name]}\n[me@login ~]$ \n")) == jobs


@pytest.mark.parametrize(
    "text",
    [
        """me@login:~$ squeue --long
        Sat Jan 31 14:00:00 2026
        JOBID     NAME USER    STATE  TRES_PER_NODE NODELIST(REASON)
            5    waits root  PENDING     gres:gpu:4 (ReqNodeNotAvail, UnavailableNodes:n[01-02])
            6     ends root COMPLETI     gres:gpu:4 n03
            7 my train root  RUNNING     gres:gpu:4 n[08-09]
me@login:~$ """,
        """JOBID  NAME        STATE    NODELIST  TRES_ALLOC
        5      it waits    PENDING            cpu=1,gres/gpu=8
        6      waits       PENDING            cpu=1,gres/gpu=8
        7      my train    RUNNING  n[08-09]  cpu=1,gres/gpu=8""",
        """JOBID ST NAME TRES_PER_NODE NODELIST
        5 PD waits gres:gpu:4
        7 R my train gres:gpu:4 n[08-09]""",
    ],
    ids=["--long", "--Format", "hosts last"],
)
def test_squeues_columns_with_spaces_gaps_and_cut_states(saved, text):
    (job,) = files.load_jobs(saved(text))
    assert job.name == "7"
    assert job.title == "my train"
    assert job.nodes == ("n08", "n09")
    assert job.gpus == 8


def test_a_running_job_with_no_hosts_is_a_line_cut_short(saved):
    with pytest.raises(InputError, match="line 2: expected 3 fields, got 2"):
        inspect(saved("JOBID ST NODELIST\n7 R"), 0)


def test_sacct_gives_past_jobs_without_their_steps(saved):
    text = (
        "JobID|JobName|State|Start|End|NodeList|AllocTRES\n"
        "7|train|NODE_FAIL|100|900|n[08-09]|cpu=8,gres/gpu=16\n"
        "7.batch|batch|CANCELLED|100|900|n08|cpu=4,gres/gpu=8\n"
        "8|never|CANCELLED by 1001|None|500|None assigned|\n"
        "9|eval|REQUEUED|120|150|n02|gres/gpu=1\n"
        "9|eval|CANCELLED by 0|200|300|n01|gres/gpu=1\n"
    )
    assert [(x.name, x.gpus, x.start, x.end, x.outcome) for x in files.load_jobs(saved(text))] == [
        ("7", 16, 100, 900, Outcome.FAILED),
        ("9", 1, 120, 150, Outcome.REQUEUED),
        ("9", 1, 200, 300, Outcome.STOPPED),
    ]


def test_a_table_with_no_rows_is_not_read_in_silence(saved):
    path, warnings = saved("job,nodes,gpus\n"), []
    assert files.load_jobs(path, warnings.append) == ()
    assert warnings == [f"{path}: it has a header, but no rows"]


def test_scontrols_topology_puts_hosts_only_under_their_own_switch():
    shown = (
        "me@login:~$ scontrol show topology\n"
        "SwitchName=leaf Level=0 LinkSpeed=1 Nodes=n[1-2]\n"
        "SwitchName=spine Level=1 LinkSpeed=1 Nodes=n[1-2] Switches=leaf\n"
    )
    conf = "SwitchName=leaf Nodes=n[1-2]\nSwitchName=spine Switches=leaf\n"
    assert slurm_topology.parse_topology_conf(shown) == slurm_topology.parse_topology_conf(conf)


def test_squeue_of_one_cluster_and_of_two():
    text = "CLUSTER: a\nJOBID ST NODELIST\n7 R n1\n"
    assert [job.name for job in slurm_text.parse_jobs(text).running()] == ["7"]
    with pytest.raises(ParseError, match="line 5: a second cluster"):
        slurm_text.parse_jobs(f"{text}\n{text}")
