"""What the suites share: figures, timing, namespaces, servers and the bare VM."""
