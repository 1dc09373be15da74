"""Written UFM Telemetry rows, with the field names of NVIDIA's manual."""

HEADER = (
    "timestamp,source_id,tag,Node_GUID,Port_Number,node_description,port_label,phy_state,"
    "Link_speed_active,Link_width_active,Total_Raw_BER,Effective_BER,Raw_Errors_Lane_0,"
    "Raw_Errors_Lane_1,Raw_Errors_Lane_2,Raw_Errors_Lane_3,Link_Down_IB,PortXmitDataExtended,"
    "Module_Temperature,Cable_SN,local_reason_opcode,link_partner_node_guid,link_partner_port_num"
)
NOW = 1_800_000_000
LEAF = {"Node_GUID": "0xfc6a1c0300000010", "node_description": "MF0;leaf01:MQM9700/U1"}
HOST = {"Node_GUID": "0x0000000000000020", "node_description": "gpu01 mlx5_0"}
HEALTHY = {
    "phy_state": 5,
    "Link_speed_active": "NDR",
    "Link_width_active": "4x",
    "Total_Raw_BER": "4e-09",
    "Effective_BER": "1.5e-254",
    **{f"Raw_Errors_Lane_{lane}": 100 for lane in range(4)},
}


def row(node, number, far=None, far_number=0, at=NOW, **cells):
    partner = {
        "link_partner_node_guid": far["Node_GUID"] if far else "0x0000000000000000",
        "link_partner_port_num": far_number,
    }
    cells = {"timestamp": at * 10**6, "Port_Number": number} | node | HEALTHY | partner | cells
    return ",".join(str(cells.get(name, "")) for name in HEADER.split(","))


def cable(at=NOW, **cells):
    return [row(LEAF, 33, HOST, 1, at, port_label="1/17/1", **cells), row(HOST, 1, LEAF, 33, at)]


def table(*rows):
    return "\n".join([HEADER, *rows, ""]).encode()
