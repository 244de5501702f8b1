"""The click commands. The plain client loads them, so they import server code only when run."""
