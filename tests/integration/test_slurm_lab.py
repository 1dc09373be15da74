"""A real Slurm beside the InfiniBand lab, asked through the real commands."""

import json
import subprocess
import sys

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


def test_check_is_unknown_with_no_daemon_or_a_typo_and_loads_nothing_heavy():
    for arguments in (["h1", "--url", f"127.0.0.1:{free_port()}"], ["--hlep"], []):
        argv = [sys.executable, "-X", "importtime", "-m", "fabwatch", "check", *arguments]
        done = subprocess.run(argv, capture_output=True, text=True)
        assert done.returncode == 3
        assert done.stdout[:7] == "UNKNOWN"
        loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
        assert not loaded & {"numpy", "typer", "rich", "pydantic", "aiohttp"}
