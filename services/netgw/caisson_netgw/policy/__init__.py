"""The gateway's decisions, without I/O or a clock: each allows, or raises a `Refusal`."""
