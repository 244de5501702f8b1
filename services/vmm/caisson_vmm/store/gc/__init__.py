"""Garbage collection of what the scheduler's `controllers/gc.py` leaves: chunks and images."""
