"""Carries HTTP and WebSocket requests from the api's port to the servers in sandboxes."""
