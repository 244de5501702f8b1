"""All that reaches into a service's own code, in place of calling it."""
