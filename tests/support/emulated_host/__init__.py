"""A machine with working KVM, made by software emulation, in which Firecracker can be tested."""
