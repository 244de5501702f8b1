"""The VMs on this worker, from their start to their removal."""
