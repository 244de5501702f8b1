"""Saves machines to the store, and starts them. Their garbage is collected in `store/gc/`."""
