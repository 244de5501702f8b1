"""Decisions and formats that the front ends share. Nothing here does I/O."""
