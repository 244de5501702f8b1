"""Sockets and TLS on the event loop, and each sandbox's share of them."""
