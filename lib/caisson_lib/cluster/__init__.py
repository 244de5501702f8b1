"""What lets services on different hosts know and trust one another."""
