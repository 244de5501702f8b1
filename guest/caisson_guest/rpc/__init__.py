"""The connection to the vmm: frames, flow control and calls."""
