"""E2B's unmodified SDKs, each run in a process of its own."""
