"""Local files on their way into a sandbox, and hostile ones on their way out."""
