"""Each family of log lines, with the harmless lines that look like them."""

import csv
import io
from datetime import UTC
from zoneinfo import ZoneInfo

import pytest

from fabwatch.formats.logs.recognise import recognise
from fabwatch.formats.logs.scanner import Scanner
from fabwatch.formats.text import decode

NOW = 1_504_400_000  # 3 September 2017.
MLX5 = "mlx5_core 0000:3b:00.0"
OPENSM = "Sep 01 10:00:00 000100 [7F00A6C0] 0x01 -> "
NCCL = "gpu07:41:97 [3] transport/net_ib.cc:99 NCCL WARN "
FROM = "Got completion from peer 192.0.2.9<4000> with "
UCX = "[gpu07:41:0:41] ib_mlx5_log.c:179  "
UFM = "2017-09-01 10:00:00.100 [77] "
SONIC = "Sep  1 10:00:00.000100 leaf1 NOTICE swss#orchagent: :- "
SYSLOG = "Sep  1 10:00:00 leaf1 "


def scan(text, zone=UTC, **options):
    return list(Scanner(zone=zone, **options).scan(io.BytesIO(text.encode()), NOW))


def brief(line):
    said = line.to_json()
    fields = ("type", "node", "port", "peer", "code", "reason")
    return "|".join(str(said[key]) for key in fields if said.get(key) is not None)


def lines(prefix, *messages):
    return "".join(f"{prefix}{message}\n" for message in messages)


