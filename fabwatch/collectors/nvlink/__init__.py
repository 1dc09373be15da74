"""This host's NVLink and PCIe links."""
