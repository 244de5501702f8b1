"""Commands and terminals."""
