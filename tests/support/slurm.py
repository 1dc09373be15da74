"""A real Slurm with four hosts of eight pretend GPUs.

It has no authentication and binds every address, so it lives in namespaces of its own. Programs
outside reach it through the wrappers on the PATH of `environment`.
"""

import glob
import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.processes import PATIENCE, need, until

HOSTS = ("node001", "node002", "node003", "node004")

_CLIENTS = ("squeue", "sinfo", "sbatch", "scancel", "scontrol")
_UNSHARE = ["unshare", "--net", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
# Without a second address, getaddrinfo fails. The shell stays, to reap orphans, until its input
# closes; then the kernel ends everything inside, even if the tests were killed.
_SETUP = """
ip link set lo up && ip addr add 127.0.0.2/8 dev lo && hostname localhost && echo ready && cat; true
"""
_CONFIG = """
ClusterName=lab
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/pgid
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0
GresTypes=gpu
MailProg=/bin/true
MessageTimeout=2
RebootProgram=/bin/true
ReturnToService={return_to_service}
SlurmdTimeout=0
SlurmdParameters=config_overrides
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdSpoolDir={folder}/spool/%n
SlurmdPidFile={folder}/%n.pid
NodeName=node[001-004] NodeHostname=localhost NodeAddr=127.0.0.1 Port=[17001-17004] CPUs=8 \
Gres=gpu:h100:8
NodeSet=rack1 Nodes=node[001-002]
PartitionName=gpu Nodes=ALL Default=YES State=UP
"""


@contextmanager
def slurm_cluster(rest=False, return_to_service=2):
    """With `rest`, slurmrestd listens on `rest_socket` too, and asks for a `token()`."""
    for program in ("slurmctld", "slurmd", *(["slurmrestd"] if rest else [])):
        need(program, program)
    need("squeue", "slurm-client")
    need("ip", "iproute2")
    if rest and not glob.glob("/usr/lib/*/slurm-wlm/auth_jwt.so"):  # noqa: PTH207
        pytest.skip("Slurm's JWT plugin is missing: install the package slurm-wlm-jwt-plugin")
    if os.geteuid() or subprocess.run([*_UNSHARE, "true"], capture_output=True).returncode:
        pytest.skip("Slurm needs root, and the right to create namespaces")
    # Not pytest's folder: a socket's path must be short.
    with tempfile.TemporaryDirectory(prefix="slurm-") as folder:
        cluster = Cluster(Path(folder), return_to_service)
        try:
            cluster.start(rest)
            yield cluster
        finally:
            cluster.stop()


class Cluster:
    def __init__(self, folder, return_to_service):
        self._config = _CONFIG.format(folder=folder, return_to_service=return_to_service)
        self.folder, self.rest_socket = folder, folder / "rest.socket"
        self.environment = os.environ | {"PATH": f"{folder}/bin:{os.environ['PATH']}:/usr/sbin"}
        self._servers = []
        self._holder = subprocess.Popen(
            [*_UNSHARE, "bash", "-c", _SETUP],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=self.environment,
        )

    def start(self, rest):
        assert self._holder.stdout.readline() == b"ready\n", "could not set the namespaces up"
        self._write_config(rest)
        self._write_wrappers()
        self.version = self.run("sinfo", "--version").split()[1]
        self.start_controller()
        for host in HOSTS:
            self._serve("slurmd", "-D", "-N", host)
        self._until(lambda: self.run("sinfo", "-h", "-o", "%D %T") == "4 idle", "four idle hosts")
        if rest:
            keys = ["SLURM_JWT=daemon", "SLURMRESTD_SECURITY=disable_user_check"]
            api = "slurmctld" if self.version >= "23.11" else "v0.0.37,openapi/v0.0.38"
            plugins = ["-a", "rest_auth/jwt", "-s", f"openapi/{api}"]
            self._serve("env", *keys, "slurmrestd", *plugins, f"unix:{self.rest_socket}")
            self._until(self.rest_socket.exists, "slurmrestd")

    def stop(self):
        self._holder.communicate(timeout=PATIENCE)
        for server in self._servers:
            server.wait(PATIENCE)

    def start_controller(self):
        self._controller = self._serve("slurmctld", "-D")
        self._until(lambda: "is UP" in self.run("scontrol", "ping", check=False), "slurmctld")

    def stop_controller(self):
        """Jobs go on running, and are there again after `start_controller`."""
        self.run("scontrol", "shutdown", "slurmctld")
        self._controller.wait(PATIENCE)

    def run(self, client, *arguments, check=True):
        argv = [self.folder / "bin" / client, *arguments]
        done = subprocess.run(argv, capture_output=True, text=True, timeout=PATIENCE)
        assert not (check and done.returncode), f"{client}: {done.stderr}\n{self._log()}"
        return done.stdout.strip()

    def submit(self, *options, hosts=HOSTS, gpus=8, name="train", script="sleep 3600", wait=True):
        """Give the job's id, once it has started. `gpus` is for each host."""
        job = self.run(
            "sbatch",
            "--parsable",
            f"--job-name={name}",
            f"--nodelist={','.join(hosts)}",
            f"--nodes={len(hosts)}",
            *([f"--gres=gpu:{gpus}"] if gpus else []),
            "--output=/dev/null",
            f"--chdir={self.folder}",
            *options,
            f"--wrap={script}",
        )
        if wait:
            self._until(lambda: self.state(job) != "PENDING", f"job {job} to start")
        return job

    def state(self, job):
        return self.run("squeue", "-h", "--states=all", f"--jobs={job}", "-o", "%T")

    def wait_for(self, job, state):
        self._until(lambda: self.state(job) == state, f"job {job} to be {state}")

    def cancel(self, job):
        self.run("scancel", job)
        self.wait_for(job, "CANCELLED")

    def requeue(self, job, restart=True):
        """Without `restart` it stays pending for two minutes, or until `restart(job)`."""
        self.run("scontrol", "requeue", job)
        self.wait_for(job, "PENDING")
        if restart:
            self.restart(job)

    def restart(self, job):
        # slurmd refuses to start a job in the second in which it killed it.
        self.run("scontrol", "update", f"JobId={job}", "StartTime=now+1")
        self.wait_for(job, "RUNNING")

    def drain(self, host):
        self.run("scontrol", "update", f"NodeName={host}", "State=DRAIN", "Reason=test")

    def resume(self, host):
        self.run("scontrol", "update", f"NodeName={host}", "State=RESUME")

    def token(self):
        return self.run("scontrol", "token").removeprefix("SLURM_JWT=")

    def _write_config(self, rest):
        folder, config = self.folder, self._config
        for name in ("state", "spool", "bin"):
            (folder / name).mkdir()
        for index in range(8):  # Slurm wants a file for each GPU, but not a device.
            (folder / f"gpu{index}").touch()
        (folder / "gres.conf").write_text(f"Name=gpu Type=h100 File={folder}/gpu[0-7]\n")
        if rest:
            (folder / "jwt.key").touch(0o600)
            (folder / "jwt.key").write_bytes(os.urandom(32))
            config += f"AuthAltTypes=auth/jwt\nAuthAltParameters=jwt_key={folder}/jwt.key\n"
        (folder / "slurm.conf").write_text(config)

    def _write_wrappers(self):
        for client in _CLIENTS:
            wrapper = self.folder / "bin" / client
            command = " ".join([*self._enter(), shutil.which(client)])
            wrapper.write_text(f'#!/bin/sh\nunset LD_PRELOAD\nexec {command} "$@"\n')
            wrapper.chmod(0o755)

    def _enter(self, *more):
        config = f"SLURM_CONF={self.folder}/slurm.conf"
        return ["nsenter", f"--target={self._holder.pid}", "--net", "--uts", *more, "env", config]

    def _serve(self, *argv):
        enter = self._enter("--mount", f"--pid=/proc/{self._holder.pid}/ns/pid_for_children")
        with (self.folder / "log").open("a") as log:
            server = subprocess.Popen([*enter, *argv], stdout=log, stderr=log, env=self.environment)
        self._servers.append(server)
        return server

    def _until(self, condition, what):
        return until(condition, what, self._log)

    def _log(self):
        return (self.folder / "log").read_text()[-4000:]
