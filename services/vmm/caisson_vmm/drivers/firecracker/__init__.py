"""The Firecracker driver, and the client of its API."""
