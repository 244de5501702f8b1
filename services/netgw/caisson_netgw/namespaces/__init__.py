"""Closed namespaces: making, recording, adopting and removing them."""
