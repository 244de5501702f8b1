"""Background loops: reconciling, timers, warm pools, worker leases, builds and garbage."""
