"""The gRPC service that the vmm calls."""
