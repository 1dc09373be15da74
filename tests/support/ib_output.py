"""Written output of InfiniBand's tools, in their layouts. None of it comes from hardware."""

IBLINKINFO = """\
CA: gpu01 mlx5_0:
      0x0000000000000021      2    1[  ] ==( 2X   53.125 Gbps Active/  LinkUp)==>       1    1[  ] "row "B" #2: x" (Could be 4X )
Switch: 0x0000000000000010 row "B" #2: x:
           1    1[  ] ==( 2X   53.125 Gbps Active/  LinkUp)==>       2    1[  ] "gpu01 mlx5_0" (Could be 4X )
           1    2[  ] ==(                Down/ Polling)==>             [  ] "" ( )
           1    3[  ] ==( 4X   53.125 Gbps Active/  LinkUp) (HOQ:16 VL_Stall:7)==>       9    7[ 3] "spine" ( )
"""  # noqa: E501

PORT_REPORT = """\
DR path slid 0; dlid 0; 0,1 -> new Switch {0000000000000010} portnum 0 lid 0-0 ""
CA     2  1 0x0000000000000021 4x HDR - SW     1  1 0x0000000000000010 ( 'gpu01 mlx5_0' - ' it's # "a" ' )
SW     1  1 0x0000000000000010 4x HDR - CA     2  1 0x0000000000000021 ( ' it's # "a" ' - 'gpu01 mlx5_0' )
SW     1  2 0x0000000000000010 4x SDR                                    ' it's # "a" '
"""  # noqa: E501

IBQUERYERRORS = """\
Errors for "gpu01 mlx4_0"
   GUID 0x21 port 1: [PortRcvErrors == 5]
   GUID 0x22 port 2: [VL15Dropped == 1]
Errors for 0x10 "leaf "A" #1"
   GUID 0x10 port ALL: [LinkDownedCounter == 255]
   GUID 0x10 port 3: [LinkDownedCounter == 255]
       Link info:      1   3[  ] ==( 4X   10.0 Gbps Active/  LinkUp)==>  0x0000000000000040   9    7[  ] "spine" ( )

## Summary: 3 nodes checked, 2 bad nodes found
## Thresholds:
## Suppressed:
"""  # noqa: E501

PERFQUERY = """\
# Port counters: Lid 7 port 3 (CapMask: 0x1300)
PortSelect:......................3
SymbolErrorCounter:..............65535
PortXmitData:....................4294967295
# Port extended counters: Lid 7 port 3 (CapMask: 0x1300 CapMask2: 0x0000000)
PortXmitData:....................5000000000
"""

IBSTAT = """\
CA 'mlx5_0'
\tNode GUID: 0x0000000000000020
\tPort 1:
\t\tState: Active
\t\tPhysical state: LinkUp
\t\tRate: 200
\t\tPort GUID: 0x0000000000000021
\t\tLink layer: InfiniBand
\tPort 2:
\t\tState: Down
\t\tPhysical state: Polling
\t\tRate: 10
\t\tPort GUID: 0x0000000000000022
\t\tLink layer: InfiniBand
"""

IBSTATUS = """\
Infiniband device 'mlx5_0' port 1 status:
\tdefault gid:\t fe80:0000:0000:0000:0000:0000:0000:0021
\tstate:\t\t 4: ACTIVE
\tphys state:\t 5: LinkUp
\trate:\t\t 100 Gb/sec (2X HDR)
\tlink_layer:\t InfiniBand
"""

IBSWITCHES = 'Switch\t: 0x0000000000000010 ports 41 "leaf "A" #1" base port 0 lid 1 lmc 0\n'

IBSWINFO = """\
==========
leaf01
==========
part number        | MQM8790-HS2F
GUID               | 0x0000000000000010
----------
PSU1 status        | OK
     DC power      | ERROR
----------
temperature (C)    | 51
"""

PM = """\
Port=33 Lid=0x0001 GUID=0x0000000000000010 Device=54002 Port Name=leaf01/U1/P1/17/1
----------
link_down_counter=0x000000ff
symbol_error_counter=0x00000010
link_downed_counter_extended=0x0000000000000100
symbol_error_counter_extended=0xfffffffffffffffe
port_xmit_wait=NA
Port=1 Lid=0x0002 GUID=0x0000000000000021 Device=4129 Port Name=gpu01/mlx5_0/P1
----------
port_rcv_errors=0x00000007
"""

