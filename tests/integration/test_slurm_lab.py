"""A real Slurm beside the InfiniBand lab, asked through the real commands."""

import json
import subprocess
import sys

from tests.support.job_logs import bootstrap, error
from tests.support.processes import Daemon, Webhook, fabwatch, free_port
from tests.support.slurm import slurm_cluster

CONFIG = """
interval = "0.2s"
[[collector]]
type = "infiniband"
forwarding_tables = true
[[scheduler]]
type = "slurm"
every = "0.2s"
[[notify]]
type = "slack"
url = "{url}"
[[notify]]
type = "webhook"
url = "{url}"
"""
UCX = """\
[{host}:71:0:71] ib_mlx5_log.c:143  Transport retry count exceeded on mlx5_0:1/IB (synd 0x15)
[{host}:71:0:71] ib_mlx5_log.c:143  DCI QP 0x1a wqe[4]: SEND s-e [rqpn 0x2b rlid {lid}] [inl len 20]
"""


def test_a_cable_bounced_under_a_job_names_that_job_and_its_gpus(lab, tmp_path):
    with slurm_cluster() as slurm, Webhook() as hook:
        job = slurm.submit(hosts=("node001", "node002", "node003"), name="pretrain")
        environment = lab.env() | {"PATH": slurm.environment["PATH"]}
        config = CONFIG.format(url=hook.url)
        with Daemon(tmp_path, config=config, env=environment, cwd=lab.directory) as daemon:

            def ask(*arguments):
                done = fabwatch(*arguments, "--url", daemon.url, "--json")
                return done.returncode, json.loads(done.stdout)

            daemon.until(lambda: daemon.api("jobs"), "the job")
            daemon.sweeps(2)  # One reading shows nothing of a counter.
            assert ask("check", "node[001-004]")[0] == 0
            assert ask("job", job)[1]["verdict"] == "no_evidence"
            assert not ask("what-if", "node002:mlx5_0")[1]["safe"]
            assert ask("what-if", "node004:mlx5_0")[1]["safe"]

            for _ in range(2):
                lab.link_down("node002-mlx5_0", 1)
                lab.link_up("node002-mlx5_0", 1)
            daemon.until(lambda: len(hook.bodies) >= 2, "both alerts")
            impact = next(x["incident"]["impact"] for x in hook.bodies if "incident" in x)
            assert impact["jobs"] == [job]
            assert impact["gpus_affected"] == 24
            assert any(f"24 GPUs of job {job} (pretrain)" in str(x) for x in hook.bodies)
            assert [ask("check", x)[0] for x in ("node002", "node001", "node009")] == [1, 0, 3]

            slurm.requeue(job)
            daemon.until(lambda: len(ask("job", job)[1]["runs"]) == 2, "the second run")
            story = ask("job", job)[1]
            assert story["effect"] == "killed"
            assert story["ports"][0]["node"] == "node002"
            assert "probably killed it" in fabwatch("job", job, "--url", daemon.url).stdout

            slurm.stop_controller()
            daemon.until(lambda: [x["stale"] for x in daemon.api("jobs")] == [True], "a stale job")


def test_a_failed_jobs_own_output_is_joined_with_the_bounce_that_killed_it(lab, tmp_path):
    def fail(job, lines):
        (tmp_path / f"{job}.txt").write_text(
            "".join(f"{x}\n" for x in lines).replace("\nh", "\nnode00")
        )
        (tmp_path / f"{job}.txt").rename(tmp_path / f"{job}.go")
        slurm.wait_for(job, "FAILED")

    def ask(job):
        arguments = "--log", str(tmp_path / f"slurm-{job}.out"), "--url", daemon.url, "--json"
        return json.loads(fabwatch("job", job, *arguments).stdout)

    go = f"{tmp_path}/$SLURM_JOB_ID.go"
    script = f"until cat {go} 2>/dev/null; do sleep 0.1; done; exit 1"
    with slurm_cluster() as slurm, Webhook() as hook:
        output = f"--output={tmp_path}/slurm-%j.out"
        cut, buggy = (slurm.submit(output, gpus=4, script=script) for _ in range(2))
        environment = lab.env() | {"PATH": slurm.environment["PATH"]}
        config = CONFIG.format(url=hook.url)
        with Daemon(tmp_path, config=config, env=environment, cwd=lab.directory) as daemon:
            daemon.until(lambda: len(daemon.api("jobs")) == 2, "the jobs")
            lab.link_down("node002-mlx5_0", 1)
            lab.link_up("node002-mlx5_0", 1)
            daemon.until(lambda: daemon.api("incidents"), "the bounce")
            start = ["step 1", *bootstrap(1, 2, 3, 4)]
            fail(cut, [*start, error(1, 2, rail=0), error(2, 1, rail=0)])
            fail(buggy, [*start, error(4, 3, rail=0, status=4), error(3, 4, rail=0)])
            daemon.until(lambda: not daemon.api("jobs"), "the jobs to end")

            answer = ask(cut)
            assert (answer["verdict"], answer["effect"]) == ("network", "killed")
            assert (answer["job_log"]["scope"], answer["job_log"]["match"]) == ("pair", "agrees")
            assert answer["ports"][0]["node"] == "node002"
            assert answer["incident"] == daemon.api("incidents")[0]["id"]
            answer = ask(buggy)
            assert (answer["verdict"], answer["job_log"]["verdict"]) == ("no_evidence", "software")

            lid = lab.topology.nodes["node003-mlx5_0"].lid
            lines = (UCX.format(host=host, lid=lid) for host in ("node001", "node004"))
            (tmp_path / "slurm-99.out").write_text("".join(lines))
            answer = ask("99")  # No scheduler has heard of it.
            assert answer["job_log"]["match"] == "log_only"
            assert (answer["ports"][0]["node"], answer["ports"][0]["port"]) == ("node003", "mlx5_0")


def test_check_is_unknown_with_no_daemon_or_a_typo_and_loads_nothing_heavy():
    for arguments in (["h1", "--url", f"127.0.0.1:{free_port()}"], ["--hlep"], []):
        argv = [sys.executable, "-X", "importtime", "-m", "fabwatch", "check", *arguments]
        done = subprocess.run(argv, capture_output=True, text=True)
        assert done.returncode == 3
        assert done.stdout[:7] == "UNKNOWN"
        loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
        assert not loaded & {"numpy", "typer", "rich", "pydantic", "aiohttp"}
