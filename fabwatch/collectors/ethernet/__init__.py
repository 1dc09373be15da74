"""This host's Ethernet ports, with their modules and LLDP neighbours."""
