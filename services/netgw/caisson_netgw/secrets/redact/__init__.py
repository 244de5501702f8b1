"""Replaces echoed secrets with their placeholders. It starts at `response.py`."""
