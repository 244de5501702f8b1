"""Takes an authenticated call to the service or the worker that answers it."""
