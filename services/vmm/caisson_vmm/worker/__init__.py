"""What a worker does only as a member of a cluster."""
