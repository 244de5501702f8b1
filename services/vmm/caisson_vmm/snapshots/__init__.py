"""Saves machines to the store, and starts them from a base or a snapshot."""
