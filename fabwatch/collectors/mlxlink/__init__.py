"""Collects raw BER and module data with mlxlink, one port at a time."""
