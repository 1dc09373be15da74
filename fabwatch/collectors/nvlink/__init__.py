"""Collects this host's NVLink and PCIe links."""