CASES = {
    "mlx5 ports": (
        lines(MLX5, " ens1np0: Link down", " ens1np0: Link up", " mlx5_2: Port: 1 Link DOWN"),
        ["link_down|ens1np0", "link_up|ens1np0", "link_down|mlx5_2"],
    ),
    "mlx5 modules": (
        lines(
            f"{MLX5}: Port module event",
            "[error]: module 1, Cable error, Bus stuck(I2C or data shorted)",
            ": module 1, Cable plugged",
        ),
        [
            "module_error|0000:3b:00.0|Bus stuck(I2C or data shorted)",
            "module_plugged|0000:3b:00.0|Cable plugged",
        ],
    ),
    "a slot that trained low": (
        lines(
            f"{MLX5}: 126.0 Gb/s available PCIe bandwidth",
            " (8.0 GT/s PCIe x16 link)",
            ", limited by x8",
        ),
        ["pcie_slow|0000:3b:00.0|126.0 Gb/s available PCIe bandwidth, limited by x8"],
    ),
    "a firmware dump is one event, and a notice none": (
        lines(
            f"{MLX5}: print_health_info:4:(pid 0): ",
            "Health issue observed, firmware internal error, severity(6) INFO:",
            "synd 0x1: firmware internal error",
            "Health issue observed, unrecoverable hardware error, severity(3) ERROR:",
            "synd 0x8: unrecoverable hardware error",
            "ext_synd 0x0001",
        ),
        ["firmware_error|0000:3b:00.0|8|unrecoverable hardware error"],
    ),
    "networkd": (
        lines(
            f"{SYSLOG}systemd-networkd[9]: ",
            "ib6: lost carrier",
            "veth1a2b: Lost carrier",
            "ib6: Gained carrier",
        ),
        ["link_down|leaf1|ib6|lost carrier", "link_up|leaf1|ib6"],
    ),
    "a fatal PCIe error": (
        "pcieport 0000:3a:01.0: AER: Uncorrected (Fatal) error received: 0000:00:00.0\n"
        + lines(
            f"{MLX5}: ",
            "PCIe Bus Error: severity=Uncorrected (Fatal), type=Transaction Layer, (Receiver ID)",
            "   [18] MalfTLP                (First)",
            "   [20] UnsupReq",
        ),
        ["pcie_fatal|0000:3b:00.0|MalfTLP"],
    ),
    "Xids": (
        lines(
            "NVRM: Xid (PCI:0000:C1:00): ",
            "13, pid=7, name=python, Graphics Exception",
            "790, pid=7, name=python, Not one",
            "145, pid=7, name=a, b, RLW_RXPIPE Fatal XC0 i0 Link 08 (0x1 0x2)",
        ),
        ["nvlink_fatal|0000:c1:00.0 link8|145|RLW_RXPIPE Fatal"],
    ),
    "the fabric manager through syslog": (
        f"{SYSLOG}nv-fabricmanager[8]: detected NVSwitch fatal error 20034 on fid 0 on NVSwitch"
        " pci bus id 00000000:06:00.0 physical id 1 port 7",
        ["nvlink_fatal|leaf1|0000:06:00.0 link7|20034|NVSwitch fatal error 20034"],
    ),
    "a trap that is logged twice, and then only reported twice": (
        lines(
            OPENSM,
            "log_trap_info: Received Generic Notice type:1 num:129 (Integrity) Producer:2 (Switch)"
            " from LID:9 Port 5 TID:0x1",
            *['log_notice: Reporting Urgent Notice "Integrity" from LID 9, GUID 0xa0, port 5'] * 2,
        ),
        [
            "link_error|LID 9 0x00000000000000a0|5|129|Integrity",
            "link_error|LID 9 0x00000000000000a0|5|Integrity",
        ],
    ),
    "a fallback is one event": (
        lines(
            OPENSM,
            "Fabric topology is not fat-tree - falling back to default routing",
            "ucast_mgr_route: ftree: cannot build lid matrices",
            "ucast_mgr_route: torus-2QoS: cannot build fwd tables",
            "osm_ucast_mgr_process: minhop tables configured on all switches",
        ),
        [
            "routing_fallback|ftree: cannot build lid matrices",
            "routing_fallback|torus-2QoS: cannot build fwd tables",
            "routes_configured|minhop",
        ],
    ),
    "OpenSM's other lines": (
        lines(
            OPENSM,
            "report_new: Discovered new port with GUID:0xb1 LID range [7,7] of node: gpu07 HCA-1",
            "SM port is down",
            "pr_rcv_get_path_parms: ERR 1F07: Dead end path on switch s1 (GUID: 0x1) to LID 7",
            "report_duplicated_guid: ERR 0D01: Found duplicated node GUID.",
            "perfmgr_clear: PerfMgr: ERR 5411: Failed to send clear counters MAD",
        ),
        [
            "port_discovered|gpu07 HCA-1",
            "sweep_failed|SM port is down",
            "no_route|Dead end path on switch s1 (GUID: 0x1) to LID 7",
            "duplicate_guid|Found duplicated node GUID.",
        ],
    ),
    "UFM": (
        lines(
            UFM,
            "[329] WARNING [Fabric_Topology] Link [Source a0_33  TO Dest: b0_8]: Link went down:"
            " (Switch:leaf1:1/17/1)00a0:33 - (Switch:spine1:1/4/2)00b0:8, cable S/N: X1",
            "[328] INFO Site [A] [Fabric_Topology] Link [Source c1_1  TO Dest: a0_7]: Link is up:"
            " (Computer:gpu07 (00c0)) 00c1:1 - (Switch:leaf1:7) 00a0:7",
            "[917] CRITICAL [Hardware] IBPort [default(3) / Switch: leaf1 / NA / 16]"
            " [dev_id: 00a0]: Symbol BER Error on Port",
            "[65] WARNING [Fabric_Notification] IBPort [default(3) / Computer: gpu07 / HCA-1]:"
            " GID Address Out of Service",
        ),
        [
            "link_down|leaf1|33|spine1 8|329|Link went down",
            "link_up|gpu07|1|leaf1 7|328",
            "link_error|leaf1|16|917|Symbol BER Error on Port",
        ],
    ),
    "NCCL's completions by version": (
        lines(
            NCCL,
            "NET/IB : Got completion with error 12, opcode 0, len 0, vendor err 129",
            f"NET/IB : {FROM}error 12, opcode 0, len 0, vendor err 129 (Recv)"
            " localGid fe80::1 remoteGid fe80::2",
            f"NET/gIB : {FROM}status=13 opcode=0 len=0 vendor err 135 (Send) hca mlx5_1",
            f"NET/IB/GIN: {FROM}status=5 opcode=0 len=0 vendor err 249 (Send) hca mlx5_1",
            f"NET/IB: {FROM}status=IBV_WC_RETRY_EXC_ERR(12) opcode=IBV_WC_SEND(0) reqSize=4"
            " vendor_err=129 req_type=Recv hca mlx5_1",
            "NET/IB: Got CQE with error (devIndex=0, req=0x1)",
        )
        + f"gpu07:41:97 [3] p2p.cc:9 (ncclIbTest) NCCL WARN NET/IB: {FROM}status=X(10) hca mlx5_1",
        [
            "retry_exceeded|gpu07|12",
            "retry_exceeded|gpu07|fe80::1|192.0.2.9 fe80::2|12",
            "receiver_not_ready|gpu07|mlx5_1|192.0.2.9|13",
            "flush_error|gpu07|mlx5_1|192.0.2.9|5",
            "retry_exceeded|gpu07|mlx5_1|192.0.2.9|12|IBV_WC_RETRY_EXC_ERR",
            "memory_error|gpu07|mlx5_1|192.0.2.9|10|X",
        ],
    ),
    "PyTorch's copy of NCCL's last error": (
        f"[rank3]: Last error:\n[rank3]: NET/IB : {FROM}status=12 opcode=0 len=0 hca mlx5_2\n",
        ["retry_exceeded|mlx5_2|192.0.2.9|12"],
    ),
    "NCCL's async events by version": (
        lines(
            f"{NCCL}NET/IB : ",
            "Got async event : port error",
            "mlx5_1:1 Got async error event: client reregistration",
            "mlx5_1:1 Got non-fatal async event: port active(9)",
            "mlx5_1:1 Got non-fatal async event: GID table change(18)",
            "mlx5_1:1 async fatal event: local catastrophic error",
            "mlx5_1:1 async fatal event on QP (0x1) qpn=3: invalid request local work queue error",
        ),
        [
            "link_down|gpu07|port error",
            "reregistration|gpu07|mlx5_1|client reregistration",
            "link_up|gpu07|mlx5_1|port active",
            "firmware_error|gpu07|mlx5_1|local catastrophic error",
            "memory_error|gpu07|mlx5_1|invalid request local work queue error",
        ],
    ),
    "UCX's ranks interleave": (
        lines(UCX, "Transport retry count exceeded on mlx5_0:1/IB (synd 0x15 vend 0x81)")
        + lines(
            "[1504260000.1] [gpu07:42   :0] ib_mlx5_log.c:179  UCX  ERROR ",
            "Remote access on mlx5_1:1/RoCE (synd 0x13 vend 0x88)",
            "RC QP 0x2 wqe[1]: RDMA_READ [rqpn 0x5 dlid=49152 sl=0 port=1 dgid=::ffff:192.0.2.9]",
        )
        + lines(UCX, "RC QP 0x1 wqe[0]: SEND --e [inl len 9] [rqpn 0x4 dlid=17 sl=0 port=1]"),
        [
            "retry_exceeded|gpu07|mlx5_0|LID 17|Transport retry count exceeded",
            "memory_error|gpu07|mlx5_1|::ffff:192.0.2.9|Remote access",
        ],
    ),
    "Slurm": (
        lines(
            "[2017-09-01T10:00:00.100] ",
            "error: Nodes gpu[07-08] not responding, setting DOWN",
            "error: Nodes gpu09 not responding",
            "validate_node_specs: Node gpu07 unexpectedly rebooted boot_time=1",
        )
        + "error: *** JOB 5 ON gpu01 CANCELLED AT 2017-09-01T10:00:00 DUE TO TIME LIMIT",
        [
            "node_failed|gpu07|not responding, setting DOWN",
            "node_failed|gpu08|not responding, setting DOWN",
            "node_rebooted|gpu07|unexpectedly rebooted",
        ],
    ),
    "SONiC logs a change twice, and equal states": (
        lines(
            SONIC,
            "updatePortOperStatus: Port Ethernet8 oper state set from up to down",
            "setHostIntfsOperStatus: Set operation status DOWN to host interface Ethernet8",
            "updatePortOperStatus: Port Ethernet8 oper state set from down to down",
            "updatePortOperStatus: Port Ethernet8 oper state set from down to up",
            "updatePortOperStatus: Port Ethernet8 oper state set from up to up",
            "updatePortErrorStatus: Port Ethernet8 oper error event: fec_sync_loss occurred",
            "report_pfc_storm: PFC Watchdog detected PFC storm on port Ethernet8, queue index 3, x",
            "startWdActionOnQueue: PFC Watchdog storm restored on port Ethernet8, queue index 3, x",
        ),
        [
            "link_down|leaf1|Ethernet8",
            "link_up|leaf1|Ethernet8",
            "link_error|leaf1|Ethernet8|fec_sync_loss",
            "pfc_storm|leaf1|Ethernet8|PFC storm on port Ethernet8, queue index 3",
            "pfc_storm_ended|leaf1|Ethernet8|storm restored on port Ethernet8, queue index 3",
        ],
    ),
    "Cumulus": (
        lines(
            f"{SYSLOG}switchd[7]: sync_base.c:6 ",
            "swp1s0: ifindex 4, admin down",
            "swp1s0: ifindex 4, oper down",
            "bond0: ifindex 9, oper down",
        ),
        ["admin_down|leaf1|swp1s0", "link_down|leaf1|swp1s0"],
    ),
    "Arista": (
        lines(
            f"{SYSLOG}Ebra: %",
            "LINEPROTO-5-UPDOWN: Line protocol on Interface Ethernet3/1 (a), changed state to down",
            "LINEPROTO-5-UPDOWN: Line protocol on Interface Vlan3, changed state to down",
            "ETH-4-ERRDISABLE: link-flap error detected on Ethernet3/1.",
            "ETH-4-ERRDISABLE: bpduguard error detected on Ethernet3/1.",
        ),
        [
            "link_down|leaf1|Ethernet3/1",
            "flap_protection|leaf1|Ethernet3/1|link-flap error detected",
        ],
    ),
    "Junos": (
        lines(
            f"{SYSLOG}mib2d[3]: SNMP_TRAP_LINK_DOWN: ifIndex 5, ifAdminStatus ",
            "up(1), ifOperStatus down(2), ifName et-0/0/1:2",
            "up(1), ifOperStatus down(2), ifName et-0/0/1:2.0",
            "down(2), ifOperStatus down(2), ifName et-0/0/3",
        ),
        ["link_down|leaf1|et-0/0/1:2", "admin_down|leaf1|et-0/0/3|ifAdminStatus down"],
    ),
    "switches' lines as rsyslog writes them": (
        lines(
            SYSLOG,
            ": 2017 Sep  1 10:00:00 UTC: %ETHPORT-5-IF_UP: Interface Ethernet1/3 is up in Layer3",
            "12: RP/0/RP0/CPU0:Sep  1 10:00:00.100 UTC: ifmgr[2]: %PKT_INFRA-LINK-3-UPDOWN :"
            " Interface HundredGigE0/0/0/1, changed state to Down",
            "orchagent  :- setHostIntfsOperStatus: Set operation status UP"
            " to host interface Ethernet4",
        ),
        [
            "link_up|leaf1|Ethernet1/3",
            "link_down|leaf1|HundredGigE0/0/0/1",
            "link_up|leaf1|Ethernet4",
        ],
    ),
    "unrelated lines": (
        lines(
            "",
            f"{MLX5}: mlx5_cmd_out_err:8:(pid 2): ACCESS_REG(0x805) op_mod(0x1) failed",
            f"{SYSLOG}Keepalived_vrrp[5]: Entering MASTER state",
            "moe: no expert fits, falling back to default routing",
            "trainer changed state from warmup to DOWN",
            "gpu07:41:97 [3] NCCL INFO NET/IB : Using [0]mlx5_0:1/IB [RO]; OOB eth0:192.0.2.7<0>",
            "Link down",
        ),
        [],
    ),
}


