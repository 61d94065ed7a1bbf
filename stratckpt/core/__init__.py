"""The geometry of sharding. Pure: no I/O, and every value is valid by construction."""
