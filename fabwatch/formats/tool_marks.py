"""The lines by which each tool's output is known, and advice for output that is not read.

A pattern matches from a line's first word. It must match near the top of the tool's output, and
nowhere in another tool's.
"""

import re

PCI_ADDRESS = r"(?:[0-9a-fA-F]{4,8}:)?[0-9a-fA-F]{2}:[01][0-9a-fA-F]\.[0-7]"
_MARGIN = r"(?<![ \t])"  # The line is not indented.
_DOCUMENT = rf'{_MARGIN}(?<![,\[]\n)(?<!":\n)'  # JSON that is not inside other JSON.

MARKS = {
    "ibnetdiscover": r'# Topology file|vendid=0x|(?:Switch|Ca|Rt)\s*\d+\s*"[SHR]-',
    "ibnetdiscover --ports": r"(?:SW|CA|RT)[ \t]+\d+[ \t]+\d+[ \t]+0x",
    "ibqueryerrors": r"(?:Errors|Data Counters) for [0\"]|GUID 0x\w+ port |Link info:"
    r"|## (?:Summary:|Thresholds:|Suppressed:| +\d+ [pP])",
    "iblinkinfo": r"Switch:? 0x|CA: [^'\n]*:$|[0-9][^\n]{0,200}\] {1,4}==\(",
    "ibswitches": r"(?:Switch|Ca|Rt|Router)[ \t]*: 0x\w+ ports ",
    "ibswinfo": r"={20,}\n.*\n={20,}\npart number +\|",
    "db_csv": r"START_[A-Z_]+[ \t,]*$",
    "net_dump": r'"[^\n]{0,200}", [^,\n]*, 0x\w+, LID \d|Ty +: # +: #IB',
    "pm": r"Port=\S+ Lid=0x",
    "dump_fts": r"Unicast lids \[",
    "perfquery": r"# Port[\w -]{0,60} counters: |\w++:\.{3}",
    "ibstat": r"(?:CA:?|Infiniband device) '",
    "sysfs": r"(?:hw_)?counters(?:_ext)?/\w+ ?[=:]|[\w./:-]{1,200}/ports/\d+/[\w/]+:",
    "slingshot": r"[\w./-]{0,100}cxi\d+/device/[\w/]+:",
    "rdma": r"link [\w.-]+/\d+(?: |$)",
    "mlxlink": r"(?:PCIe )?Operational |Physical Counters and BER|Module Info|Histogram of FEC"
    rf"|(?:Raw|Effective) Physical |Link Down Counter|{_MARGIN}(?:State|Symbol Errors)  +:"
    r'|\{\s*"(?:result|status)"\s*:',
    "ufm": r"(?:timestamp|source_id),[^\n]{0,200}(?i:guid)",
    "ethtool": r"NIC statistics:|(?:Settings|FEC parameters) for \S+:|Identifier\s+: 0x"
    r"|Offset\s+Values|[rt]x_\w+: \d+$",
    "lldpctl": r"LLDP neighbors:|Interface: .* via: ",
    "sonic": r"IFACE +STATE |Interface +(?:Flap Count|Lanes|Oper) |Symbol Errors Per Codeword"
    r"|Port [RT]x +STATUS |LLR Counters - ",
    "lspci": rf"{_MARGIN}{PCI_ADDRESS} [A-Z3][^:\n]{{3,60}}: |Lnk(?:Cap|Sta):",
    "nvidia-smi nvlink": r"GPU \d+: .*\(UUID|GPU \d.*\n\s*+Link \d+: ",
    "nvidia-smi -q -x": r"<\?xml |<nvidia_smi_log>",
    "nvidia-smi topo": r"(?:\[4m)?GPU0[ \t]+(?:GPU1|NIC0|mlx|CPU Aff|X[ \t])",
    "lost GPU": r"Unable to determine the device handle",
    "amd-smi xgmi": r"(?:LINK METRIC TABLE|XGMI LINK STATUS|GPU LINK PORT STATUS):"
    rf'|{_DOCUMENT}(?:\[\s*){{0,2}}\{{\s*"gpu": *\d+,\s*"bdf"',
    "amd-smi metric": r"GPU: \d+$",
    "exporter": r"# (?:HELP|TYPE) \w|(?:node|DCGM_FI|infiniband|fabwatch)_\w++(?:\{| [0-9])"
    r"|if[A-Z]\w+\{",
    "squeue": r"(?:[A-Za-z_]+[ \t|,;#]+){0,40}Job(?:ID|IDRaw)\b"
    r"|(?:[A-Z_:()]+[ \t|,;#]+){0,40}JOBID\b|(?:[^|\n]{0,200}\|#){2}[0-9]",
    "scontrol": r"JobId=\d",
    "topology.conf": r"(?i:(?:Switch|Block)Name) *=",
    "topology.yaml": r"- topology: ",
    "slurm json": rf'{_DOCUMENT}\{{\s*"(?:meta"\s*:\s*\{{|jobs"\s*:\s*\[)',
    "kubectl": rf'{_DOCUMENT}\{{\s*"apiVersion"',
    "gnmi": rf"{_DOCUMENT}(?:\[\s*)?\{{\s*"
    r'"(?:source|name|updates?|notification|prefix|timestamp|sync.?[rR]esponse)"',
    "json": rf'{_DOCUMENT}(?:\[\s*)?\{{\s*"',
}