@pytest.mark.parametrize(("text", "expected"), CASES.values(), ids=CASES)
def test_shapes(text, expected):
    assert [brief(line) for line in scan(text)] == expected


def test_context_comes_only_when_asked_for():
    text = lines(
        "",
        "gpu07:41:41 [0] NCCL INFO Bootstrap : Using ib0:fe80::7%ib0<0>",
        "slurmstepd-gpu07: error: Detected 1 oom_kill event in StepId=5.0",
        "[rank3]: torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2 GiB",
        "error: *** JOB 5 ON gpu01 CANCELLED AT 2017-09-01T10:00:00 DUE TO TIME LIMIT ***",
    )
    assert scan(text) == []
    found = scan(text, context=True)
    assert found[0].at.ip == "fe80::7"
    assert [brief(line) for line in found] == [
        "address|gpu07",
        "process_died|gpu07|oom_kill",
        "process_died|CUDA out of memory",
        "job_cancelled|gpu01|TIME LIMIT",
    ]


# The start of each event's summary, as the samples' SOURCES.md describe them.
SAMPLES = {
    "logs/cumulus-flap-protection": ["flap_protection|leaf01|swp2"],
    "logs/kernel-aer-correctable": [
        f"pcie_error|node001|0000:00:03.1|{bit}" for bit in ("Timeout", "BadTLP")
    ],
    "logs/kernel-aer-older-wording": ["pcie_error|0000:07:00.0|BadTLP"],
    "logs/kernel-mlx5-firmware-error": ["firmware_hung|0000:0d:00.0|firmware internal error"],
    "logs/kernel-mlx5-ib-port-state": ["link_init|mlx5_0", "link_up|mlx5_0"],
    "logs/kernel-mlx5-overheat": [
        "adapter_hot|0000:41:00.1",
        "adapter_hot|0000:41:00.0",
        "firmware_hung|0000:41:00.0|16|High temperature",
        "firmware_hung|0000:41:00.1",
    ],
    "logs/kernel-mlx5-switch-reboot": [f"link_down|node00{n}|enp1s0f0np0" for n in (1, 2, 3)],
    "logs/kernel-mlx5-up-without-down": ["link_up|node001|eth1"] * 3,
    "logs/kernel-xid145-xid149": [
        "nvlink_error|0018:01:00.0 link3|149|NETIR_BER_EVENT",
        *["nvlink_error"] * 4,
        "nvlink_fatal|0019:01:00.0|149",
        *["nvlink_error"] * 4,
    ],
    "logs/nccl-not-a-link-fault": ["memory_error"] * 3,
    "logs/nccl-roce-retry-exceeded": [
        f"retry_exceeded|node001|2001:db8:9000:5000:4:200:3:ff2{n}|192.0.2.36 2001:" for n in (2, 1)
    ],
    "logs/nccl-with-hca": ["flush_error|node001|mlx5_9", "retry_exceeded|node002|mlx5_10"],
    "logs/opensm-blackhole-subnet-up": [
        "no_answer|path 0,1,35",
        "no_answer|path 0,1,36,1",
        "routes_configured|minhop",
    ],
    "logs/opensm-standby-takes-over": [
        "manager_state|DISCOVERING",
        "manager_state|STANDBY",
        *["no_answer|path 0,1,4"] * 3,
        "manager_state|DISCOVERING",
        "manager_state|MASTER",
        "routes_configured|minhop",
    ],
    "logs/slurm-node-fail": ["node_failed|node002", "job_cancelled|node001|NODE FAILURE"],
    "logs/sonic-admin-shutdown": ["admin_down|leaf01|Ethernet1", "link_down|leaf01|Ethernet1"],
    "logs/switches-on-the-wire": [
        "link_down|leaf01|Ethernet28",
        *["link_up|leaf01|Ethernet28"] * 2,
        "admin_down|leaf02|xe-0/0/0",
        "link_down|leaf03|Ethernet1/33|Link failure",
        "link_down|leaf04|Ethernet28",
        "link_up|leaf04|Ethernet28",
    ],
    "logs/ucx-async-event": ["reregistration|node001|mlx5_0"] * 2,
    "logs/ucx-retry-exceeded": [f"retry_exceeded|node00{n}|mlx5_0|LID 19352" for n in (1, 2)],
    "nvlink/fabricmanager": ["nvlink_error|0000:86:00.0 link61|12028"],
    "nvlink/kernel-xid149": [
        "nvlink_fatal|0009:01:00.0 link1|149",
        "gpu_recovery|0009:01:00.0|154",
        "nvlink_fatal|0008:01:00.0 link1|149",
        "gpu_recovery|0019:01:00.0|154",
        "nvlink_fatal|0009:01:00.0 link0|149",
        "nvlink_fatal|0009:01:00.0 link15|149",
        "nvlink_fatal|0008:01:00.0 link14|149",
    ],
    "nvlink/kernel-xid74-xid145": [
        "nvlink_fatal|0000:c1:00.0 link1|74",
        "nvlink_error|0000:5f:00.0 link2|145",
    ],
    "nvlink/kernel-xid79-sxid20034": [
        "gpu_lost|0000:91:00.0|79",
        *(
            f"nvlink_fatal|0000:0{bus}:00.0 link{link}|20034"
            for bus, link in ((6, 48), (5, 63), (7, 37), (5, 62))
        ),
    ],
    "infiniband/kernel/mlx5-cable-unplugged": ["module_unplugged|0000:01:00.0"],
    "infiniband/kernel/mlx5-gpud-lines": ["module_hot|High Temperature", "pcie_power"],
    "infiniband/opensm/state-change-port-label": [
        "link_down|MF0;gb-nvl-087-switch03:N5110_LD/U1|61"
    ],
    "infiniband/opensm/trap128-heavy-sweep": [
        "link_changed|LID 1 0x0000000000200000|128",
        "link_down|Switch1|3",
        "port_removed|Switch2",
        "port_removed|Hca2",
        "routes_configured|ar_updn",
    ],
    "infiniband/opensm/trap131": ["link_error|LID 444|5|131"],
}


