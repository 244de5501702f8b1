"""Records and decisions without I/O."""
