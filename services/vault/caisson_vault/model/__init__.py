"""The vault's decisions and records, without I/O or a clock."""