# For some tools, what every line is like. Other lines are another command's, with no prompt.
OWN_LINES = {
    "ibstat": r"\s|(?i:CA|Infiniband|Port|Number|\w+ (?:version|GUID|lid|state|gid|mask)|State|Rate"
    r"|LMC|Link.layer|System)\b",
    "perfquery": r"\s*\w+:\.",
    "mlxlink": r'[\s{}"]|.*\s:|(?:[A-Z(][\w()-]*(?: | and | of |$))+$|-E- ',
    "ethtool": r"\s|.*:|0x",
    "nvidia-smi nvlink": r"\s|GPU |Link |NVML|Unable ",
    "sysfs": r".*/.*[=:]",
    "rdma": r"\s|link ",
}

_LOGS = {
    "kernel log": r"(?:<\d>)?\[(?: *\d+\.\d{6}|\w{3} \w{3} [ \d]\d [\d:]{8} \d{4})\] "
    r"|(?:[\w :.+-]{15,100} )?kernel: |NVRM: |(?:mlx\d_core|pcieport) \S+: ",
    "OpenSM log": r"\w{3} [ \d]\d [\d:]{8} \d{6} \[\w+\] 0x\w\w -> ",
    "NCCL log": r"\S{1,100}:\d+:\d+ \[\d+\] (?:\S+ )?NCCL (?:INFO|WARN) ",
}
# By what the output is: its pattern, and what to do.
_NOT_READ = {
    "ip's list of interfaces": (
        r"\d+: [\w.@-]+: <[A-Z,_-]+> mtu |lo +UNKNOWN ",
        "save ethtool IFACE and ethtool -S IFACE",
    ),
    "ifconfig's output": (r"[\w.-]+: flags=\d+<", "save ethtool IFACE and ethtool -S IFACE"),
    "ethtool -i's output": (r"driver: \w+\nversion: ", "save ethtool IFACE and ethtool -S IFACE"),
    "nvidia-smi's summary": (
        r"(?:\+-{20,}\+\n)?\| NVIDIA-SMI ",
        "save nvidia-smi -q -x, and nvidia-smi nvlink with -s and -e",
    ),
    "nvidia-smi -q as text": (r"=+NVSMI LOG=+", "add -x"),
    "sinfo's list of nodes": (
        r"PARTITION +AVAIL |NODELIST +NODES +PARTITION|REASON +USER +TIMESTAMP",
        "it has no jobs or links. Save squeue --json, or scontrol show topology",
    ),
    "ibv_devinfo's output": (r"hca_id:\s", "save ibstat"),
    "ibdev2netdev's output": (
        r"\w++ port \d+ ==> |\S++ \w++ \(MT.{0,300} ==> ",
        "save ibstat or rdma link",
    ),
    "mst's list of devices": (r"MST (?:modules|devices):", "save mlxlink -d DEVICE -c -m"),
    "smpquery's output": (r"# (?:Port|Node|Switch) info: ", "save iblinkinfo"),
    "ibdiagnet's console output": (
        r"Load Plugins from|-I- (?:Discovering|Stage) |-[EW]- .* finished with ",
        "give its output folder, which is /var/tmp/ibdiagnet2 by default",
    ),
    "an SNMP walk": (
        r"(?:IF-MIB::|SNMPv2-MIB::|iso\.3\.6\.|\.?1\.3\.6\.1\.)",
        "save a scrape of snmp_exporter",
    ),
    "kubectl's table": (r"(?:NAMESPACE +)?NAME +READY +STATUS", "add -o json"),
    "kubectl's YAML": (r"apiVersion: v1\nitems:", "use -o json"),
    "a node name map": (r'0x[0-9a-fA-F]{1,16}\s+"[^"\n]*"$', "set node_name_map in the config"),
    "uname's output": (rf"{_MARGIN}Linux \S+ \d+\.\d+", "it has no ports"),
}
# A log's lines can land in the middle of another tool's output.
LOGS = frozenset(_LOGS)
ALL_MARKS = _LOGS | {name: pattern for name, (pattern, _) in _NOT_READ.items()} | MARKS

# For a known tool's output that no reader accepts.
_OTHER_OPTIONS = {
    "squeue": "a list of jobs needs their ids, states and hosts. Save squeue --json, or sacct -P"
    " -o JobID,JobName,State,Start,End,NodeList,AllocTRES",
    "lspci": "lspci shows links only with -vv, and only to root",
    "nvidia-smi nvlink": "it lists GPUs and no links. Save nvidia-smi nvlink with -s and -e",
}
_FAILURE = re.compile(
    r"^.{0,200}(?:ibwarn: |ibpanic: |iberror: |query_smp\.c:|-E- |command not found"
    r"|Permission denied|Operation not (?:permitted|supported)|No such device"
    r"|NVIDIA-SMI has failed|ssh: |srun: error|Error from server|non-zero return code"
    r"|Failed to connect|\"unreachable\": true).*",
    re.MULTILINE,
)


def advice(text: str) -> str | None:
    """Say what a text that no reader accepts is, and what to save instead."""
    for name, (pattern, remedy) in _NOT_READ.items():
        if _has(pattern, text):
            return f"it is {name}; {remedy}"
    if error := _FAILURE.search(text):
        return f"the tool failed with {error[0].strip()[:120]!r}, so ports may be missing"
    return next((x for tool, x in _OTHER_OPTIONS.items() if _has(MARKS[tool], text)), None)


def _has(pattern: str, text: str) -> bool:
    return bool(re.search(rf"^[ \t]*+(?:{pattern})", text, re.MULTILINE))
