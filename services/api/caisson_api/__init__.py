"""The public API: authenticates each call, and routes it to the service that answers it."""
