"""The agent: the first process of every VM."""
