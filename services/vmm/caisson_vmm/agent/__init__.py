"""The host's side of each guest's agent: the connection, and the vmm's own requests."""
