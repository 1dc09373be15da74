"""A parser that is given a damaged file reads it, or says where the damage is."""

import io
import re
import zipfile
from functools import partial
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fabwatch.config.schema import Config
from fabwatch.formats import hostlist, parallel_shell
from fabwatch.formats.infiniband.ib_names import parse_node_name_map
from fabwatch.formats.schedulers import (
    kubeconfig,
    kubernetes,
    kubernetes_lists,
    slurm_json,
    slurm_text,
)
from fabwatch.formats.settings_file import parse_toml, validate
from fabwatch.formats.tables import small_tables, trace
from fabwatch.formats.text import decode
from fabwatch.util.errors import ParseError
from tests.support.tables import json_lines, parquet, parsed, workbook

TRACE = (
    "time,node,port,tx_bytes,tx_stall_seconds,raw_ber,up,module_serial\n"
    '2026-01-01T00:00:00Z,a,1,"5",0.5,1e-9,1,S1\n2026-01-01T00:01:00Z,a,2,9007199254740993,,,0,\n'
)
PLAN = [["node_a", "port_a", "node_b", "port_b", "speed_gbps"], ["h", "p0", "s", 1, 400]]
read_trace = partial(parsed, trace, trace.parse_trace)
read_plan = partial(parsed, small_tables.topology_format(None), small_tables.parse_topology)


def of_text(parse):
    return lambda data: parse(decode(data))


TEXTS = {
    "trace": (read_trace, TRACE),
    "trace as JSON": (read_trace, json_lines(TRACE).decode()),
    "topology": (read_plan, "Plan\nnode_a;port_a;node_b;port_b;speed_gbps\nh;p0;s;1;12,5 G\n"),
    "jobs": (
        partial(parsed, small_tables.JOBS, small_tables.parse_jobs),
        'job,nodes,gpus,start,end,state\n7,"n[01-04],m",32,13/01/2026 1:00 PM,2 Feb 2026,FAILED\n',
    ),
    "hosts": (
        partial(parsed, small_tables.HOSTS, small_tables.parse_hosts),
        "guid,host\n0x20,gpu01\n",
    ),
    "pace": (
        partial(parsed, small_tables.PACE, small_tables.parse_pace),
        "time\tjob\tstep_seconds\n1767225600\t7\t1.25\n",
    ),
    "TOML": (of_text(parse_toml), 'a = "b"\n[[c]]\nd = [1, 2.5e3]\ne = 2026-01-01T00:00:00Z\n'),
    "node name map": (of_text(parse_node_name_map), '# Names\n0x10 "leaf"\n'),
    "squeue": (
        of_text(slurm_text.parse_jobs),
        "JOBID ST START_TIME NODELIST\n7 R 2026-01-01 n[1-2]\n",
    ),
    "pdsh": (of_text(parallel_shell.split), "a: x\nn[1-2]: y\npdsh@login: b: command timeout\n"),
    "clush -b": (of_text(parallel_shell.split), f"{'-' * 15}\nn[1-2],m (3)\n{'-' * 15}\nx\n"),
    "sinfo": (of_text(slurm_text.parse_unschedulable), "a[1-2] draining\nb down*\n"),
}
# These have no lines, or name a key instead.
OTHERS = {
    "Parquet": (read_trace, parquet(TRACE)),
    "workbook": (read_plan, workbook(A=PLAN)),
    "host list": (of_text(hostlist.expand), b"r[1-2]n[08-10,3].ib,login"),
    "config": (
        of_text(lambda text: validate(Config, parse_toml(text), Path())),
        b'interval = "1m30s"\nlisten = "[::1]:80"\n[[collector]]\ntype = "sysfs"\nroot = "/a"\n',
    ),
    "Slurm's nodes": (slurm_json.parse_unschedulable, b'{"nodes": [{"name": "a", "state": []}]}'),
    "kubeconfig": (
        lambda data: kubeconfig.choose_context({Path(): kubeconfig.parse_kubeconfig(data)}, "a"),
        b"contexts: [{name: a, context: {cluster: b, user: c}}]\n"
        b"clusters:\n- name: b\n  cluster: {server: 'https://b:1', certificate-authority: b.crt}\n"
        b"users:\n- name: c\n  user: {client-key-data: YWJj, exec: {command: a, apiVersion: v}}\n",
    ),
    "Kubernetes' nodes": (
        partial(kubernetes_lists.parse_list, kind=kubernetes.UNSCHEDULABLE),
        b'{"items": [{"metadata": {"name": "a"}, "spec": {"unschedulable": true}}]}',
    ),
}
_PIECES = *'"\n\r,;-.[]{/:#\0²٣', "9" * 25, "9" * 5000, "e999", "inf", "nan", "[" * 5000, "\\ud800"
DAMAGE = st.tuples(
    st.integers(0, 9999),
    st.sampled_from([0, 1, 5, 99999]),
    st.binary(max_size=4) | st.sampled_from([piece.encode() for piece in _PIECES]),
)
# What is wrong with the header as a whole has no other line to name.
_PLACE = re.compile(r"line \d|no column|two columns|too long a number")


def damaged(data, damage):
    at, length, junk = damage
    at %= len(data)
    return data[:at] + junk + data[at + length :]


def complaint(parse, data):
    try:
        parse(data)
    except ParseError as error:
        return str(error)
    return None


@pytest.mark.parametrize("name", [*TEXTS, *OTHERS])
def test_the_intact_file_is_read(name):
    parse, data = (TEXTS | OTHERS)[name]
    assert complaint(parse, data.encode() if name in TEXTS else data) is None


@pytest.mark.parametrize("name", TEXTS)
@given(damage=DAMAGE)
def test_damaged_text_is_read_or_its_line_is_named(name, damage):
    parse, text = TEXTS[name]
    said = complaint(parse, damaged(text.encode(), damage))
    assert said is None or _PLACE.search(said)


@pytest.mark.parametrize("name", OTHERS)
@given(damage=DAMAGE)
def test_other_damaged_files_are_read_or_refused_in_one_line(name, damage):
    parse, data = OTHERS[name]
    assert "\n" not in (complaint(parse, damaged(data, damage)) or "")


@pytest.mark.slow
@given(damage=DAMAGE)
def test_a_damaged_sheet_in_a_sound_zip(damage):
    whole = zipfile.ZipFile(io.BytesIO(OTHERS["workbook"][1]))
    with zipfile.ZipFile(saved := io.BytesIO(), "w") as archive:
        for name in whole.namelist():
            data = whole.read(name)
            archive.writestr(name, damaged(data, damage) if "sheet1" in name else data)
    assert "\n" not in (complaint(read_plan, saved.getvalue()) or "")
