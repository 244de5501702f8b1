"""The host's end of the connection to a guest's agent. It trusts nothing that arrives."""
