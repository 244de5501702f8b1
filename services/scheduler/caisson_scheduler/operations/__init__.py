"""What callers can ask for. Each verb has a file: its record, `prepare`, `run` and `undo`."""
