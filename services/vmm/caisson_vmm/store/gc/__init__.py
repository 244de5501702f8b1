"""Garbage collection of chunks and images: `local` for a folder, `shared` for a bucket.

It follows the scheduler's `controllers/gc.py`, which deletes the objects that no record needs.
"""
