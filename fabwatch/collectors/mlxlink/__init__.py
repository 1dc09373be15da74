"""Raw BER and modules through mlxlink, a port at a time."""
