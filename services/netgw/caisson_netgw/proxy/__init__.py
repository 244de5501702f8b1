"""Serves a guest's traffic. `exchange.py` takes one request from check to response."""
