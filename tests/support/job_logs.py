"""Lines as NCCL and Slurm write them. Host N is `hN`, and its bootstrap address is 192.0.2.N."""

from datetime import UTC, datetime

from fabwatch.formats.logs.scanner import Scanner
from fabwatch.report.job_log.digest import JobLog
from fabwatch.report.job_log.verdict import judge

WATCHDOG = (
    "[rank3]:[E ProcessGroupNCCL.cpp:563] [Rank 3] Watchdog caught collective operation timeout"
)
CUDA_OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"


def ip(host):
    return f"192.0.{2 + host // 256}.{host % 256}"


def gid(host, rail):
    return f"2001:db8:{rail + 1}::{host:x}"


def warn(host, text, time=None):
    date = "" if time is None else f"[{datetime.fromtimestamp(time, UTC):%F %T}] "
    return f"{date}h{host}:71:93 [0] transport/net_ib.cc:2244 NCCL WARN NET/IB: {text}"


def error(host, peer, rail=2, time=None, status=12, roce=False, far_rail=None):
    """With `rail` None, it is a line of NCCL 2.18, which gives no adapter."""
    start = f"Got completion from peer {ip(peer)}<4242> with"
    if rail is None:
        return warn(host, f"{start} error {status}, opcode 0, len 0, vendor err 129 (Recv)", time)
    far = gid(peer, rail if far_rail is None else far_rail)
    gids = f" localGid {gid(host, rail)} remoteGids{far}" * roce
    rest = f"opcode=0 len=0 vendor err 129 (Recv){gids} hca mlx5_{rail}"
    return warn(host, f"{start} status={status} {rest}", time)


def port_event(host, event="port error", rail=2, time=None):
    return warn(host, f"mlx5_{rail}:1 Got async error event: {event}", time)


def bootstrap(*hosts):
    return [f"h{x}:71:71 [0] NCCL INFO Bootstrap : Using eth0:{ip(x)}<0>" for x in hosts]


def srun(host, what):
    return f"srun: error: h{host}: task 3: {what}"


def cancelled(why="NODE FAILURE", job=42):
    return (
        f"slurmstepd: error: *** JOB {job} ON h1 CANCELLED AT 2027-01-15T08:10:00 DUE TO {why} ***"
    )


def verdict_of(*files, names=None):
    log = JobLog()
    for number, lines in enumerate(files):
        scanner = Scanner(context=True, zone=UTC)
        text = "".join(f"{x}\n" for x in lines).encode()
        log.add([*scanner.feed(text, 2e9), *scanner.finish(2e9)], number)
    return judge(log, names)


def brief(verdict):
    """Give the verdict, the scope, the confidence and the suspects in one line."""
    suspects = [":".join(filter(None, x.values())) for x in verdict["suspects"]]
    fields = [verdict[x] for x in ("verdict", "scope", "confidence")]
    return " ".join(filter(None, [*fields, *suspects]))
