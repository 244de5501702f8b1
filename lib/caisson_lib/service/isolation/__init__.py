"""On one host, a control service gives up root, and keeps only what it needs of the host."""
