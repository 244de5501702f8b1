"""Finds the server, verifies it, and tunnels TCP to it."""
