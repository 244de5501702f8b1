"""What lets services on different machines know and trust one another."""
