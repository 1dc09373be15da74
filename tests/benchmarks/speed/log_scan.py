"""Reading a gigabyte of training output, beside `grep -E` for the same words."""

import random
import re
import statistics
import sys

from fabwatch.formats.logs.shapes import known_families
from tests.benchmarks.speed.measuring import Result, at_most, run

SIZE = 1 << 30
READ = """
import pathlib, sys
from fabwatch.formats.logs.scanner import Scanner
from fabwatch.runtime.files import read_log
lines = read_log(pathlib.Path(sys.argv[1]), Scanner(job=True, context=True))
assert [line.type for line in lines] == ["retry_exceeded"]
"""
# Writing to /dev/null, grep would stop at the first match.
GREP = 'LC_ALL=C grep -acE "$0" "$1" | cat'
ERROR = (
    "node007:41:97 [3] transport/net_ib.cc:2244 NCCL WARN NET/IB: Got completion from peer"
    " 192.0.2.9<40000> with status=12 opcode=0 len=0 vendor err 129 (Recv) hca mlx5_3\n"
)


def _output():
    """About 4 MB, of which half is NCCL's INFO lines."""
    draw, lines = random.Random(0), []
    for step in range(8000):
        rank = draw.randrange(512)
        nccl = f"node{rank // 8:03}:{4000 + rank}:{9000 + rank} [{rank % 8}] NCCL INFO"
        lines += [
            f"{nccl} Channel {step % 32:02}/0 : {rank}[0] -> {rank + 8}[0] [send]"
            " via NET/IB/3/GDRDMA\n",
            f"{nccl} AllReduce: opCount {step:x} sendbuff {draw.getrandbits(47):#x} count 4194304"
            f" datatype 9 op 0 root 0 comm {draw.getrandbits(47):#x} [nranks=512]\n",
            f"[2026-03-01 10:00:{step % 60:02}] iteration {step}/500000 | elapsed time"
            f" (ms): {draw.uniform(900, 999):.1f} | lm loss: {draw.random():.6E} | completed\n",
            f"\rEpoch 1: {step % 100}%|███▌      | {step}/8000 [00:41<10:02, 3.1it/s]\n",
        ]
    return "".join(lines).encode()


def _write(path, block):
    with path.open("wb") as file:
        for _ in range(SIZE // len(block) + 1):
            file.write(block)
        file.write(ERROR.encode())


def measure(folder):
    words = "|".join(
        re.sub(r"[][().]", r"\\\g<0>", word) for each in known_families() for word in each.words
    )
    path, output = folder / "slurm-1.out", _output()
    _write(path, output)
    runs = [
        (*run(sys.executable, "-c", READ, path), run("sh", "-c", GREP, words, path)[0])
        for _ in range(3)
    ]
    ours, memory, theirs = map(statistics.median, zip(*runs, strict=True))
    detail = f"{ours:.1f} s in {int(memory) >> 20} MiB, {theirs:.1f} s"
    yield at_most("A gigabyte of a job's output, beside `grep -E`", ours / theirs, 5, detail)
    _write(path, output.replace(b"\n", b" ").replace(b"\r", b" "))
    ours, memory = run(sys.executable, "-c", READ, path)
    yield Result("The same as one line", f"{ours:.1f} s in {memory >> 20} MiB")