@pytest.mark.parametrize(("name", "expected"), SAMPLES.items(), ids=SAMPLES)
def test_sample(samples, name, expected):
    text = (samples / f"{name}.log").read_text()
    found = [brief(line) for line in scan(text)]
    assert [said[: len(start)] for said, start in zip(found, expected, strict=True)] == expected
    assert recognise(text)


@pytest.mark.parametrize("device", ["leaf3", "spine2"])
def test_ios_xr_gives_the_recorded_transitions(samples, device):
    folder = samples / "traces" / "cisco-flap-syslog"
    rows = csv.DictReader((folder / "transitions.csv").read_text().splitlines())
    found = scan((folder / f"{device}.log").read_text(), ZoneInfo("America/Los_Angeles"))
    assert [
        (round(line.time, 3), line.at.port, line.type == "link_up")
        for line in found
        if line.type in ("link_up", "link_down", "admin_down")
    ] == [
        (float(row["timestamp"]), row["port"], row["state"] == "Up")
        for row in rows
        if row["device"] == device
    ]


def test_no_other_sample_is_taken_for_a_log(samples):
    others = (
        path
        for path in samples.rglob("*.*")
        if path.is_file() and path.suffix not in (".log", ".md", ".gz")
    )
    assert [path.name for path in others if recognise(decode(path.read_bytes()[:20_000]))] == []