NET_DUMP = """\
# Running timestamp : 2026-01-31 23:00:00 KST +0900
"MF0;leaf01:MQM9700/U1", Mellanox, 0x10, LID 1
  #      : IB# : Sta  : PhysSta : MTU : LWA : LSA : FEC mode : Retran : Neighbor Guid : N#    : NLID : Neighbor Description
  1/17/1 : 33  : ACT  : LINK UP : 5   : 4x  : 100 : RS       : NO-RTR : 0x20          : 1     : 2    : "gpu01 mlx5_0"
  1/17/2 : 34  : DOWN : POLL    : N/A : N/A : N/A : N/A      : N/A    :               :       :      :
  1/18/1 : 35  : ACT  : LINK UP : 5   : 4x  : 100 : RS       : NO-RTR : 0x40          : 1/2/2 : 9    : "MF0;spine01:MQM9700/U1"
"""  # noqa: E501

NET_DUMP_EXT = """\
Ty : # : #IB : GUID : LID : Sta : PhysSta : LWA : LSA : Raw BER : Effective BER : Node Desc
SW : 1/17/1 : 33 : 0x10 : 1 (0x1) : ACT : LINK UP : 4x : 100 : 5e-7 : 15e-255 : "MF0;leaf01:X/U1"
"""

DB_CSV = """\
# Running timestamp : 2026-01-31 14:00:00 UTC +0000
START_NODES
NodeDesc,NumPorts,NodeType,SystemImageGUID,NodeGUID,PortGUID,DeviceID
"MF0;leaf01:MQM9700/U1",65,2,0x10,0x10,0x10,54002
"gpu01 mlx5_0",1,1,0x20,0x20,0x21,4129
"a, "quoted" name",36,2,0x50,0x50,0x50,52000
END_NODES

START_PORTS
NodeGuid,PortGuid,PortNum,LID,LinkWidthActv,LinkWidthEn,LinkSpeedEn,LinkSpeedActv,PortPhyState,PortState
0x10,0x10,0,1,2,19,3841,2048,5,4
0x10,0x10,33,1,2,19,3841,1024,5,4
0x10,0x10,34,1,2,19,3841,1,2,1
0x20,0x21,1,2,2,19,3841,1024,5,4
END_PORTS

START_LINKS
NodeGuid1,PortNum1,NodeGuid2,PortNum2
0x10,33,0x20,1
END_LINKS

START_PM_INFO
NodeGUID,PortGUID,PortNumber,LinkDownedCounter,PortXmitData,PortXmitDataExtended,PortXmitWaitExt
0x10,0x10,33,3,4294967295,0x0000000200000000,0xfffffffffffffffe
0x20,0x21,1,3,10,N/A,-1
END_PM_INFO

START_CABLE_INFO
NodeGuid,PortGuid,PortNum,Vendor,PN,SN
0x10,0x10,33,"NVIDIA","MMA4Z00-NS","S1"
END_CABLE_INFO
"""

DUMP_FTS = """\
Unicast lids [0x0-0x2] of switch Lid 1 guid 0x0000000000000010 (leaf01):
0x0001 000 : (Switch)
1 valid lids dumped
"""

TIMEOUT = (
    "./libibnetdisc/query_smp.c:186; umad (DR path slid 0; dlid 0; 0,1,5 Attr 0x11:0)"
    " bad status 110; Connection timed out\n"
)


def switch(ports, device_id, description, cabled, guid=0x10, system=None):
    """A record of ibnetdiscover. `cabled` gives each port's rate; a host is at its far end."""
    lines = [f"devid={device_id:#x}", f"sysimgguid={system or guid:#x}"]
    lines.append(f'Switch\t{ports} "S-{guid:016x}"\t\t# "{description}" base port 0 lid 1 lmc 0')
    for port, rate in cabled.items():
        host = guid * 0x1000 + port * 0x10
        far = f'"H-{host:016x}"[1]({host + 1:x})'
        lines.append(f'[{port}]\t{far}\t\t# "gpu{guid}{port:03} mlx5_0" lid {port + 1} {rate}')
    return "\n".join(lines) + "\n\n"
