"""Records, and the decisions about them. Nothing here does I/O or reads a clock."""
