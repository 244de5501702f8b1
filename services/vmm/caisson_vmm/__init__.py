"""One worker's VMs."""
